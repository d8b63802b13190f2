"""Gives a function a gradient of one's own choosing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Any:
        ctx.gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.gradient(grads[0]), None, None


def with_gradient(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    """`forward(x)`, whose gradient with respect to `x` is `backward` of its own."""
    result: Tensor = _WithGradient.apply(x, forward, backward)
    return result
