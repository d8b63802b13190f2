"""A session under interrupts, threads and forks."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from abele.errors import AbeleError
from abele.runtime import training
from abele.runtime.session import Session
from abele.step import Forward, Input, Layout, Model, Output, Variable, capture_step, names, optim


def counting(layout):
    """A session whose weight falls by 1 an update, and whose buffer counts micro-batches."""

    def forward(variables, inputs):
        variables["seen"].add_(1)
        return Forward([Output(variables["weight"] * 1)], variables["weight"] * inputs[0])

    scalar = Variable((), torch.float32)
    model = Model(forward, {"weight": scalar, "seen": scalar}, [Input((), torch.float32)])
    session = Session(capture_step(model, layout, optim.Optimizer({"weight": optim.Descent()})))
    training.set_hypers(session, [optim.Hyper(lr=1)])
    session.prepare()
    return session, [torch.ones(layout.iterations * layout.accumulation * layout.replicas)]


def state(session):
    return [session.read(names.variable(name))[0].item() for name in ("weight", "seen")]


@pytest.mark.parametrize("layout", [Layout(2_000_000), Layout(1_000_000, 2, 2)])
def test_an_interrupt_leaves_whole_updates(layout, backend):
    session, inputs = counting(layout)

    def interrupt(*_):
        if session.frame.finished[0]:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.raise_signal(signal.SIGINT)

    # A shell starts background jobs with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(3):
            session.frame.finished[0] = 0
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.002)
            with pytest.raises(KeyboardInterrupt):
                session.run(inputs)
            weight, seen = state(session)
            assert seen == -weight * layout.accumulation > 0
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        signal.signal(signal.SIGINT, inherited)


def test_threads_take_turns_and_compile_side_by_side(backend):
    with ThreadPoolExecutor(3) as pool:
        (session, inputs), _, _ = pool.map(counting, [Layout(50)] * 3)
        results = list(pool.map(lambda _: session.run(inputs)[0].flatten(), range(6)))
    assert torch.equal(torch.cat(sorted(results, key=lambda x: -x[0])), -torch.arange(300.0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused():
    session, inputs = counting(Layout())
    if (child := os.fork()) == 0:
        try:
            session.run(inputs)
        except AbeleError as error:
            os._exit(0 if "forked child" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_input_that_native_code_could_overrun_is_refused():
    session, _ = counting(Layout(4))
    for wrong in (torch.ones(3), torch.ones(4, dtype=torch.float16), torch.ones(8)[::2]):
        with pytest.raises(AbeleError, match="contiguous CPU tensor of 4"):
            session.run([wrong])
    assert state(session) == [0, 0]
