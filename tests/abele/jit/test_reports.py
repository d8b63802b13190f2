"""The decorator's forms, `explain` and `check`."""

import inspect
import random

import pytest
import torch
from torch import nn
from twins import Twins, batch, learner, mlp

import abele
from abele.errors import EagerWarning


@pytest.mark.parametrize("decorate", [abele.compile, abele.compile(strict=True)])
def test_the_decorator_keeps_the_functions_face(decorate):
    @decorate
    def double(x, times=2):
        """Twice x."""
        return x * times

    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert list(inspect.signature(double).parameters) == ["x", "times"]
    assert [double(torch.ones(())).item() for _ in range(4)] == [2] * 4
    assert double(times=3, x=torch.ones(())) == 3


def test_a_compiled_module_is_used_as_the_module_was():
    net = mlp(nn.Dropout())
    names, weights = list(net.state_dict()), list(net.parameters())
    compiled = abele.compile(net)
    assert list(compiled.state_dict()) == names
    assert all(a is b for a, b in zip(compiled.parameters(), weights, strict=True))
    compiled.eval()
    assert not net[2].training


def test_the_first_call_is_eager_and_the_second_is_captured():
    twins = Twins(learner)
    counts = []
    for _ in range(5):
        counts.append((twins.report.captures, twins.report.compiled_calls))
        twins.run(1)
    assert counts == [(0, 0), (0, 0), (1, 0), (1, 1), (1, 2)]
    assert (twins.report.eager_calls, len(twins.report.variants)) == (2, 1)


def test_explain_says_why_a_variant_was_made():
    twins = Twins(lambda w: learner(w, mlp(nn.Dropout()))).run(3)
    twins.do(lambda w: w.net.eval())
    twins.run(3)
    assert len(twins.report.variants) == 2
    assert "training" in str(twins.report)


def test_explain_names_the_line_that_runs_eagerly():
    def step(x, _):
        return x * random.random()

    with pytest.warns(EagerWarning):
        text = str(Twins(lambda w: step, strict=False).run(4).report)
    assert "random" in text
    assert f"test_reports.py:{step.__code__.co_firstlineno + 1}" in text


def counted(w):
    train = learner(w, mlp(nn.BatchNorm1d(6), nn.Dropout(0.2)))
    w.schedule, w.losses = torch.optim.lr_scheduler.ExponentialLR(w.optimizer, 0.9), []

    def step(x, y):
        w.losses.append(train(x.mul_(2), y).item())
        w.schedule.step()
        return x.sum()

    return step


def check_and_go_on(calls):
    twins, reports = Twins(counted).run(calls), []

    def check(w):
        arguments = batch(50)
        if w is twins.compiled:
            reports.append(abele.check(w.step, *arguments))
        return arguments

    twins.do(check)
    twins.run(3)
    (report,) = reports
    assert type(report.largest) is float
    assert report.largest == max(report.differences.values()) < 1e-4
    assert any("weight" in name for name in report.differences)


def test_check_finds_rounding_and_leaves_the_state_as_it_was(backend):
    check_and_go_on(calls=5)


@pytest.mark.parametrize("calls", [0, 1])
def test_check_before_anything_is_compiled(calls):
    check_and_go_on(calls)
