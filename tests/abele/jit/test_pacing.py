"""The default backend compiles only what eager calls have paid for."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from twins import Twins, batch, learner

import abele
from abele.jit import function, pacing


@pytest.fixture
def clock(monkeypatch):
    """Under the default backend, every reading of the time is a millisecond after the last."""
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.setattr(function, "perf_counter", (x / 1000 for x in itertools.count()).__next__)


def test_a_short_run_is_never_captured(clock):
    report = Twins(learner, strict=False).run(20).report
    assert (report.captures, report.eager_calls) == (0, 20)


def test_a_capture_with_guards_does_not_pay_for_importing_sympy():
    script = """
import sys, torch, abele
pick = abele.compile(lambda x, rows: x[rows] if x.sum() > 0 else x, strict=True)
for _ in range(3):
    pick(torch.ones(4, 2), torch.tensor([1, 3]))
assert abele.explain(pick).compiled_calls and "sympy" not in sys.modules
"""
    env = os.environ | {"ABELE_BACKEND": "replay"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def test_a_long_run_reaches_native_code(clock, monkeypatch):
    monkeypatch.setattr(os, "nice", lambda _: 0)  # Other tests would starve the compiler.
    monkeypatch.setattr(pacing, "BUILD_SHARE", 5.0)
    twins = Twins(learner, strict=False, tolerance=1e-2)
    arguments = batch(0)
    twins.do(lambda w: [w.step(*arguments) for _ in range(1300)][-1])
    assert twins.report.captures == 1
    while not twins.report.compiled_calls:
        twins.do(lambda w: [w.step(*arguments) for _ in range(20)][-1])
    assert [variant.backend for variant in twins.run(3).report.variants] == ["native"]


def test_shapes_that_never_repeat_are_never_captured_and_take_bounded_room(clock):
    step = abele.compile(lambda x: x + 1)
    for size in range(3000):
        step(torch.zeros(size))
    assert abele.explain(step).captures == 0
    assert len(step.shapes) <= 1024


def test_a_compiler_that_slows_calls_is_waited_for_longer():
    pace = pacing.Pace()
    for _ in range(11):
        pace.ran_eagerly(1.0, None)
    assert pace.may_wait == pytest.approx(10 * pacing.BUILD_SHARE)
    pace.ran_eagerly(2.5, usual=1.0)
    pace.waited_seconds += 0.5
    earned = 11 * pacing.BUILD_SHARE + 1.5 * pacing.WAIT_WHEN_SLOWED
    assert pace.may_wait == pytest.approx(earned - 0.5)


@pytest.mark.parametrize(("seconds", "lost"), [(0.9, False), (1.05, False), (1.5, True)])
def test_a_variant_that_is_slower_than_eager_loses_its_trial(seconds, lost):
    assert pacing.Trial([1.0] * 3, [seconds] * pacing.TIMED_CALLS).is_lost is lost
