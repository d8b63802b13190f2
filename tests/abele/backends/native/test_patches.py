"""Plain SGD on a dense embedding touches only the rows used, with the results of a dense update."""

import copy

import pytest
import torch
from torch import nn
from twins import Twins

import poptorch
from abele.backends.native import source
from abele.backends.native.loops import Loop, count

ROWS = 400


@pytest.fixture
def largest_loop(monkeypatch):
    """Gives the size of the largest loop that always runs, in the latest program."""
    monkeypatch.setenv("ABELE_BACKEND", "native")
    tasks, lower = [], source.lower

    def noting(*arguments):
        tasks[:] = lower(*arguments)
        return list(tasks)

    monkeypatch.setattr(source, "lower", noting)
    return lambda: max(count(x.axes) for x in tasks if isinstance(x, Loop) and not x.condition)


class Twice(nn.Embedding):
    def forward(self, ids):
        rows = super().forward(ids) * super().forward(ids.flip(0) + 1)
        return poptorch.identity_loss(rows.sin(), "sum")


class Bag(nn.EmbeddingBag):
    def forward(self, ids):
        return poptorch.identity_loss(super().forward(ids).sin(), "sum")


@pytest.mark.parametrize("kind", [Twice, Bag])
def test_under_poptorch_decay_may_come_and_go(largest_loop, kind):
    ours = kind(ROWS, 20, padding_idx=2)
    theirs = copy.deepcopy(ours)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    trainer = poptorch.trainingModel(ours, optimizer=optimizers[0])
    for decay in (0, 0.5, 0, 0):
        for optimizer in optimizers:
            optimizer.param_groups[0]["weight_decay"] = decay
        ids = torch.randint(8, (3, 4))
        trainer.setOptimizer(optimizers[0])
        trainer(ids)
        optimizers[1].zero_grad()
        theirs(ids).backward()
        optimizers[1].step()
        trainer.copyWeightsToHost()
        torch.testing.assert_close(ours.weight, theirs.weight)
    assert largest_loop() < ROWS


def test_a_changing_rate_spoils_every_row_only_if_it_is_not_finite(largest_loop):
    def build(w):
        w.table = Twice(ROWS, 20)
        w.optimizer = torch.optim.SGD(w.table.parameters(), 0.1)

        def step(ids, rate):
            w.optimizer.param_groups[0]["lr"] = rate
            w.table(ids).backward()
            w.optimizer.step()
            w.optimizer.zero_grad()

        return step

    ids = torch.randint(8, (3, 4))
    twins = Twins(build).run(6, lambda i: (ids + i, 0.1 / (i + 1)))
    assert largest_loop() < ROWS
    twins.assert_settled(1, lambda _: (ids, float("nan")))
    assert twins.compiled.table.weight.isnan().all()
