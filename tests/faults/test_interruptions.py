"""Signals and failed allocations in a call leave the state of one finished update."""

import contextlib
import gc
import itertools
import math
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference import options_for
from torch import nn

import popart
import poptorch
from abele.torch_private import DispatchMode

THOROUGH = bool(os.environ.get("THOROUGH"))


class Tally(nn.Module):
    """Its weight falls by 1 an update, and its buffer counts micro-batches."""

    def __init__(self, extra):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))
        self.register_buffer("seen", torch.zeros(()))
        self.extra = extra

    def forward(self, x):
        self.seen.add_(1)
        noise = self.extra(nn.functional.dropout(x))
        return noise, poptorch.identity_loss(self.weight * x, "sum")


class Training:
    def __init__(self, *layout, extra=torch.neg, grouped=False):
        self.model, self.accumulation = Tally(extra), layout[1]
        self.weight = self.model.weight
        self.optimizer = poptorch.optim.Adam([self.weight], 1.0, (0.0, 0.0), eps=1e-12)
        options = options_for(*layout).broadcastBuffers(False)
        self.trainer = poptorch.trainingModel(self.model, options, self.optimizer)
        if grouped:
            own = poptorch.CommGroupType.NoGrouping, 1, poptorch.VariableRetrievalMode.OnePerGroup
            self.trainer.weight.replicaGrouping(*own)
        self.x = torch.ones(math.prod(layout))
        self.trainer.compile(self.x)

    def run(self):
        self.trainer(self.x)

    def updates(self):
        """How many updates there have been, on which every part of the state must agree."""
        counts = {
            *(-self.weight).tolist(),
            self.model.seen.item() / self.accumulation,
            *self.optimizer.state_dict()["ipu_state"]["Step___weight"].flatten().tolist(),
            [*(self.trainer.rng_state or [0]), 0][1] / self.accumulation,
        }
        assert len(counts) == 1
        return counts.pop()


class Stopped(BaseException):
    pass


def stop(*_):
    raise Stopped


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signalled_at(moment, number, action):
    """Run `action`, with a signal at one of the places where Python looks for them."""
    left = moment

    def profile(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and (left := left - 1) < 0:
            sys.setprofile(None)
            signal.raise_signal(number)

    # An exception in a finalizer is lost, whoever raises it.
    gc.disable()
    try:
        with contextlib.suppress(Stopped):
            try:
                sys.setprofile(profile)
                action()
            finally:
                sys.setprofile(None)
    finally:
        gc.enable()
    return left < 0


def sort(x):
    """An operator that native code leaves to PyTorch."""
    return torch.cat([x, -x]).sort().values


@pytest.mark.parametrize("layout", [(1, 1, 1), (1, 2, 2)])
def test_a_signal_at_any_moment_leaves_whole_updates(layout, backend):
    training = Training(*layout, extra=sort)
    training.run()
    updates = training.updates()

    def run_and_read():
        training.run()
        training.weight.sum()

    with handling(signal.SIGTERM, stop):
        for moment in itertools.count(
            step=1 if THOROUGH else {"replay": 29, "native": 11}[backend]
        ):
            reached = signalled_at(moment, signal.SIGTERM, run_and_read)
            before, updates = updates, training.updates()
            assert updates - before in ((0, 1) if reached else (1,))
            assert torch.is_grad_enabled()
            if not reached:
                break
    assert moment > 100


def test_a_handler_that_saves_sees_one_finished_update(backend):
    host = poptorch.CPU(lambda x: signal.raise_signal(signal.SIGUSR1) or x, "signal")
    with handling(signal.SIGUSR1, lambda *_: None):
        training = Training(3, 2, 1, extra=host)
    seen, calls = [], itertools.count(1)
    with handling(signal.SIGUSR1, lambda *_: next(calls) == 4 and seen.append(training.updates())):
        training.run()
    assert seen == [1]
    assert training.updates() == 3


def test_a_handler_cannot_call_the_executor_that_it_interrupted(backend):
    host = poptorch.CPU(lambda x: signal.raise_signal(signal.SIGUSR1) or x, "signal")
    with handling(signal.SIGUSR1, lambda *_: None):
        training = Training(3, 2, 1, extra=host)
        with (
            handling(signal.SIGUSR1, lambda *_: training.run()),
            pytest.raises(poptorch.Error, match="in the middle of a call"),
        ):
            training.run()
        training.run()
    assert training.updates() == 3


def interrupt_a_long_call(number, call):
    """Send a signal once the call has used some processor time, and return how much more it did."""
    start, sent = time.process_time(), []

    def send():
        while time.process_time() < start + 0.05:
            time.sleep(0.005)
        sent.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, number)

    with handling(number, stop), ThreadPoolExecutor(1) as pool, pytest.raises(Stopped):
        pool.submit(send)
        call()
    return time.process_time() - sent[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_long_call_ends_soon_and_can_be_made_again(number, backend):
    training, updates = Training(500_000, 2, 1, extra=lambda x: (x * torch.ones(9999)).sin()), 0
    for _ in range(2):
        assert interrupt_a_long_call(number, training.run) < 1
        before, updates = updates, training.updates()
        assert before < updates < before + 500_000


def test_so_does_a_popart_run(backend):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1], "x")
    w = builder.addInitializedInputTensor(np.zeros(30_000, np.float32), "w")
    loss = builder.aiOnnx.reducesum([builder.aiOnnx.mul([x, w])], keepdims=0)
    values = {"defaultLearningRate": 1, "defaultBeta1": 0, "defaultBeta2": 0, "defaultEps": 1e-12}
    session = popart.TrainingSession(
        builder.getModelProto(),
        popart.DataFlow(500_000, {loss: popart.AnchorReturnType("Final")}),
        loss,
        popart.Adam({name: (value, False) for name, value in values.items()}),
        popart.DeviceManager().createCpuDevice(),
    )
    session.prepareDevice()
    session.weightsFromHost()
    io = popart.PyStepIO({x: np.ones(500_000, np.float32)}, session.initAnchorArrays())
    state = {w: np.empty(30_000, np.float32), "Step___w": np.zeros((), np.float32)}
    for _ in range(2):
        before = state["Step___w"].item()
        assert interrupt_a_long_call(signal.SIGTERM, lambda: session.run(io)) < 1
        session.weightsToHost()
        session.readWeights(popart.PyWeightsIO(state))
        assert before < state["Step___w"] < before + 500_000
        np.testing.assert_array_equal(-state[w], state["Step___w"])


class FailingAllocation(DispatchMode):
    """Lets `allowed` operators make new tensors, and fails the next."""

    def __init__(self, allowed):
        super().__init__()
        self.left = allowed

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and not operator.overloadpacket.__name__.endswith("_"):
            self.left -= 1
            if self.left == -1:
                raise MemoryError
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("layout", "grouped"), [((2, 1, 1), False), ((1, 2, 2), False), ((1, 1, 2), True)]
)
def test_any_allocation_can_fail(layout, grouped, backend):
    training = Training(*layout, extra=sort, grouped=grouped)
    training.run()
    updates = training.updates()
    for allowed in itertools.count(step=1 if THOROUGH or backend == "native" else 7):
        with contextlib.suppress(MemoryError), FailingAllocation(allowed) as mode:
            training.run()
        before, updates = updates, training.updates()
        if mode.left >= 0:
            break
        assert before <= updates <= before + layout[0]
    assert allowed > 2 and updates == before + layout[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_memory_really_runs_out_in_the_third_update(backend):
    limits, calls = resource.getrlimit(resource.RLIMIT_AS), []

    def squeeze(x):
        calls.append(x)
        if len(calls) == fails_at:
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), limits[1]))
        return x

    def greedy(x):
        return poptorch.CPU(lambda x: torch.empty(1 << 28).new_zeros(1) + squeeze(x), "big")(x)

    fails_at = 0
    training = Training(4, 2, 1, extra=greedy)
    fails_at = len(calls) + 5
    try:
        with pytest.raises((RuntimeError, poptorch.Error), match="allocate memory"):
            training.run()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert training.updates() == 2
    training.run()
    assert training.updates() == 6


def test_threads_can_train_and_read_one_executor(backend):
    training, interval = Training(2, 2, 1), sys.getswitchinterval()

    def work(number):
        for _ in range(15):
            training.run() if number % 2 else training.model.state_dict()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert training.updates() == 60
