"""`scan` and `repeat` do what a Python loop over the step does."""

import random

import pytest
import torch
from torch import nn
from twins import Twins, batch, learner, mlp

from abele.errors import AbeleError, EagerWarning


def stacked(results):
    if isinstance(results[0], tuple):
        return tuple(stacked(column) for column in zip(*results, strict=True))
    if isinstance(results[0], dict):
        return {key: stacked([result[key] for result in results]) for key in results[0]}
    return None if results[0] is None else torch.stack(results)


def scan(twins, *arguments):
    def action(w):
        own = [x.clone() for x in arguments]
        if w is twins.compiled:
            return w.step.scan(*own), own
        return stacked([w.step(*row) for row in zip(*own, strict=True)]), own

    return action


def repeat(twins, count, *arguments):
    def action(w):
        if w is twins.compiled:
            return w.step.repeat(count, *arguments)
        return stacked([w.step(*arguments) for _ in range(count)])

    return action


def rows(count):
    return stacked([batch(i) for i in range(count)])


def scheduled(w):
    train = learner(w, mlp(nn.BatchNorm1d(6), nn.Dropout(0.2)))
    w.schedule, w.losses = torch.optim.lr_scheduler.ExponentialLR(w.optimizer, 0.9), []

    def step(x, y):
        loss = train(x, y)
        w.schedule.step()
        w.losses.append(loss.item())
        return loss, {"mean": x.mean(0)}

    return step


def test_scan_repeat_and_single_calls_mix(backend):
    twins = Twins(scheduled)
    assert twins.do(scan(twins, *rows(8)))[0][0].shape == (8,)
    twins.run(1).do(scan(twins, *rows(3)))
    twins.do(repeat(twins, 4, *batch(0)))
    twins.assert_compiled(2)
    assert twins.report.compiled_calls >= 13


def test_a_scan_of_a_step_with_no_python_state():
    twins = Twins(learner)
    for count in (12, 1, 5):
        twins.do(scan(twins, *rows(count)))
    twins.assert_compiled()


def test_a_scan_writes_its_rows_and_may_return_nothing():
    def step(x, y):
        x.mul_(y.sum())

    twins = Twins(lambda w: step)
    assert twins.do(scan(twins, *rows(6)))[0] is None
    twins.assert_compiled()


def test_a_scan_follows_changes_between_scans():
    twins = Twins(scheduled)
    for _ in range(3):
        twins.do(scan(twins, *rows(5)))
        twins.do(lambda w: w.net.train(not w.net.training))
    twins.assert_compiled(4)


def test_rows_take_different_branches():
    def build(w):
        train = learner(w)
        return lambda x, y: train(x, y) if x.sum() > 0 else x.sum()

    twins = Twins(build)
    twins.do(scan(twins, *rows(20)))
    twins.assert_compiled(3, eager=2)


def test_a_bad_row_raises_once_the_earlier_rows_are_done():
    def build(w):
        w.counts, w.calls = torch.zeros(3), 0

        def step(index):
            w.calls += 1
            return w.counts.index_add_(0, index, torch.ones(1)).sum()

        return step

    twins = Twins(build)
    twins.fail(IndexError, scan(twins, torch.tensor([0, 1, 2, 0, 1, 2, 9, 0]).view(-1, 1)))
    assert twins.compiled.counts.tolist() == [2, 2, 2]


def test_loops_over_a_step_that_cannot_be_compiled():
    twins = Twins(lambda w: lambda x, y: x * random.random(), strict=False)
    with pytest.warns(EagerWarning):
        twins.do(scan(twins, *rows(5)))
    twins.do(repeat(twins, 3, *batch(0)))


def test_repeat_sees_its_own_writes_to_an_argument():
    twins = Twins(lambda w: lambda x, k: x.mul_(k).sum())
    assert twins.compiled.step.repeat(10, torch.ones(1), 2.0)[-1] == 1024
    twins.assert_compiled()


def test_unequal_lengths_are_refused_before_any_call():
    twins = Twins(learner)
    with pytest.raises((AbeleError, ValueError)):
        twins.compiled.step.scan(rows(4)[0], rows(3)[1])
    twins.run(1)
