"""Any layout of iterations, accumulation and replicas, with any optimizer, is a plain loop."""

import math
import random

import pytest
import torch
from reference import PlainLoop, assert_same_weights, options_for
from torch import nn

import poptorch
from poptorch import OutputMode, optim

OPTIMIZERS = {
    "torch-sgd": lambda p: torch.optim.SGD(p, 0.05, weight_decay=0.1),
    "torch-nesterov": lambda p: torch.optim.SGD(p, 0.02, momentum=0.8, nesterov=True),
    "torch-adam": lambda p: torch.optim.Adam(p, 0.01, eps=1e-4, weight_decay=0.1, maximize=True),
    "torch-adamw": lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), 1e-4, 0.2),
    "torch-rmsprop": lambda p: torch.optim.RMSprop(p, 0.003, eps=1e-3),
    "sgd": lambda p: optim.SGD(p, 0.05, 0.7, 0.3, 0.1, loss_scaling=64.0),
    "sgd-combined": lambda p: optim.SGD(
        p, 0.05, 0.7, 0.3, 0.1, velocity_scaling=8.0, use_combined_accum=True
    ),
    "adam": lambda p: optim.Adam(p, 0.01, (0.0, 0.95), 1e-4, loss_scaling=3.0),
    "adamw-clipped": lambda p: optim.AdamW(p, 0.01, eps=1e-4, max_grad_norm=0.3),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, 0.9, 1e-3, 0.1, 0.5, centered=True),
    "rmsprop-tf": lambda p: optim.RMSprop(p, 0.02, momentum=0.5, use_tf_variant=True),
    "lamb": lambda p: optim.LAMB(p, 0.02, eps=1e-4, max_weight_norm=1.5),
    "lamb-uncorrected": lambda p: optim.LAMB(p, 0.02, eps=1e-4, bias_correction=False),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh())
        self.last = nn.Linear(7, 3)

    def forward(self, x, labels):
        scores = self.last(self.first(x))
        return scores, nn.functional.cross_entropy(scores, labels)


def kept(stack, mode, period):
    """What an output mode keeps of a (micro-batch, replica, ...) stack, laid end to end."""
    if mode == OutputMode.Sum:
        stack = stack.sum(0, keepdim=True)
    elif mode in (OutputMode.Final, OutputMode.Default):
        stack = stack[-1:]
    elif mode == OutputMode.EveryN:
        stack = stack[period - 1 :: period]
    pieces = stack.flatten(0, 1)
    return pieces[0] if len(pieces) == 1 else pieces.flatten(0, min(1, pieces.dim() - 1))


def check(name, layout, mean=True, mode=OutputMode.All, period=1, running=False):
    model = Net()
    groups = [
        {"params": model.first.parameters()},
        {"params": model.last.parameters(), "lr": 0.007},
    ]
    optimizer = OPTIMIZERS[name](groups)
    plain = PlainLoop(model, optimizer, *layout, mean)
    options = options_for(*layout, mean).outputMode(mode, period)
    if running:
        strategy = poptorch.MeanReductionStrategy.Running
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    trainer = poptorch.trainingModel(model, options, optimizer)
    rows = 6 * math.prod(layout)
    for _ in range(2):
        batch = torch.randn(rows, 5), torch.randint(3, (rows,))
        expected = tuple(kept(stack, mode, period) for stack in plain(*batch))
        torch.testing.assert_close(trainer(*batch), expected, rtol=1e-4, atol=5e-5)
        optimizer.param_groups[0]["lr"] /= 2
        trainer.setOptimizer(optimizer)
    assert_same_weights(model, plain.model)


# Native code is shared by layouts that differ only in their counts, but not by the rest.
@pytest.mark.parametrize(
    ("backend", "count"),
    [("native", 1), ("replay", 2), pytest.param("replay", 8, marks=pytest.mark.long)],
    indirect=["backend"],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_random_layouts_match_a_plain_loop(name, backend, count):
    draw = random.Random(name)
    for _ in range(count):
        layout = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 4)
        period = draw.choice([n for n in range(1, 5) if layout[0] % n == 0])
        mode = draw.choice(list(OutputMode))
        check(name, layout, draw.random() < 0.7, mode, period, draw.random() < 0.3)


@pytest.mark.parametrize("layout", [(1, 1, 1), (3, 1, 1), (1, 3, 1), (1, 1, 3), (2, 3, 2)])
def test_each_dimension_of_the_layout(layout, backend):
    check("torch-adamw", layout, mean=False)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name.startswith("torch")])
def test_the_rules_written_by_hand_are_torchs_own(name):
    model = Net()
    optimizer = OPTIMIZERS[name](model.parameters())
    plain = PlainLoop(model, optimizer)
    for _ in range(4):
        batch = torch.randn(6, 5), torch.randint(3, (6,))
        plain(*batch)
        optimizer.zero_grad()
        model(*batch)[1].backward()
        optimizer.step()
    assert_same_weights(model, plain.model)
