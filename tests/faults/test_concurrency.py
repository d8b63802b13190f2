"""Threads take turns, and a forked child is refused."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from small_models import WithLoss
from tallies import ArtTally, TorchTally

import abele
import poptorch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@contextmanager
def restless_threads(count):
    """A pool whose threads interrupt each other as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        sys.setswitchinterval(interval)


def test_threads_can_train_and_read_one_model(tally, backend):
    training = tally(2, 2, 1)

    def work(number):
        for _ in range(15):
            training.run() if number % 2 else training.fetch()

    with restless_threads(4) as pool:
        list(pool.map(work, range(4)))
    assert training.updates() == 60


def test_a_popart_checkpoint_from_another_thread_is_of_one_update(backend):
    training, seen = ArtTally(2, 2, 1), set()
    with restless_threads(1) as pool:
        running = pool.submit(lambda: [training.run() for _ in range(100)])
        while not (seen and running.done()):
            training.fetch()
            seen.add(training.fetched())
        running.result()
    assert {count % 2 for count in seen} == {0}


def test_threads_can_compile_different_models_at_once(backend):
    def train(tally, iterations):
        (training := tally(iterations, 2, 1)).run()
        return training.updates()

    with restless_threads(4) as pool:
        assert list(pool.map(train, [TorchTally, ArtTally] * 2, [2, 2, 3, 3])) == [2, 2, 3, 3]


def assert_refused_in_a_child(action, error):
    def attempt():
        with pytest.raises(error, match="forked child"):
            action()

    (child := multiprocessing.get_context("fork").Process(target=attempt)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_forked_child_is_refused_and_its_parent_goes_on(tally, backend):
    (training := tally(2, 2, 1)).run()
    assert_refused_in_a_child(training.run, tally.Error)
    training.run()
    assert training.updates() == 4


def test_a_child_forked_during_a_call_is_refused_and_never_left_waiting(backend):
    entered, go_on = threading.Event(), threading.Event()

    def pause(x):
        entered.set()
        go_on.wait()
        return x

    go_on.set()
    training = TorchTally(3, 2, 1, extra=poptorch.CPU(pause, "pause"))
    entered.clear()
    go_on.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(training.run)
        try:
            assert entered.wait(60)
            assert_refused_in_a_child(training.run, poptorch.Error)
            assert_refused_in_a_child(training.fetch, poptorch.Error)
        finally:
            go_on.set()
    assert training.updates() == 3


def test_a_forked_child_can_read_weights_and_moments_that_take_threads_to_copy():
    model = WithLoss(torch.nn.Linear(512, 512))
    optimizer = poptorch.optim.Adam(model.parameters())
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(torch.ones(64, 512))
    for read in (model.state_dict, optimizer.state_dict):
        (child := multiprocessing.get_context("fork").Process(target=read)).start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0


def test_a_forked_child_goes_on_with_a_compiled_function_that_took_threads(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    x, before = torch.linspace(-1, 1, 1 << 18), torch.get_num_threads()
    step, expected = abele.compile(lambda x: x.tanh() * x, strict=True), x.tanh() * x
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(step(x), expected)
    )
    torch.set_num_threads(2)
    try:
        for _ in range(4):
            step(x)
        child.start()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    child.join(60)
    child.kill()
    assert child.exitcode == 0
