"""Running totals, sorting and searching, as calls of the kernel library."""

from math import prod
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, Number, cast, where
from abele.backends.native.indexing import dense_strides
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import reading, writing
from abele.backends.native.lowering.gathers import check, gather
from abele.backends.native.lowering.reductions import finish, numeric
from abele.backends.native.lowering.shapes import positions
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Call, Pointer
from abele.backends.native.values import Value

_STEP = 64
"""The multiply-adds that one dependent scalar operation takes as long as."""


def _prepared(builder: Builder, x: Value) -> Value:
    """`x` with at least one dimension, in a type that the kernels take."""
    return builder.widen(numeric(builder, x)).reshape(x.shape or [1])


def _rows(builder: Builder, x: Value) -> Pointer:
    return reading(builder.dense(x))


def _scan(builder: Builder, x: Value, dim: int, multiply: bool = False) -> Value:
    x = _prepared(builder, x)
    dim %= x.rank
    result = builder.empty(x.shape, x.dtype)
    shape = [prod(x.shape[:dim]), x.shape[dim], prod(x.shape[dim + 1 :]), multiply]
    builder.add(Call("scan", [shape, _rows(builder, x), writing(result)], _STEP * x.size))
    return result


@lowers("cumsum")
def _cumsum(builder: Builder, x: Value, dim: int, **_: Any) -> Value:
    return finish(builder, _scan(builder, builder.convert(x, builder.result.dtype), dim))


@lowers("cumprod")
def _cumprod(builder: Builder, x: Value, dim: int, **_: Any) -> Value:
    return finish(builder, _scan(builder, builder.convert(x, builder.result.dtype), dim, True))


def _first(builder: Builder, x: Value, dim: int, count: int, descending: bool) -> list[Value]:
    """The first `count` elements in order along `dim`, and their places. Ties keep their order."""
    rows = _prepared(builder, x).transpose(dim, -1)
    length, source = rows.shape[-1], _rows(builder, rows)
    require(length < 1 << 32)
    places = builder.empty([*rows.shape[:-1], count], torch.int64)
    size = library.sort_shared_size(rows.size, length, rows.dtype.itemsize)
    shared = writing(builder.empty([size], torch.int64)) if size else None
    shape = [rows.size // length, length, count, descending]
    work = _STEP * rows.size * count.bit_length()
    builder.add(Call("sort_rows", [shape, source, writing(places), shared], work))
    results = gather(builder, rows, -1, places), places
    return [finish(builder, y.transpose(dim, -1), place) for place, y in enumerate(results)]


@lowers("sort.default", "sort.stable")
def _sort(
    builder: Builder, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    return _first(builder, x, dim, x.shape[dim] if x.rank else 1, descending)


@lowers("topk.default")
def _topk(
    builder: Builder, x: Value, count: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[Value]:
    return _first(builder, x, dim, count, largest)


def _search(builder: Builder, ordered: Value, x: Value, right: bool) -> Value:
    require(ordered.dtype == x.dtype)
    rows, places = prod(ordered.shape[:-1]), builder.empty(x.shape, torch.int64)
    sources = (_rows(builder, _prepared(builder, each)) for each in (ordered, x))
    shape = [rows, ordered.shape[-1], x.size // rows, right]
    work = _STEP * x.size * ordered.shape[-1].bit_length()
    builder.add(Call("search_rows", [shape, *sources, writing(places)], work))
    return places


@lowers("searchsorted.Tensor")
def _searchsorted(builder: Builder, ordered: Value, x: Value, **options: Any) -> Value:
    require(options.get("sorter") is None)
    right = bool(options.get("right")) or options.get("side") == "right"
    if x.rank:
        dtype = torch.promote_types(ordered.dtype, x.dtype)
        ordered, x = builder.convert(ordered, dtype), builder.convert(x, dtype)
    return finish(builder, _search(builder, ordered, x, right))


@lowers("bucketize.Tensor")
def _bucketize(builder: Builder, x: Value, boundaries: Value, **options: Any) -> Value:
    return _searchsorted(builder, boundaries, x, **options)


@lowers("nonzero_static.default")
def _nonzero_static(builder: Builder, x: Value, *, size: int, fill_value: Number = -1) -> Value:
    require(x.size < 1 << 31)
    flags = builder.convert(x, torch.bool).reshape([x.size])
    flat = _search(builder, _scan(builder, flags, 0), positions([size], 0), right=True)

    def coordinate(flat: Expr, dim: Expr) -> Expr:
        result = cast(fill_value, torch.int64)
        for number, (extent, stride) in enumerate(
            zip(x.shape, dense_strides(x.shape), strict=True)
        ):
            above = flat / stride
            result = where(
                dim.eq(number) & (flat < x.size), above - above / extent * extent, result
            )
        return result

    return builder.map(coordinate, flat.reshape([size, 1]), positions([x.rank], 0))


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(builder: Builder, counts: Value, *, output_size: int) -> Value:
    ends = _scan(builder, builder.convert(builder.share(counts), torch.int64), 0)
    check(builder, builder.map(lambda n: n >= 0, counts), "repeats can not be negative")
    fits = builder.map(lambda n: n.eq(output_size), ends.narrow(0, ends.size - 1, 1))
    check(builder, fits, "allocated size does not match required size")
    places = builder.empty([output_size], torch.int64)
    arguments = [ends.size, reading(builder.dense(ends)), output_size, writing(places)]
    builder.add(Call("repeat_places", arguments, 8 * output_size))
    return finish(builder, places)
