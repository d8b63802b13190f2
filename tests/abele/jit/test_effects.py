"""Python that cannot be seen through still happens on every call."""

import inspect
import itertools
import logging
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from twins import Twins, batch, learner

import abele
from abele.errors import CaptureError, EagerWarning


def reporting(report):
    def build(w):
        train = learner(w)
        w.calls = 0

        def step(x, y):
            w.calls += 1
            report(w.calls, train(x, y))

        return step

    return Twins(build)


def assert_said_in_pairs(lines, count):
    """The eager world speaks first, and the compiled one must say the same."""
    assert len(set(lines)) == count
    assert lines[::2] == lines[1::2]


def test_print_stays_compiled(capsys):
    twins = reporting(lambda calls, loss: print(f"{calls}: {loss.item():.2f}", calls, sep="|"))
    twins.run().assert_compiled(2)
    assert_said_in_pairs(capsys.readouterr().out.splitlines(), 8)


def test_a_tensor_is_printed_as_it_was_at_that_line(capsys):
    def step(x):
        print("before", x)
        print("after", x.add_(1))

    Twins(lambda w: step).run(5, lambda i: (torch.tensor([i, 9]),)).assert_compiled()
    lines = capsys.readouterr().out.splitlines()
    assert lines[-4:] == ["before tensor([4, 9])", "after tensor([ 5, 10])"] * 2


def test_print_in_a_branch(capsys):
    twins = reporting(lambda calls, _: print("call", calls) if calls % 3 == 0 else None)
    twins.run(12).assert_compiled(3)
    assert_said_in_pairs(capsys.readouterr().out.splitlines(), 4)


def test_logging_stays_compiled_and_follows_the_level(caplog):
    logger = logging.getLogger("training")
    twins = reporting(lambda calls, loss: logger.info("%d: %.2f", calls, loss.item())).run(4)
    with caplog.at_level(logging.INFO, "training"):
        twins.run(6)
    twins.run(2).assert_compiled(3)
    assert_said_in_pairs(caplog.messages, 6)


def test_a_warning_of_the_users_stays_compiled():
    twins = reporting(lambda calls, _: warnings.warn(f"call {calls}", stacklevel=1))
    with pytest.warns(UserWarning) as caught:
        twins.run().assert_compiled(2)
    assert_said_in_pairs([str(warning.message) for warning in caught], 8)


def sources(w):
    w.counter, w.items = itertools.count(), iter(range(99))
    w.squares = (i * i for i in range(99))
    w.rng, w.random = np.random.default_rng(0), random.Random(0)


OPAQUE = {
    "random": lambda w, x: x * random.random(),
    "a random choice": lambda w, x: x * random.choice([1, 2, 3]),
    "a Random": lambda w, x: x * w.random.gauss(0, 1),
    "NumPy's global state": lambda w, x: x * np.random.rand(),
    "a NumPy generator": lambda w, x: x + torch.from_numpy(w.rng.random(4)),
    "a counter": lambda w, x: x * next(w.counter),
    "an iterator": lambda w, x: x * next(w.items),
    "a generator": lambda w, x: x * next(w.squares),
}


def opaque(name, strict):
    def build(w):
        sources(w)
        return lambda x, _: OPAQUE[name](w, x)

    return Twins(build, strict=strict)


@pytest.mark.parametrize("name", OPAQUE)
def test_hidden_state_runs_eagerly_with_one_warning_that_names_the_line(name):
    with pytest.warns(EagerWarning) as caught:
        twins = opaque(name, strict=False).run()
    (warning,) = caught
    line = inspect.getsourcelines(OPAQUE[name])[1]
    assert f"test_effects.py:{line}" in f"{warning.filename}:{warning.lineno} {warning.message}"
    assert twins.report.compiled_calls == 0
    assert twins.report.captures <= 2


@pytest.mark.parametrize("name", OPAQUE)
def test_hidden_state_is_an_error_under_strict(name):
    line = inspect.getsourcelines(OPAQUE[name])[1]
    with pytest.raises(CaptureError, match=rf"test_effects\.py\D+{line}"):
        opaque(name, strict=True).run(4)


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x * float(np.tanh(x.numpy()).sum()),
        lambda w, x: x * float(w.array[0]),
        lambda w, x: x + torch.tensor(w.array),
        lambda w, x: x + torch.from_numpy(w.array),
        lambda w, x: w.array.__iadd__(1).sum(),
        lambda w, x: w.array.__setitem__(1, x.sum().item()),
        lambda w, x: [x * item for item in itertools.islice(w.items, 2)],
        lambda w, x: x * sum(item for item, _ in zip(w.items, range(2), strict=False)),
    ],
)
def test_arrays_and_loops_over_iterators_are_never_stale(use):
    def build(w):
        sources(w)
        w.array = np.zeros(4, np.float32)
        return lambda x, _: use(w, x)

    twins = Twins(build, strict=False).run(6, between=lambda w: w.array.__iadd__(1))
    assert twins.compiled.array[0] >= 6


def test_a_file_is_written_and_read_on_every_call(tmp_path):
    @abele.compile
    def step(x):
        with open(tmp_path / "log", "a") as file:
            file.write("x")
        return x * len((tmp_path / "log").read_text())

    with pytest.warns(EagerWarning):
        assert [step(torch.ones(())).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_the_clock_and_the_environment_are_read_on_every_call(monkeypatch):
    clock = abele.compile(lambda x: (x + 1, time.perf_counter_ns()))
    setting = abele.compile(lambda x: x * int(os.environ["GAIN"]))
    assert len({clock(torch.ones(1))[1] for _ in range(6)}) == 6
    for gain in (1, 1, 1, 1, 2, 3):
        monkeypatch.setenv("GAIN", str(gain))
        assert setting(torch.ones(())) == gain


def test_a_branch_that_cannot_be_compiled_leaves_the_other_compiled():
    def step(x, noisy):
        return x * random.random() if noisy else x * 2

    with pytest.warns(EagerWarning):
        twins = Twins(lambda w: step, strict=False).run(12, lambda i: (batch(i)[0], i % 4 == 3))
    twins.assert_settled(2, lambda i: (batch(i)[0], False))
