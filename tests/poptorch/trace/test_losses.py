"""Which tensor a training model's backward pass starts from."""

import pytest
import torch
from small_models import Lambda
from torch import nn
from torch.nn import functional

import poptorch

ZERO = torch.zeros(1)


def gradient(function):
    """The gradient that training finds for `function(w)` at w = 3."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    poptorch.trainingModel(nn.Sequential(layer, Lambda(function)), None, optimizer)(torch.ones(1))
    return 3 - layer.weight.item()


def squared(w):
    return functional.mse_loss(w, ZERO)


def absolute(w):
    return functional.l1_loss(w, ZERO)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w: (squared(w), w), 6),
        (lambda w: {"w": w, "loss": [absolute(w)]}, 1),
        (lambda w: [squared(w), absolute(w)][1], 1),
        (lambda w: poptorch.identity_loss(squared(w) + 2 * absolute(w), "none"), 8),
        (lambda w: poptorch.identity_loss(w.expand(4), "sum"), 4),
        (lambda w: poptorch.identity_loss(w.expand(4), "mean"), 1),
        (lambda w: squared(poptorch.for_loop(2, lambda v: v + absolute(v), [w])[0]), 96),
    ],
)
def test_the_last_loss_that_reaches_an_output_is_trained_on(function, expected):
    assert gradient(function) == pytest.approx(expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: 2 * functional.mse_loss(w, ZERO),
        lambda w: functional.mse_loss(w, ZERO).mul_(2),
    ],
)
def test_arithmetic_after_it_is_not_and_that_is_said_once(function, caplog):
    assert gradient(function) == gradient(function) == 6
    assert caplog.text.count("identity_loss") == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w: w.sum(), "Couldn't find a loss in graph"),
        (lambda w: squared(w) + absolute(w), "Multiple independent losses"),
        (lambda w: (squared(w), absolute(w)), "Multiple independent losses"),
        (lambda w: poptorch.identity_loss(w, "sum") + squared(w), "Multiple independent losses"),
        (lambda w: poptorch.identity_loss(w.expand(2), "none"), "must be a scalar tensor"),
        (
            lambda w: (absolute(w), poptorch.cond(w > 0, squared, [w], squared, [w])),
            "inside a loop or branch",
        ),
    ],
)
def test_a_model_needs_one_scalar_loss(function, message):
    with pytest.raises(poptorch.Error, match=message):
        gradient(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: (poptorch.identity_loss(w * w, "sum"), absolute(w)),
        lambda w: (absolute(w), poptorch.identity_loss(squared(w), "none")),
        lambda w: (absolute(w).detach(), squared(w)),
        lambda w: (absolute(w.detach()), squared(w), w.sum().detach()),
        lambda w: (total := w.sum(), squared(total[None])),
    ],
)
def test_a_metric_may_be_returned_beside_the_loss(function, caplog):
    assert gradient(function) == 6 and not caplog.text


def test_a_scalar_that_may_be_the_loss_that_was_meant_draws_a_warning(caplog):
    assert gradient(lambda w: (w.abs().mean(), squared(w))) == 6
    assert "not the other scalar" in caplog.text
