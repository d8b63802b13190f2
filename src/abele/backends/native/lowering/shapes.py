"""Operators that make, rearrange, cut and join tensors without arithmetic."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from abele.backends.native.builder import SMALL_PART, Builder
from abele.backends.native.expressions import Expr, Number, cast, number_of, where
from abele.backends.native.indexing import Position, dot
from abele.backends.native.lowering import patches
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced


def positions(shape: Sequence[int], dim: int) -> Value:
    """Each element's position along `dim`, as int32, in a shape that broadcasts to `shape`."""
    dim %= len(shape)
    require(shape[dim] < 1 << 31)
    line = replaced([1] * len(shape), dim, shape[dim])
    return Value(line, torch.int32, lambda at: number_of(at[dim]))


@lowers("full")
def _full(builder: Builder, size: Sequence[int], fill: Number, **_: Any) -> Value:
    return builder.full(size, fill, builder.result.dtype)


@lowers("arange")
def _arange(builder: Builder, *limits: Number, **_: Any) -> Value:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    shape, dtype = builder.result.shape, builder.result.dtype
    if isinstance(start, int) and isinstance(step, int):
        return Value(shape, dtype, lambda at: cast(number_of(at[0] * step + start), dtype))
    require(dtype.is_floating_point)
    return builder.map(
        lambda i: cast(i, torch.float64) * step + start, positions(shape, 0), dtype=dtype
    )


@lowers("eye")
def _eye(builder: Builder, *_: int, **__: Any) -> Value:
    shape, dtype = builder.result.shape, builder.result.dtype
    return builder.map(Expr.eq, positions(shape, 0), positions(shape, 1), dtype=dtype)


@lowers("clone", "alias", "detach", "contiguous", "lift_fresh", "lift_fresh_copy")
def _same(builder: Builder, x: Value, **_: Any) -> Value:
    return x


@lowers("reshape", "view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(builder: Builder, x: Value, *_: Any) -> Value:
    return x.reshape(builder.result.shape)


@lowers("permute")
def _permute(builder: Builder, x: Value, order: Sequence[int]) -> Value:
    return x.permute(order)


@lowers("t", "transpose.int")
def _transpose(builder: Builder, x: Value, first: int = 0, second: int = 1) -> Value:
    return x.transpose(first, second)


@lowers("expand")
def _expand(builder: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return x.expand(builder.result.shape)


def _start(extent: int, start: int | None) -> int:
    return slice(start, None).indices(extent)[0]


@lowers("slice.Tensor")
def _slice(
    builder: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    length = builder.result.shape[dim]
    return x if length == x.shape[dim] else x.narrow(dim, _start(x.shape[dim], start), length, step)


@lowers("select.int")
def _select(builder: Builder, x: Value, dim: int, index: int) -> Value:
    return x.narrow(dim, index % x.shape[dim], 1).reshape(builder.result.shape)


@lowers("flip")
def _flip(builder: Builder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers("repeat")
def _repeat(builder: Builder, x: Value, repeats: Sequence[int]) -> Value:
    extra = len(repeats) - x.rank
    return x.view(
        builder.result.shape, lambda at: [i % n for i, n in zip(at[extra:], x.shape, strict=True)]
    )


@lowers("roll")
def _roll(builder: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    rolled = x if dims else x.reshape([x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = rolled.shape[dim]
        if moved := shift % extent:
            ends = rolled.narrow(dim, extent - moved, moved), rolled.narrow(dim, 0, extent - moved)
            rolled = concatenate(builder, ends, dim, x.dtype)
    return rolled.reshape(x.shape)


@lowers("unfold")
def _unfold(builder: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    require(x.rank)
    dim %= x.rank
    return x.view(builder.result.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


def _diagonal_of(x: Value, shape: Sequence[int], offset: int, first: int, second: int) -> Value:
    def source(at: Position) -> list:
        ends = {first % x.rank: at[-1] + max(-offset, 0), second % x.rank: at[-1] + max(offset, 0)}
        others = iter(at)
        return [ends[dim] if dim in ends else next(others) for dim in range(x.rank)]

    return x.view(shape, source)


@lowers("diagonal.default", "diagonal_copy")
def _diagonal(
    builder: Builder, x: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    return _diagonal_of(x, builder.result.shape, offset, first, second)


@lowers("diagonal_scatter")
def _diagonal_scatter(
    builder: Builder, x: Value, part: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    result = builder.copy(x)
    builder.write(
        _diagonal_of(result, part.shape, offset, first, second), builder.convert(part, x.dtype)
    )
    return result


@lowers("diagonal_backward")
def _diagonal_backward(builder: Builder, grad: Value, shape: Sequence[int], *where: int) -> Value:
    return _diagonal_scatter(builder, builder.full(shape, 0, grad.dtype), grad, *where)


@lowers("diag_embed")
def _diag_embed(
    builder: Builder, x: Value, offset: int = 0, first: int = -2, second: int = -1
) -> Value:
    return _diagonal_backward(builder, x, builder.result.shape, offset, first, second)


@lowers("pixel_shuffle")
def _pixel_shuffle(builder: Builder, x: Value, factor: int) -> Value:
    *_, channels, height, width = shape = builder.result.shape
    blocks = (x.size // (channels * height * width), channels, factor, factor, *x.shape[-2:])
    return x.reshape(blocks).permute([0, 1, 4, 2, 5, 3]).reshape(shape)


@lowers("pixel_unshuffle")
def _pixel_unshuffle(builder: Builder, x: Value, factor: int) -> Value:
    *_, height, width = shape = builder.result.shape
    blocks = x.reshape([prod(x.shape[:-2]), height, factor, width, factor])
    return blocks.permute([0, 2, 4, 1, 3]).reshape(shape)


@lowers("channel_shuffle")
def _channel_shuffle(builder: Builder, x: Value, groups: int) -> Value:
    batch, channels, *others = x.shape
    return x.reshape([batch, groups, channels // groups, *others]).transpose(1, 2).reshape(x.shape)


@lowers("rot90")
def _rot90(builder: Builder, x: Value, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    for _ in range(turns % 4):
        x = _flip(builder, x, dims[1:]).transpose(*dims)
    return x


@lowers("abele::strided")
def _strided(builder: Builder, flat: Value, size: Any, stride: Any, offset: int) -> Value:
    return flat.view(size, lambda at: [dot(at, stride, offset)])


@lowers("abele::strided_scatter")
def _strided_scatter(builder: Builder, flat: Value, part: Value, stride: Any, offset: int) -> Value:
    reach = 0
    for step, extent in sorted(zip(stride, part.shape, strict=True)):
        require(extent == 1 or step > reach)
        reach += step * (extent - 1)
    result = builder.copy(flat)
    builder.write(result, builder.convert(part, flat.dtype), lambda at: [dot(at, stride, offset)])
    return result


def concatenate(builder: Builder, parts: Sequence[Value], dim: int, dtype: torch.dtype) -> Value:
    dim %= parts[0].rank
    shape = replaced(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    largest = max(parts, key=lambda part: part.size)
    result = builder.empty(shape, dtype, builder.order_of(largest))
    start = 0
    for part in parts:
        builder.write(result.narrow(dim, start, part.shape[dim]), builder.convert(part, dtype))
        start += part.shape[dim]
    return result


@lowers("cat", empty=True)
def _cat(builder: Builder, parts: Sequence[Value], dim: int = 0) -> Value:
    parts, dtype = [part for part in parts if part.size], builder.result.dtype
    require(parts)
    if len(parts) == 1:
        return builder.convert(parts[0], dtype)
    return concatenate(builder, parts, dim, dtype)


@lowers("stack")
def _stack(builder: Builder, parts: Sequence[Value], dim: int = 0) -> Value:
    shape = builder.result.shape
    single = replaced(shape, dim % len(shape), 1)
    return _cat(builder, [part.reshape(single) for part in parts], dim)


@lowers("slice_scatter")
def _slice_scatter(
    builder: Builder,
    x: Value,
    part: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    part = builder.convert(part, x.dtype)
    if part.shape == x.shape:
        return part
    place = dim, _start(x.shape[dim], start), part.shape[dim], step
    result = builder.copy(x, builder.order_of(x if x.buffers() else part))
    builder.write(result.narrow(*place), part)
    if builder.is_zero(x):
        _mark_as_zeros_around(builder, result, part, *place)
    return result


def _mark_as_zeros_around(builder: Builder, whole: Value, part: Value, *place: int) -> None:
    def add_to(total: Value, factor: Value | Number) -> None:
        old, term = total.narrow(*place), patches.times(builder, part, factor)
        builder.write(old, builder.map(lambda x, y: x + y, old, term))

    patches.mark(whole, add_to, part.size)


@lowers("slice_backward")
def _slice_backward(builder: Builder, grad: Value, shape: Sequence[int], *where: Any) -> Value:
    return _slice_scatter(builder, builder.full(shape, 0, grad.dtype), grad, *where)


@lowers("select_scatter")
def _select_scatter(builder: Builder, x: Value, part: Value, dim: int, index: int) -> Value:
    part = builder.convert(part, x.dtype).reshape(replaced(x.shape, dim % x.rank, 1))
    index %= x.shape[dim]
    if x.shape[dim] >= SMALL_PART and not builder.is_zero(x):
        return _slice_scatter(builder, x, part, dim, index)
    result = builder.map(
        lambda at, new, old: where(at.eq(index), new, old),
        positions(x.shape, dim),
        part,
        x,
        dtype=x.dtype,
    )
    _mark_as_zeros_around(builder, result, part, dim, index, 1)
    return result


@lowers("select_backward")
def _select_backward(
    builder: Builder, grad: Value, shape: Sequence[int], dim: int, index: int
) -> Value:
    return _select_scatter(builder, builder.full(shape, 0, grad.dtype), grad, dim, index)


@lowers("constant_pad_nd")
def _pad(builder: Builder, x: Value, pads: Sequence[int], fill: Number = 0) -> Value:
    if not any(pads):
        return x
    filled = builder.full(builder.result.shape, fill, x.dtype)
    result = inside = builder.copy(filled, builder.order_of(x))
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        length = x.shape[-back] + min(before, 0) + min(after, 0)
        require(length > 0)
        x, inside = (
            x.narrow(-back, max(-before, 0), length),
            inside.narrow(-back, max(before, 0), length),
        )
    builder.write(inside, x)
    return result


def _edges(builder: Builder, x: Value, pads: Sequence[int], mirror: bool) -> Value:
    require(min(pads) >= 0)
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        last, step = x.shape[-back] - 1, -mirror
        parts = (
            x.narrow(-back, before * mirror, before, step),
            builder.share(x),
            x.narrow(-back, last - mirror, after, step),
        )
        x = concatenate(builder, [part for part in parts if part.size], -back, x.dtype)
    return x


def _edges_backward(
    builder: Builder, grad: Value, x: Value, pads: Sequence[int], mirror: bool
) -> Value:
    require(min(pads) >= 0)
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        dim, length, step = x.rank - back, x.shape[-back], -mirror
        total = builder.copy(
            builder.widen(grad).narrow(dim, before, length), builder.order_of(grad)
        )
        ends = (0, before, before * mirror), (before + length, after, length - 1 - mirror)
        for start, count, first in ends:
            if count:
                part = builder.widen(grad).narrow(dim, start, count)
                builder.scatter(total.narrow(dim, first, count, step), part, tuple, [dim], "add")
        grad = total
    return builder.convert(grad, x.dtype)


for _axes in (1, 2, 3):
    lowers(f"reflection_pad{_axes}d_backward")(partial(_edges_backward, mirror=True))
    lowers(f"replication_pad{_axes}d_backward")(partial(_edges_backward, mirror=False))
    lowers(f"reflection_pad{_axes}d")(partial(_edges, mirror=True))
    lowers(f"replication_pad{_axes}d")(partial(_edges, mirror=False))


def _triangle(name: str, side: int) -> None:
    @lowers(name)
    def lower(builder: Builder, x: Value, diagonal: int = 0) -> Value:
        def keep(row: Expr, column: Expr, x: Expr) -> Expr:
            return where((column - row - diagonal) * side >= 0, x, 0)

        require(abs(diagonal) < 1 << 30)
        return builder.map(keep, positions(x.shape, -2), positions(x.shape, -1), x, dtype=x.dtype)


_triangle("triu", 1)
_triangle("tril", -1)
