"""Signals, bad indices and failed allocations in a call leave the state of one finished update."""

import contextlib
import gc
import itertools
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tallies import ArtTally, TorchTally, agreed, sort

import poptorch
from abele.base.torch_private import DispatchMode

THOROUGH = bool(os.environ.get("THOROUGH"))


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


@pytest.mark.parametrize("layout", [(1, 1, 1), (1, 2, 2)])
def test_a_signal_at_any_moment_leaves_whole_updates(layout, tally, backend):
    training = tally(*layout, extra=sort) if tally is TorchTally else tally(*layout)
    training.run()
    updates = training.updates()

    def run_and_read():
        training.run()
        training.fetch()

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


@pytest.mark.parametrize("method", ["detachFromDevice", "attachToDevice", "destroy"])
def test_a_signal_while_an_executor_moves_loses_nothing(method, monkeypatch):
    monkeypatch.setenv("ABELE_DEVICES", "1")
    training, updates = TorchTally(1, 1, 1), 0
    trainer = training.trainer
    with handling(signal.SIGTERM, stop):
        for moment in itertools.count(step=1 if THOROUGH else 97):
            training.run()
            updates += 1
            assert agreed(-training.weight[0].item(), training.steps()) == updates
            training.run()
            updates += 1
            if method == "attachToDevice":
                trainer.detachFromDevice()
            if not signalled_at(moment, signal.SIGTERM, getattr(trainer, method)):
                break
    assert moment > 100


def test_a_handler_that_saves_sees_the_last_finished_update(backend):
    host = poptorch.CPU(lambda x: signal.raise_signal(signal.SIGUSR1) or x, "signal")
    with handling(signal.SIGUSR1, lambda *_: None):
        training = TorchTally(3, 2, 1, extra=host)
    seen = []
    with handling(signal.SIGUSR1, lambda *_: seen.append(training.updates())):
        training.run()
    assert seen == [0, 0, 1, 1, 2, 2]
    assert training.updates() == 3


def test_a_handler_cannot_call_the_executor_that_it_interrupted(backend):
    host = poptorch.CPU(lambda x: signal.raise_signal(signal.SIGUSR1) or x, "signal")
    with handling(signal.SIGUSR1, lambda *_: None):
        training = TorchTally(3, 2, 1, extra=host)
        with (
            handling(signal.SIGUSR1, lambda *_: training.run()),
            pytest.raises(poptorch.Error, match="in the middle of a call"),
        ):
            training.run()
        training.run()
    assert training.updates() == 3


@pytest.mark.parametrize("autocast", [False, True])
def test_a_handler_on_a_timer_sees_the_training_go_on(tally, backend, autocast):
    training, seen = tally(500_000, 2, 1, width=30_000), set()

    def save(*_):
        seen.add(training.updates())
        if len(seen) == 4:
            raise Stopped
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    timeout = signal.getitimer(signal.ITIMER_REAL)
    with handling(signal.SIGALRM, save), pytest.raises(Stopped):
        try:
            save()
            with torch.autocast("cpu", enabled=autocast):
                training.run()
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timeout)
    assert max(seen) <= training.updates() < 500_000


def interrupt_a_long_call(number, call):
    """Send a signal once the call has used some processor time, and return how much more it did."""
    gc.collect()  # Python drops an interrupt that comes in a finalizer of earlier tests' garbage.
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
def test_a_long_call_ends_soon_and_can_be_made_again(number, tally, backend):
    training, updates = tally(500_000, 2, 1, width=30_000), 0
    for _ in range(2):
        assert interrupt_a_long_call(number, training.run) < 1
        before, updates = updates, training.updates()
        assert before < updates < before + 500_000


@pytest.mark.parametrize("layout", [(5, 1, 1), (5, 2, 2)])
def test_a_bad_index_leaves_the_updates_before_it(layout, tally, backend):
    training, micro_batches = tally(*layout), layout[1] * layout[2]
    training.index[4 * micro_batches - 1] = 1
    with pytest.raises(tally.Fault, match="out of range"):
        training.run()
    assert training.updates() == 3
    training.index[:] = 0
    training.run()
    assert training.updates() == 8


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
    ("make", "layout"),
    [
        (partial(TorchTally, extra=sort), (2, 1, 1)),
        (partial(TorchTally, extra=sort), (1, 2, 2)),
        (partial(TorchTally, extra=sort, grouped=True), (1, 1, 2)),
        (ArtTally, (1, 2, 2)),
    ],
    ids=["plain", "accumulated", "grouped", "popart"],
)
def test_any_allocation_can_fail(make, layout, backend):
    training = make(*layout)
    training.run()
    updates = training.updates()
    for allowed in itertools.count(step=1 if THOROUGH or backend == "native" else 7):
        with contextlib.suppress(MemoryError), FailingAllocation(allowed) as mode:
            training.run()
        before, updates = updates, training.updates()
        if mode.left >= 0:
            break
        assert before <= updates <= before + layout[0]
    assert updates == before + layout[0]
    assert allowed > 2 or (make, backend) == (ArtTally, "native")  # That run needs no new memory.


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
    training = TorchTally(4, 2, 1, extra=greedy)
    fails_at = len(calls) + 5
    try:
        with pytest.raises((RuntimeError, poptorch.Error), match="allocate memory"):
            training.run()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert training.updates() == 2
    training.run()
    assert training.updates() == 6
