"""Turns functions and modules into PopTorch models, and compares them with eager PyTorch."""

import copy

import torch
from stepping import loss_of
from torch import nn

import poptorch
from abele.ir.graph import tensors_of


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class WithLoss(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args):
        results = list(tensors_of(self.module(*args)))
        return results, poptorch.identity_loss(loss_of(results), "none")


def infer(function, *args, options=None):
    executor = poptorch.inferenceModel(Lambda(function), options)
    try:
        return executor(*args)
    finally:
        executor.destroy()


def assert_trains_like_eager(module, *args):
    """Two updates give eager's results and weights."""
    model = WithLoss(module)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)
    executor = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.05))
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    for _ in range(2):
        results, expected = executor(*args), plain(*args)
        torch.testing.assert_close(results, expected, **close)
        optimizer.zero_grad()
        expected[1].backward()
        optimizer.step()
    executor.destroy()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **close)
