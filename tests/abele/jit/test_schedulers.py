"""A scheduler causes no capture for each new rate, whether it is stepped inside or outside."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR
from twins import Twins, learner

CALLS = 24


def warm_then_cosine(count):
    return (count + 1) / 5 if count < 5 else 0.5 + 0.5 * math.cos(math.pi * (count - 5) / 40)


def parts(optimizer):
    first = schedulers.LinearLR(optimizer, 0.2, total_iters=6)
    return [first, schedulers.ExponentialLR(optimizer, 0.9)]


# How to make each, and how many captures its own branches may add when it is inside the step.
SCHEDULERS = {
    "LambdaLR": (lambda o: schedulers.LambdaLR(o, warm_then_cosine), 2),
    "MultiplicativeLR": (lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9), 0),
    "StepLR": (lambda o: schedulers.StepLR(o, 3, 0.7), 2),
    "MultiStepLR": (lambda o: schedulers.MultiStepLR(o, [5, 9, 13], 0.5), 4),
    "ConstantLR": (lambda o: schedulers.ConstantLR(o, 0.5, 6), 2),
    "LinearLR": (lambda o: schedulers.LinearLR(o, 0.1, total_iters=12), 2),
    "ExponentialLR": (lambda o: schedulers.ExponentialLR(o, 0.9), 0),
    "SequentialLR": (lambda o: schedulers.SequentialLR(o, parts(o), [6]), 3),
    "CosineAnnealingLR": (lambda o: schedulers.CosineAnnealingLR(o, 14, 0.001), 1),
    "ChainedScheduler": (lambda o: schedulers.ChainedScheduler(parts(o)), 2),
    "ReduceLROnPlateau": (lambda o: schedulers.ReduceLROnPlateau(o, factor=0.7, patience=1), 6),
    "CyclicLR": (lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 4, mode="triangular2"), 3),
    "CosineAnnealingWarmRestarts": (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4, 2), 3),
    "OneCycleLR": (lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=CALLS + 4), 2),
    "PolynomialLR": (lambda o: schedulers.PolynomialLR(o, 16, 2.0), 2),
    "SWALR": (lambda o: SWALR(o, 0.01, anneal_epochs=12), 3),
}
NAMES = [
    pytest.param(name, marks=[pytest.mark.long] * (name != "CosineAnnealingLR"))
    for name in SCHEDULERS
]


def advance(w):
    if isinstance(w.scheduler, schedulers.ReduceLROnPlateau):
        w.scheduler.step(w.loss)
    else:
        w.scheduler.step()


def scheduled(name, inside, make_optimizer=None):
    def build(w):
        train = learner(w, torch.nn.Linear(4, 3))
        if make_optimizer:
            w.optimizer = make_optimizer(w.net.parameters(), 0.01)
        w.scheduler = SCHEDULERS[name][0](w.optimizer)

        def step(x, y):
            w.loss = train(x, y)
            if inside:
                advance(w)

        return step

    return Twins(build)


def test_no_scheduler_of_torch_is_left_out():
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_stepped_outside(name):
    # Two of them cycle the momentum as well, which starts to change when the rate does.
    scheduled(name, inside=False).run(CALLS, between=advance).assert_compiled(2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_stepped_inside(name):
    twins = scheduled(name, inside=True).run(CALLS)
    twins.assert_compiled(2 + SCHEDULERS[name][1])
    rates = [w.scheduler.get_last_lr()[0] for w in (twins.eager, twins.compiled)]
    assert rates[1] == pytest.approx(rates[0], rel=1e-12)


def test_one_cycle_moves_adams_betas():
    scheduled("OneCycleLR", True, torch.optim.Adam).run(14).assert_compiled(4)


def test_one_cycle_raises_its_own_error_at_its_end():
    twins = scheduled("OneCycleLR", inside=True).run(CALLS + 4)
    twins.fail(ValueError, lambda w: w.step(torch.ones(5, 4), torch.ones(5, 3)))


def test_a_loaded_schedule_takes_effect():
    twins = scheduled("LambdaLR", inside=True).run(8)
    twins.do(lambda w: w.scheduler.load_state_dict(w.scheduler.state_dict() | {"last_epoch": 30}))
    twins.run(3).assert_settled()
