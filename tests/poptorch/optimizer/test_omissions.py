"""What a compiled model leaves out, and PyTorch would not, draws a warning."""

import random

import numpy as np
import pytest
import torch
from small_models import WithLoss, infer
from torch import nn

import poptorch


class Pair(nn.Module):
    def __init__(self, function=lambda self, x: self.b(self.a(x))):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(2, 2), nn.Linear(2, 2), function
        self.plain = torch.zeros(2)

    def forward(self, x):
        return self.function(self, x)


def train(model, *others):
    optimizer = torch.optim.SGD([*model.parameters(), *others], 0.1)
    poptorch.trainingModel(WithLoss(model), optimizer=optimizer)(torch.ones(2))


def test_an_ordinary_model_draws_none(caplog):
    def forward(self, x):
        self.plain = self.plain.to(x.device) + 1
        self.latest = self.a(x)
        return self.b(self.latest) + self.plain

    model = Pair(forward)
    model.latest = torch.zeros(2)
    model.b.weight = model.a.weight
    train(model, torch.zeros(1))
    assert not caplog.text


def test_a_loss_without_a_gradient(caplog):
    train(Pair(lambda self, x: self.a(x).detach()))
    assert "nothing is trained" in caplog.text


def test_a_layer_that_the_module_does_not_know(caplog):
    hidden = nn.Linear(2, 3)
    train(Pair(lambda self, x: hidden(self.a(x))), *hidden.parameters())
    assert "2 tensor(s) that are not parameters of the model" in caplog.text


def test_a_hook_on_a_parameter(caplog):
    model = Pair()
    model.b.bias.register_hook(torch.zeros_like)
    train(model)
    assert "are not run: module.b.bias." in caplog.text


def test_parameters_that_share_only_their_memory(caplog):
    model = Pair()
    model.b.weight.data = model.a.weight.data
    poptorch.inferenceModel(model)(torch.ones(2))
    assert not caplog.text
    train(model)
    assert "module.a.weight and module.b.weight share memory" in caplog.text


@pytest.mark.parametrize(
    "update",
    [lambda self, x: self.plain.add_(x), lambda self, x: setattr(self, "plain", self.plain + x)],
)
def test_state_in_a_plain_attribute(update, caplog):
    model = Pair(lambda self, x: (update(self, x), self.plain * 1)[1])
    executor = poptorch.inferenceModel(nn.Sequential(model))
    assert [executor(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert "forward changes Pair.plain" in caplog.text


def test_a_numpy_argument(caplog):
    infer(lambda x, array: x + torch.from_numpy(array), torch.ones(2), np.ones(2))
    assert "a NumPy array is compiled in as a constant" in caplog.text


class Recurrent(nn.Linear):
    def __init__(self, paired):
        super().__init__(2, 2)
        self.paired, self.h, self.shown, self.cached = paired, None, None, None

    def step(self, x):
        if self.cached is None:
            self.cached = self.weight * 2
        return x @ self.cached if self.h is None else x + self.h[0]

    def forward(self, x):
        self.shown = self.step(x)
        self.h = (self.shown.detach(), x) if self.paired else self.shown.detach()
        return self.shown


@pytest.mark.parametrize("paired", [False, True])
def test_state_in_an_attribute_that_starts_as_none(paired, caplog):
    poptorch.inferenceModel(nn.Sequential(layer := Recurrent(paired)))(torch.ones(2))
    assert len(caplog.records) == 1 and "forward changes Recurrent.h," in caplog.text
    assert layer.h is None


def test_an_argument_that_hides_tensors_and_can_be_called(caplog):
    class Graph:
        def __init__(self):
            self.x = torch.ones(2)

        def __iter__(self):
            yield "x", self.x

        __call__ = __iter__

    infer(lambda graph: graph.x + 1, Graph())
    assert "the tensors in a Graph are compiled in as constants" in caplog.text


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda _: random.random(), "random"),
        (lambda _: np.random.rand(), "np.random"),
        (lambda self: self.rng.random(), "Pair.rng"),
    ],
)
def test_random_numbers_from_python(draw, name, caplog):
    model = Pair(lambda self, x: poptorch.CPU(lambda y: y * draw(self), "again")(x))
    model.rng = np.random.default_rng(0)
    poptorch.inferenceModel(model)(torch.ones(2))
    assert not caplog.text
    model.function = lambda self, x: x * draw(self)
    poptorch.inferenceModel(model)(torch.ones(2))
    assert f"drawn from {name} while" in caplog.text
