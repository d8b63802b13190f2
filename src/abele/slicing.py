"""Slices of a fixed size whose start is a tensor. As on an IPU, they wrap around at the end."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sliced(x: Tensor, starts: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """The part of `x` that has `sizes` along `axes`, from the index in `starts` for each."""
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
