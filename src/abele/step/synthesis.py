"""Made-up inputs, for timing a model without its data."""

from typing import Literal

import torch
from torch import Tensor

from abele.step.model import Input

Distribution = Literal["zeros", "normal", "uniform"]


def synthetic(like: Input, distribution: Distribution) -> Tensor:
    """A fresh stand-in for an input. Uniform integers cover their type, up to 32 bits."""
    dtype = like.dtype
    if distribution == "zeros":
        return torch.zeros(like.shape, dtype=dtype)
    if distribution == "normal":
        values = torch.randn(like.shape)
        return (values if dtype.is_signed else values.abs().long()).to(dtype)
    if dtype.is_floating_point:
        return torch.rand(like.shape).to(dtype)
    span = 2 if dtype == torch.bool else 256 ** min(dtype.itemsize, 4)
    low = -span // 2 if dtype.is_signed else 0
    return torch.randint(low, low + span, like.shape).to(dtype)
