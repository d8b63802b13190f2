"""Differentiable operations across replicas. Each is a cut; outside a step there is one replica."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from abele.capture import current
from abele.capture.context import step_context
from abele.errors import CaptureError
from abele.ir.layout import Layout
from abele.ops.gradients import with_gradient
from abele.passes.exchanges import Collective, Combine, GradientSum, JobSum

Groups = Sequence[Sequence[int]] | None
"""The replicas that work together, in groups of one size. None is one group of them all."""
Reduction = Literal["sum", "mean", "prod", "min", "max", "and", "or"]

_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.logical_and,
    "or": torch.logical_or,
}


def _layout() -> Layout:
    context = step_context()
    return Layout() if context is None else context.layout


def replica_count() -> int:
    """How many replicas the whole job has."""
    return _layout().all_replicas


def replica_index() -> Tensor:
    """The number of the running replica, as an int64 scalar."""
    context = step_context()
    return torch.zeros((), dtype=torch.int64) if context is None else context.replica.clone()


def _resolve(groups: Groups) -> Sequence[Sequence[int]]:
    everyone = list(range(replica_count()))
    if groups is None:
        return [everyone]
    members = sorted(replica for group in groups for replica in group)
    if members != everyone or len({len(group) for group in groups}) != 1:
        raise CaptureError(
            f"The groups {[list(group) for group in groups]} must be of one size and hold each of "
            f"the {len(everyone)} replicas once."
        )
    return groups


def _apply(name: str, xs: Sequence[Tensor], groups: Groups, combine: Combine) -> list[Tensor]:
    groups = _resolve(groups)
    like = [combine([x.detach()] * len(groups[0]))[0] for x in xs]
    if len(groups[0]) == 1:
        return [result.clone() for result in like]
    results: list[Tensor] = current().call(Collective(name, groups, combine, _layout()), xs, like)
    return results


def _reduced(parts: list[Tensor], how: Reduction) -> Tensor:
    dtype = parts[0].dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        parts = [part.float() for part in parts]
    total = reduce(_PAIRWISE[how], parts)
    return (total / len(parts) if how == "mean" else total).to(dtype)


def reduce_each(
    xs: Sequence[Tensor], how: Reduction = "sum", groups: Groups = None
) -> list[Tensor]:
    """All-reduce many tensors in one cut, with no gradient."""
    layout = _layout()
    plain = all(x.dtype == torch.float32 for x in xs) and len(_resolve(groups)) == 1
    if layout.processes > 1 and how == "sum" and plain and xs:
        return list(current().call(JobSum(layout), xs, xs))
    return _apply("all_reduce", xs, groups, lambda parts: [_reduced(parts, how)] * len(parts))


def sum_accumulators(xs: Sequence[Tensor]) -> list[Tensor]:
    """Sum over the job's processes what each has summed over its own replicas."""
    sums: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(x.dtype for x in xs):
        alike = {number: x for number, x in enumerate(xs) if x.dtype == dtype}
        terms = list(alike.values())
        sums |= zip(alike, current().call(GradientSum(_layout()), terms, terms), strict=True)
    return [sums[number] for number in range(len(xs))]


def all_reduce(x: Tensor, how: Reduction = "sum", groups: Groups = None) -> Tensor:
    """Every member's `x` combined. Only sums and means have a gradient."""

    def forward(x: Tensor) -> Tensor:
        return reduce_each([x], how, groups)[0]

    def backward(grad: Tensor) -> Tensor:
        if how not in ("sum", "mean"):
            raise CaptureError(f"An all-reduce by {how!r} has no gradient. Detach its input.")
        return forward(grad)

    return with_gradient(x, forward, backward)


def all_gather(x: Tensor, groups: Groups = None, sum_gradients: bool = True) -> Tensor:
    """Every member's `x`, stacked.

    A member's gradient is its own slice of the result's, summed over members if `sum_gradients`.
    """

    def gather(parts: list[Tensor]) -> list[Tensor]:
        return [torch.stack(parts)] * len(parts)

    def own_slice(parts: list[Tensor]) -> list[Tensor]:
        if sum_gradients:
            return list(_reduced(parts, "sum"))
        return [part[member] for member, part in enumerate(parts)]

    return with_gradient(
        x,
        lambda x: _apply("all_gather", [x], groups, gather)[0],
        lambda grad: _apply("all_gather_backward", [grad], groups, own_slice)[0],
    )


def reduce_scatter(x: Tensor, how: Reduction = "sum", groups: Groups = None) -> Tensor:
    """This member's equal share of the all-reduce of `x`, flattened and padded with zeros."""
    size = len(_resolve(groups)[0])
    shares = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % size)).view(size, -1)

    def scatter(parts: list[Tensor]) -> list[Tensor]:
        return list(_reduced(parts, how))

    def backward(grad: Tensor) -> Tensor:
        if how not in ("sum", "mean"):
            raise CaptureError(f"A reduce-scatter by {how!r} has no gradient. Detach its input.")
        return all_gather(grad, groups) / (size if how == "mean" else 1)

    return with_gradient(
        shares, lambda x: _apply("reduce_scatter", [x], groups, scatter)[0], backward
    )


def all_to_all(x: Tensor, groups: Groups = None) -> Tensor:
    """Split `x` evenly along its first dimension, and swap the parts among the members."""
    size = len(_resolve(groups)[0])
    if x.dim() == 0 or x.shape[0] % size:
        raise CaptureError(
            f"An all-to-all among {size} replicas needs a first dimension that {size} divides, "
            f"but the shape is {list(x.shape)}."
        )

    def swap(parts: list[Tensor]) -> list[Tensor]:
        return [torch.cat(row) for row in zip(*(part.chunk(size) for part in parts), strict=True)]

    def apply(x: Tensor) -> Tensor:
        return _apply("all_to_all", [x], groups, swap)[0]

    return with_gradient(x, apply, apply)
