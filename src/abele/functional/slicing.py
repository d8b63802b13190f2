"""Slices and selections of a fixed size whose position is known only when the step runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele.capture import Traced, constant_value
from abele.ir.graph import Rules
from abele.rules.guards import checked


def sliced(x: Tensor, starts: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """The part of `x` that has `sizes` along `axes`, from the index in `starts` for each.

    As on an IPU, it wraps around at the end of an axis.
    """
    for axis, index in _window(x, starts, axes, sizes):
        x = x.index_select(axis, index)
    return x


def updated(
    x: Tensor, starts: Tensor, axes: Sequence[int], sizes: Sequence[int], part: Tensor
) -> Tensor:
    """`x` with what `sliced` reads replaced by `part`."""
    return _written(x, _window(x, starts, axes, sizes), part)


def _window(
    x: Tensor, starts: Tensor, axes: Sequence[int], sizes: Sequence[int]
) -> list[tuple[int, Tensor]]:
    starts = starts.long().reshape(len(axes))
    return [
        (axis, (starts[at] + torch.arange(size, device=x.device)) % x.shape[axis])
        for at, (axis, size) in enumerate(zip(axes, sizes, strict=True))
    ]


def _written(x: Tensor, window: list[tuple[int, Tensor]], part: Tensor) -> Tensor:
    if not window:
        return part.reshape(x.shape).to(x.dtype)
    axis, index = window[0]
    return x.index_copy(axis, index, _written(x.index_select(axis, index), window[1:], part))


def _find_scalar(x: Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """The axis and position of an index that is a run-time scalar, and `index` with 0 for it."""
    items = index if isinstance(index, tuple) else (index,)
    for at, item in enumerate(items):
        if _is_integer_scalar(item) and constant_value(item) is None:
            after_ellipsis = any(other is Ellipsis for other in items[:at])
            axis = x.dim() - _axes(items[at:]) if after_ellipsis else _axes(items[:at])
            position = checked(item.view(1), x.size(axis), wraps=True)
            return axis, position, (*items[:at], 0, *items[at + 1 :])
    return None


def _is_integer_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype == torch.int64


def _axes(items: Sequence[Any]) -> int:
    """How many axes these parts of an index stand for."""
    named = [x for x in items if not (x is None or x is Ellipsis or isinstance(x, bool))]
    masks = [x for x in named if isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8)]
    return len(named) + sum(mask.dim() - 1 for mask in masks)


def _get_item(x: Tensor, index: Any) -> Tensor:
    if (found := _find_scalar(x, index)) is None:
        return x[index]
    axis, position, index = found
    part = x.index_select(axis, position)
    if isinstance(part, Traced):
        part.view_record.read_only = (
            "It is x[i] for a tensor i, which is a copy in a compiled model. Write x[i] = value."
        )
    return _get_item(part, index)


def _set_item(x: Tensor, index: Any, new: Any) -> None:
    if (found := _find_scalar(x, index)) is None:
        x[index] = new
        return
    axis, position, index = found
    part = x.index_select(axis, position)
    _set_item(part, index, new)
    x.index_copy_(axis, position, part)


SCALAR_INDEXING: Rules = {Tensor.__getitem__: _get_item, Tensor.__setitem__: _set_item}
"""What capture calls in place of indexing, in which torch would read a scalar tensor's value."""
