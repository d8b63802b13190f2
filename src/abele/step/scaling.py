"""The loss scale: the optimizer's number, times a power of two that `optim.AutoScale` adjusts."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from abele.functional import collectives
from abele.step import names, optim
from abele.step.body import Body

_LARGEST_EXPONENT = 64


def base_scale(body: Body) -> Tensor:
    return body.read(names.LOSS_SCALE, (), torch.float32)


def loss_scale(body: Body, optimizer: optim.Optimizer) -> Tensor:
    if optimizer.auto_scale is None:
        return base_scale(body)
    exponent = body.read(names.SCALE_EXPONENT, (), torch.int32)
    # Built from its bits, the power of two is exact on every backend.
    return base_scale(body) * ((exponent + 127) << 23).view(torch.float32)


def count(body: Body, auto: optim.AutoScale, grads: Iterable[Tensor | None], adds: bool) -> Tensor:
    """Count the small and the large elements of `grads`: if it `adds`, in the update so far."""
    edge, large, total = auto.edge * torch.finfo(torch.float16).max, torch.tensor(0), 0
    for grad in grads:
        if grad is not None:
            large, total = large + (~(grad.float().abs() < edge)).sum(), total + grad.numel()
    counts = torch.stack([total - large, large])
    if adds:
        is_first = body.read(names.POSITION, (), torch.float32) == 1
        counts = torch.where(is_first, counts, held_counts(body) + counts)
        body.write(names.SCALE_COUNTS, counts)
    return counts


def held_counts(body: Body) -> Tensor:
    return body.read(names.SCALE_COUNTS, (2,), torch.int64)


def adjust(
    body: Body, auto: optim.AutoScale, counts: Tensor, grads: Sequence[Tensor], private: bool
) -> Tensor:
    """Choose the next update's scale, and say whether this one's `grads` are fit to use.

    `private` replicas each have their own counts and gradients, but must decide alike.
    """
    overflows = sum(((~grad.isfinite()).sum() for grad in grads), torch.tensor(0))
    if private:
        counts, overflows = collectives.reduce_each([counts, overflows])
    exponent, age = (body.read(name, (), torch.int32) for name in names.SCALE_STATE)
    too_many = counts[1].float() > auto.threshold * counts.sum().float()
    change = torch.where(age == 0, torch.where(too_many, -1, 1), 0)
    moved = exponent + torch.where(overflows > 0, -1, change).int()
    body.write(names.SCALE_EXPONENT, moved.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
    body.write(names.SCALE_AGE, torch.where(age + 1 < auto.period, age + 1, 0))
    return overflows == 0
