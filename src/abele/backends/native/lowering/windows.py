"""Windows that are spelled out: those of `nn.Unfold` and `nn.Fold`, and of uneven pooling."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, cast, number_of, where
from abele.backends.native.indexing import Index, Position
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.shapes import positions
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced

_MOST_TAPS = 32
"""The largest window whose elements are added up by a vectorised loop each."""


class _Windows:
    """Those of images of `shape`. The zeros in `padded` have room for the images in `inside`."""

    def __init__(self, builder: Builder, shape: Sequence[int], like: Value, *settings: Any) -> None:
        kernel, dilation, padding, stride = settings
        *outer, height, width = shape
        sizes = [n + 2 * pad for n, pad in zip((height, width), padding, strict=True)]
        self.padded = self.inside = builder.copy(builder.full([*outer, *sizes], 0, like.dtype))
        for dim in (-2, -1):
            self.inside = self.inside.narrow(dim, padding[dim], shape[dim])
        spans = zip(sizes, kernel, dilation, stride, strict=True)
        self.shape = [*outer, *kernel, *((n - d * (k - 1) - 1) // s + 1 for n, k, d, s in spans)]
        self._steps = dilation, stride

    def source(self, at: Position) -> Position:
        steps = zip(at[-4:-2], at[-2:], *self._steps, strict=True)
        return *at[:-4], *(tap * dilation + place * step for tap, place, dilation, step in steps)


@lowers("im2col.default")
def _im2col(builder: Builder, x: Value, *settings: Any) -> Value:
    windows = _Windows(builder, x.shape, x, *settings)
    builder.write(windows.inside, x)
    copied = builder.copy(windows.padded.view(windows.shape, windows.source))
    return copied.reshape(builder.result.shape)


@lowers("col2im.default")
def _col2im(builder: Builder, columns: Value, _: Any, kernel: Any, *settings: Any) -> Value:
    require(columns.dtype.is_floating_point)
    columns = builder.widen(columns)
    windows = _Windows(builder, builder.result.shape, columns, kernel, *settings)
    parts = columns.reshape(windows.shape)
    if prod(kernel) > _MOST_TAPS:
        serial = range(parts.rank - 4, parts.rank)
        builder.scatter(windows.padded, parts, windows.source, serial, "add")
        return finish(builder, windows.inside)
    totals = windows.padded.view(windows.shape, windows.source)
    for row, column in product(*map(range, kernel)):
        total, part = (x.narrow(-4, row, 1).narrow(-3, column, 1) for x in (totals, parts))
        builder.write(total, builder.map(Expr.__add__, total, part))
    return finish(builder, windows.inside)


@lowers("unfold_backward.default")
def _unfold_backward(
    builder: Builder, grad: Value, shape: Sequence[int], dim: int, size: int, step: int
) -> Value:
    require(shape and grad.dtype.is_floating_point)
    dim, grad = dim % len(shape), builder.widen(grad)
    total = builder.copy(builder.full(shape, 0, grad.dtype))

    def placing(at: Position) -> Position:
        return replaced(at[:-1], dim, at[dim] * step + at[-1])

    if step >= size:
        builder.write(total, grad, placing)
    else:
        builder.scatter(total, grad, placing, [dim, grad.rank - 1], "add")
    return finish(builder, total)


class _Uneven:
    """The windows of adaptive pooling along `dim`, whose places are along a new last dimension."""

    def __init__(self, dim: int, old: int, new: int) -> None:
        require(old * new < 1 << 30)
        self._dim, self._old, self._new = dim, old, new
        self.longest = max(-(-(i + 1) * old // new) - i * old // new for i in range(new))

    def _start(self, at: Position) -> Index:
        return at[self._dim] * self._old // self._new

    def source(self, at: Position) -> Position:
        return replaced(at[:-1], self._dim, (self._start(at) + at[-1]).clamp(0, self._old - 1))

    def shares(self, builder: Builder, x: Value) -> Value:
        """Each element over its window's length, or zero beyond that."""

        def length(at: Position) -> Expr:
            end = (at[self._dim] * self._old + (self._old + self._new - 1)) // self._new
            return number_of(end - self._start(at))

        line = replaced([1] * x.rank, self._dim, self._new)
        lengths = Value(line, torch.int32, length, cost=4)
        return builder.map(
            lambda y, n, tap: where(tap < n, y * (1 / cast(n, y.dtype)), 0),
            *(x, lengths, positions(x.shape, -1)),
        )


def uneven_means(builder: Builder, x: Value) -> Value:
    """Adaptive average pooling whose windows do not tile `x`."""
    x = builder.widen(x)
    for dim, (old, new) in enumerate(zip(x.shape, builder.result.shape, strict=True)):
        if old != new:
            windows, shape = _Uneven(dim, old, new), replaced(x.shape, dim, new)
            terms = builder.share(x).view([*shape, windows.longest], windows.source)
            x = builder.reduce("add", windows.shares(builder, terms), [-1]).reshape(shape)
    return finish(builder, x)


def uneven_means_backward(builder: Builder, grad: Value) -> Value:
    grad = builder.widen(grad)
    for dim, (old, new) in reversed(
        [*enumerate(zip(builder.result.shape, grad.shape, strict=True))]
    ):
        if old != new:
            windows = _Uneven(dim, old, new)
            terms = builder.share(grad).view([*grad.shape, windows.longest], lambda at: at[:-1])
            total = builder.copy(builder.full(replaced(grad.shape, dim, old), 0, grad.dtype))
            shares = windows.shares(builder, terms)
            builder.scatter(total, shares, windows.source, [dim, grad.rank], "add")
            grad = total
    return finish(builder, grad)
