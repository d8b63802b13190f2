"""Random models, layouts and optimizers against eager PyTorch. MODEL_SEEDS=0:1000 runs more."""

import math
import os
import random

import pytest
import torch
from random_models import RandomModel
from reference import PlainLoop, options_for

import poptorch
from poptorch import optim

OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, 0.005, momentum=0.8, nesterov=True),
    lambda p: torch.optim.Adam(p, 0.01, eps=0.01, weight_decay=0.1),
    lambda p: optim.SGD(p, 0.01, 0.7, 0.3, 0.1, loss_scaling=8.0, use_combined_accum=False),
    lambda p: optim.AdamW(p, 0.01, eps=0.01, max_grad_norm=0.3),
    lambda p: optim.RMSprop(p, 0.002, 0.9, 0.01, 0.1, 0.5, centered=True),
    lambda p: optim.LAMB(p, 0.02, eps=0.01, weight_decay=0.1),
]


def cases(backend, usual):
    seeds = range(*map(int, os.environ.get("MODEL_SEEDS", usual).split(":")))
    return [(backend, seed) for seed in seeds]


@pytest.mark.parametrize(
    ("backend", "seed"), cases("replay", "0:30") + cases("native", "0:3"), indirect=["backend"]
)
def test_a_random_model_trains_as_in_eager(backend, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(draw)
    layout = [draw.choice([1, 1, 2, 3]) for _ in range(3)]
    mean = draw.random() < 0.8
    optimizer = draw.choice(OPTIMIZERS)(model.parameters())
    plain = PlainLoop(model, optimizer, *layout, mean)
    options = options_for(*layout, mean).outputMode(poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(model, options.broadcastBuffers(False), optimizer)
    tolerance = 2e-3 if model.rounds else 5e-5
    close = {"rtol": tolerance, "atol": tolerance}
    for _ in range(2):
        batch = model.batch(math.prod(layout))
        for actual, expected in zip(trainer(*batch), plain(*batch), strict=True):
            torch.testing.assert_close(actual.flatten(), expected.flatten(), **close)
    trainer.destroy()
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), **close)
