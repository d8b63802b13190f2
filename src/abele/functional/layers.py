"""Functions of `torch.nn.functional` in forms that read no values, or that torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.capture import current
from abele.ir.graph import map_tensors
from abele.ops import guard
from abele.ops.gradients import with_gradient
from abele.rules.guards import checked


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch reads the labels to check them. A guard does that here."""
    if num_classes < 0:
        labels = current().data_of(tensor, "one_hot without num_classes")
        num_classes = max(labels.flatten().tolist()) + 1
    return (checked(tensor, num_classes).unsqueeze(-1) == torch.arange(num_classes)).long()


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str
) -> Any:
    """Torch reads the variances to check them. A guard does that here."""
    if not isinstance(var, Tensor):
        return NotImplemented
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] else var
    message = f"A variance{current().origins.here()} is negative."
    var = with_gradient(var, lambda x: guard(x, x >= 0, message).clamp(min=eps), lambda grad: grad)
    loss = (var.log() + (input - target) ** 2 / var + full * math.log(math.tau)) / 2
    return {"none": loss, "mean": loss.mean(), "sum": loss.sum()}[reduction]


def strided_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Channel c is in group c mod `num_groups`."""
    order = torch.arange(input.shape[1]).view(-1, num_groups).t().flatten()
    weight, bias = map_tensors(lambda x: x[order], (weight, bias))
    return functional.group_norm(input[:, order], num_groups, weight, bias, eps)[:, order.argsort()]
