"""Models for the executor's tests. Exported fixtures name the regressors, which must not move."""

import torch
from torch import nn
from torch.nn import functional


class Regressor(nn.Module):
    def __init__(self, width=4, dropout=0.0, norm=False):
        super().__init__()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(3, width), middle, nn.ReLU(True), nn.Dropout(dropout))
        self.head = nn.Linear(width, 2)

    def forward(self, x, target=None):
        y = self.head(self.body(x))
        return y if target is None else (y, functional.mse_loss(y, target))


class GroupedRegressor(Regressor):
    """Has a gain for each of two groups of replicas."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(2, 3))

    def forward(self, x, target=None):
        return super().forward(x * self.gain, target)


class Counter(nn.Module):
    """Adds its inputs to a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.register_buffer("gain", torch.ones(1))

    def forward(self, x):
        return self.total.add_(x * self.gain).clone()


def batch(rows=8):
    return torch.randn(rows, 3), torch.randn(rows, 2)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
