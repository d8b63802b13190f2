"""Training in half precision: loss scales, accumulator types and stochastic rounding."""

import pytest
import torch
from reference import options_for
from regressor import assert_equal
from torch import nn

import poptorch
from poptorch import optim


class Weighted(nn.Module):
    """Its gradient is `gain` times its input."""

    def __init__(self, size=4, gain=1.0):
        super().__init__()
        self.w, self.gain = nn.Parameter(torch.ones(size, dtype=torch.half)), gain

    def forward(self, x):
        return poptorch.identity_loss((self.w * x).float() * self.gain, "sum")


def halves(value, rows=1, size=4):
    return torch.full((rows, size), value, dtype=torch.half)


@pytest.mark.parametrize(("scale", "weight"), [(1.0, 1.0), (2.0**16, 0.5)])
def test_a_loss_scale_saves_a_gradient_from_underflow(scale, weight):
    model = Weighted(gain=2.0**-26)
    optimizer = optim.SGD(model.parameters(), 2.0**25, loss_scaling=scale)
    loss = poptorch.trainingModel(model, optimizer=optimizer)(halves(1))
    assert loss == 2.0**-24
    assert model.w.tolist() == [weight] * 4


@pytest.mark.parametrize("layout", [(1, 1, 1), (1, 2, 2)])
def test_an_automatic_scale_skips_an_overflow_and_resumes(layout, backend):
    def start(model):
        options = options_for(*layout)
        options.Training.setAutomaticLossScaling(True)
        options.anchorTensor("scale", "finalLossScale")
        optimizer = optim.Adam(model.parameters(), 0.125, loss_scaling=1024.0)
        return poptorch.trainingModel(model, options, optimizer), optimizer

    def scale_used(executor, value):
        executor(halves(value, layout[1] * layout[2]))
        return executor.getAnchoredTensor("scale").max().item()

    executor, optimizer = start(Weighted())
    assert [scale_used(executor, 1) for _ in range(5)] == [1024, 2048, 4096, 8192, 4096]
    weights, state = executor.w.clone(), optimizer.state_dict()["ipu_state"]
    assert scale_used(executor, 100) == 8192
    after = optimizer.state_dict()
    assert_equal(executor.w.detach(), weights.detach())
    assert_equal(after["ipu_state"], state | {"lossScaleUpdateFactor": torch.tensor(4.0)})

    resumed, fresh = start(Weighted())
    fresh.load_state_dict(after)
    assert scale_used(resumed, 1) == 4096


def test_a_half_accumulator_keeps_a_mean_whose_sum_would_overflow(backend):
    model = Weighted()
    optimizer = optim.SGD(model.parameters(), 2.0**-16, accum_type=torch.half)
    poptorch.trainingModel(model, options_for(1, 4), optimizer)(halves(2.0**15, rows=4))
    assert model.w.tolist() == [0.5] * 4


def test_moments_are_stored_in_their_types():
    model = Weighted()
    optimizer = optim.AdamW(model.parameters(), first_order_momentum_accum_type=torch.half)
    poptorch.trainingModel(model, optimizer=optimizer)(halves(1))
    state = optimizer.state_dict()["ipu_state"]
    assert_equal(state["Accl1___w"], torch.full((4,), 0.1).half())
    assert_equal(state["Accl2___w"], torch.full((4,), 0.001))


def rounded_run(stochastic):
    model, options = Weighted(2000), options_for(100).randomSeed(1)
    options.Precision.enableStochasticRounding(stochastic)
    optimizer = optim.SGD(model.parameters(), 1e-4)
    poptorch.trainingModel(model, options, optimizer)(halves(1, 100, 2000))
    return model.w.detach().float()


def test_stochastic_rounding_keeps_small_updates_on_average(backend):
    assert (rounded_run(False) == 1).all()
    weights = rounded_run(True)
    # Each of 100 updates takes a step of 2^-11 with the probability 0.2048.
    assert weights.mean().item() == pytest.approx(0.99, abs=2e-4)
    assert weights.std().item() == pytest.approx(2**-11 * (100 * 0.2048 * 0.7952) ** 0.5, rel=0.1)
    assert_equal(rounded_run(True), weights)
