"""Optimizers treat infinite weights, huge gradients and frozen phases as torch's do."""

import copy

import pytest
import torch
from torch import nn

import poptorch


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.tensor([1, -torch.inf, torch.inf, 1, 1, 3e38]))
        self.b = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return poptorch.identity_loss(self.a * x + self.b * self.b, "sum")


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("AdamW", {"weight_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5}),
    ],
)
def test_infinite_weights_and_huge_gradients(kind, settings, backend):
    plain = copy.deepcopy(model := Scaled())
    ours, theirs = (
        getattr(torch.optim, kind)(m.parameters(), 0.1, **settings) for m in (model, plain)
    )
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for x in torch.tensor([1, 1, 1, 1e20, 1e30, 1]), torch.ones(6), torch.ones(6):
        trainer(x)
        step(plain, theirs, x)
    assert not plain.a.isnan().any()
    torch.testing.assert_close(model.a, plain.a)


@pytest.mark.parametrize("family", [torch.optim, poptorch.optim])
def test_a_layer_frozen_for_a_phase_keeps_its_moments(family, backend):
    plain = copy.deepcopy(model := Scaled())
    trainer = poptorch.trainingModel(model, optimizer=family.Adam(model.parameters(), 0.1))
    optimizer = torch.optim.Adam(plain.parameters(), 0.1)
    for frozen in "b", "a", "b", "":
        for module in model, plain:
            for name, weight in module.named_parameters():
                weight.requires_grad_(name != frozen)
        for x in torch.randn(2, 6):
            trainer(x)
            step(plain, optimizer, x)
        trainer.destroy()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
