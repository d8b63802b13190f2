"""Aids for trying a model out: made-up inputs, and checks of its arithmetic."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from abele.collectives import with_gradient
from abele.ops import guard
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


def checked_finite(x: Tensor, sources: Sequence[Tensor], message: str) -> Tensor:
    """`x`, after a fault if computing it from `sources` overflowed or was invalid.

    An infinity or a NaN that was merely passed on, as from a mask, is no fault.
    """
    had_nan = had_infinity = torch.tensor(False)
    for source in sources:
        had_nan, had_infinity = had_nan | source.isnan().any(), had_infinity | source.isinf().any()
    ok = had_nan | ~(x.isnan().any() | (x.isinf().any() & ~had_infinity))
    return with_gradient(x, lambda x: guard(x, ok, message), lambda grad: grad)
