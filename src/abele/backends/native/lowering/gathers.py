"""Reading and writing at positions that depend on data, and the guards that check them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from abele.backends.native.builder import Builder, Placing, broadcast
from abele.backends.native.expressions import (
    Expr,
    Number,
    call,
    cast,
    constant,
    identity,
    lookup,
    where,
)
from abele.backends.native.indexing import Index, Position
from abele.backends.native.lowering import patches
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Check
from abele.backends.native.values import Value, replaced


@lowers("abele::guard")
def _guard(builder: Builder, x: Value, ok: Value, message: str) -> Value:
    check(builder, ok, message)
    return x


@lowers("abele::check")
def check(builder: Builder, ok: Value, message: str) -> Value:
    """Fault with `message` unless all of `ok` is true."""
    truths = builder.convert(builder.convert(ok.unexpanded, torch.bool), torch.int32)
    flag = builder.reduce("minimum", truths, range(truths.rank))
    builder.add(Check(builder.dense(flag).buffer, message))
    return ok


def gathered(
    builder: Builder, x: Value, shape: Sequence[int], source: Callable, *indices: Value
) -> Value:
    """The elements of `x` at `source(position)`, which uses `indices`."""
    if x.cost:
        builder.store(x.root)
    return Value(shape, x.dtype, lambda at: x.at(tuple(source(at))), (x, *indices), cost=1)


def _prepared(builder: Builder, index: Value) -> Value:
    require(index.dtype in (torch.int32, torch.int64))
    if index.cost:
        builder.store(index.root)
    return index


def _along(
    builder: Builder, x: Value, dim: int, index: Value
) -> Callable[[Position], Sequence[Index]]:
    """Positions in `x` whose part along `dim` comes from `index`, at the same position."""
    require(x.rank and index.rank == x.rank)
    dim, index = dim % x.rank, _prepared(builder, index)
    return lambda at: replaced(at, dim, lookup(index.at(at), x.shape[dim]))


def _spread(index: Value, dim: int, shape: Sequence[int]) -> Value:
    require(shape)
    return index.reshape(replaced([1] * len(shape), dim % len(shape), index.size)).expand(shape)


@lowers("gather")
def gather(builder: Builder, x: Value, dim: int, index: Value, **_: Any) -> Value:
    return gathered(builder, x, index.shape, _along(builder, x, dim, index), index)


@lowers("index_select")
def _index_select(builder: Builder, x: Value, dim: int, index: Value) -> Value:
    return gather(builder, x, dim, _spread(index, dim, builder.result.shape))


@lowers("embedding")
def _embedding(builder: Builder, weight: Value, index: Value, *_: Any) -> Value:
    rows = weight.shape[0]
    _prepared(builder, index)
    return gathered(
        builder,
        weight,
        builder.result.shape,
        lambda at: (lookup(index.at(at[:-1]), rows), at[-1]),
        index,
    )


def scattered(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, combine: str | None
) -> Value:
    placing = _along(builder, x, dim, index)
    part = builder.convert(source, x.dtype).view(index.shape, lambda at: at)
    return _changed(builder, x, part, placing, [dim % x.rank], combine)


def _changed(
    builder: Builder,
    x: Value,
    part: Value,
    placing: Placing,
    serial: Collection[int],
    combine: str | None,
) -> Value:
    def add_to(total: Value, factor: Value | Number) -> None:
        builder.scatter(total, patches.times(builder, part, factor), placing, serial, "add")

    result = builder.copy(x)
    builder.scatter(result, part, placing, serial, combine)
    if combine == "add" and builder.is_zero(x):
        patches.mark(result, add_to, part.size)
    return result


@lowers("scatter.src", "scatter.value")
def _scatter(builder: Builder, x: Value, dim: int, index: Value, source: Value | Number) -> Value:
    if not isinstance(source, Value):
        source = builder.full(index.shape, source, x.dtype)
    return scattered(builder, x, dim, index, source, None)


@lowers("scatter_add")
def _scatter_add(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    require(x.dtype != torch.bool)
    return builder.convert(scattered(builder, builder.widen(x), dim, index, source, "add"), x.dtype)


_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


@lowers("scatter_reduce.two")
def _scatter_reduce(
    builder: Builder,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    how: str,
    include_self: bool = True,
) -> Value:
    require(how in _COMBINES and x.dtype != torch.bool)
    require(how != "mean" or x.dtype.is_floating_point)
    total, combine = builder.widen(x), _COMBINES[how]
    if not include_self:
        total = _scatter(builder, total, dim, index, identity(combine, total.dtype).detail)
    total = scattered(builder, total, dim, index, source, combine)
    if how == "mean":
        own, ones = (
            builder.full(*each, torch.int32) for each in ((x.shape, include_self), (index.shape, 1))
        )
        counts = scattered(builder, own, dim, index, ones, "add")
        total = builder.map(lambda y, n: y / cast(call("maximum", n, 1), y.dtype), total, counts)
    return builder.convert(total, x.dtype)


@lowers("index_reduce.default")
def _index_reduce(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, how: str, **options: bool
) -> Value:
    spread = _spread(index, dim, source.shape)
    return _scatter_reduce(builder, x, dim, spread, source, how, **options)


@lowers("take.default")
def _take(builder: Builder, x: Value, index: Value) -> Value:
    return _index(builder, x.reshape([x.size]), [index])


@lowers("put.default")
def _put(builder: Builder, x: Value, index: Value, source: Value, add: bool = False) -> Value:
    flat, places, source = (each.reshape([each.size]) for each in (x, index, source))
    return _index_put(builder, flat, [places], source, add).reshape(x.shape)


@lowers("histc.default")
def _histc(builder: Builder, x: Value, bins: int = 100, low: Number = 0, high: Number = 0) -> Value:
    require(low < high and x.dtype in (torch.float32, torch.float64) and x.size < 1 << 24)

    def place(y: Expr) -> Expr:
        """The bin, or one past the last for what no bin holds."""
        found = (y - low) * bins / (constant(high, y.dtype) - low)
        inside = (y >= low) & (y <= high)
        return cast(where(inside, call("minimum", found, bins - 1), bins), torch.int32)

    places = builder.map(place, x.reshape([x.size]))
    zeros, ones = builder.full([bins + 1], 0, x.dtype), builder.full([x.size], 1, x.dtype)
    return scattered(builder, zeros, 0, places, ones, "add").narrow(0, 0, bins)


@lowers("index_add")
def _index_add(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, alpha: Number = 1
) -> Value:
    scaled = builder.map(lambda element: element * alpha, source)
    return _scatter_add(builder, x, dim, _spread(index, dim, source.shape), scaled)


@lowers("index_copy")
def _index_copy(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scattered(builder, x, dim, _spread(index, dim, source.shape), source, None)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(builder: Builder, x: Value, dim: int, index: Value, fill: Value | Number) -> Value:
    require(x.rank)
    shape = replaced(x.shape, dim % x.rank, index.size)
    index = builder.map(lambda i: where(i < 0, i + x.shape[dim], i), index)
    source = fill.expand(shape) if isinstance(fill, Value) else fill
    return _scatter(builder, x, dim, _spread(index, dim, shape), source)


@lowers("embedding_dense_backward")
def _embedding_backward(
    builder: Builder, grad: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    require(not by_frequency)
    shape = (index.size, grad.shape[-1])
    grad, index = grad.reshape(shape), _spread(_prepared(builder, index), 0, shape)
    if padding >= 0:
        grad = builder.map(
            lambda g, row: where(row.eq(padding), 0, g), grad, index, dtype=grad.dtype
        )
    return _scatter_add(builder, builder.full((rows, shape[1]), 0, grad.dtype), 0, index, grad)


class _Subscript:
    """A subscript of `x` made of integer tensors and whole slices, by NumPy's rules."""

    def __init__(self, builder: Builder, x: Value, indices: Sequence[Value | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        require(
            given and all(index.dtype in (torch.int32, torch.int64) for index in given.values())
        )
        common = broadcast([index.shape for index in given.values()])
        self.indices = {
            dim: _prepared(builder, self._wrapped(builder, index, x.shape[dim])).expand(common)
            for dim, index in given.items()
        }
        adjacent = max(given) - min(given) == len(given) - 1
        first = min(given) if adjacent else 0
        self.dims = range(first, first + len(common))
        """Where the index tensors' dimensions are in the selection."""
        whole = [n for dim, n in enumerate(x.shape) if dim not in given]
        self.shape, self.extents = (*whole[:first], *common, *whole[first:]), x.shape

    @staticmethod
    def _wrapped(builder: Builder, index: Value, extent: int) -> Value:
        return builder.map(lambda i: where(i < 0, i + extent, i), index)

    def source(self, at: Position) -> list[Index]:
        start, stop = self.dims.start, self.dims.stop
        whole = iter((*at[:start], *at[stop:]))
        return [
            lookup(self.indices[dim].at(at[start:stop]), extent)
            if dim in self.indices
            else next(whole)
            for dim, extent in enumerate(self.extents)
        ]


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(builder: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    subscript = _Subscript(builder, x, indices)
    return gathered(builder, x, subscript.shape, subscript.source, *subscript.indices.values())


@lowers("index_put.default", "_unsafe_index_put", "_index_put_impl.default")
def _index_put(
    builder: Builder,
    x: Value,
    indices: Sequence[Value | None],
    source: Value,
    add: bool = False,
    *_: Any,
) -> Value:
    subscript = _Subscript(builder, x, indices)
    require(source.rank <= len(subscript.shape) and not (add and x.dtype == torch.bool))
    whole, combine = (builder.widen(x), "add") if add else (x, None)
    part = builder.convert(source, whole.dtype).expand(subscript.shape)
    result = _changed(builder, whole, part, subscript.source, subscript.dims, combine)
    return builder.convert(result, x.dtype)
