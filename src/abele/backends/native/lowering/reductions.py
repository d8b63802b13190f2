"""Sums, extremes, moments and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, Operand, call, cast, where
from abele.backends.native.lowering.pointwise import exp, log, power
from abele.backends.native.lowering.shapes import positions
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value

_CACHED = 1 << 17
"""The elements that can be read twice without leaving the second-level cache."""

Dims = int | Sequence[int] | None


def dims_of(x: Value, dims: Dims) -> list[int]:
    """The dimensions that an argument names, which are all of them if it names none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed if x.rank]


def finish(builder: Builder, result: Value, place: int | None = None) -> Value:
    """`result` in the shape and type of the node's result, or of the one at `place`."""
    wanted = builder.result if place is None else builder.result[place]
    return builder.convert(result, wanted.dtype).reshape(wanted.shape)


def mean(builder: Builder, x: Value, dims: Sequence[int]) -> Value:
    total = builder.reduce("add", x, dims)
    return builder.map(lambda element: element / (x.size // total.size), total)


def moments(builder: Builder, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the sum of squared distances from it."""
    builder.share(x)
    if not (block := _block(builder, x, dims)):
        return _two_passes(builder, x, dims)
    if rows := _rows_of_block(x, block):
        outer, shape = block[0], x.shape
        x = x.reshape([*shape[:outer], shape[outer] // rows, rows, *shape[outer + 1 :]])
        found = moments(builder, x, [outer, *(dim + (dim >= outer) for dim in dims)])
        kept = [1 if dim in dims else n for dim, n in enumerate(shape)]
        return found[0].reshape(kept), found[1].reshape(kept)
    # Both passes run on a block while it is in cache, and then the blocks are pooled.
    centres, within = _two_passes(builder, x, block)
    centre, count = mean(builder, centres, dims), x.size // centres.size
    pooled = builder.map(
        lambda within, own, centre: within + count * power(own - centre, 2), within, centres, centre
    )
    return centre, builder.reduce("add", pooled, dims)


def _two_passes(builder: Builder, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    centre = mean(builder, x, dims)
    squares = builder.map(lambda x, centre: power(x - centre, 2), x, centre)
    return centre, builder.reduce("add", squares, dims)


def _block(builder: Builder, x: Value, dims: Sequence[int]) -> list[int]:
    """The innermost few of `dims`, if `x` is large enough to be worth taking in such blocks."""
    ordered = [dim for dim in builder.order_of(x) if dim in dims] if x.size > _CACHED else []
    for first in reversed(range(1, len(ordered))):
        count = math.prod(x.shape[dim] for dim in ordered[first:])
        if count >= 16:
            return ordered[first:] if count < math.prod(x.shape[dim] for dim in dims) else []
    return []


def _rows_of_block(x: Value, block: Sequence[int]) -> int:
    """The part of its first dimension that would do for a long block of short rows, or else 0."""
    rows, row = x.shape[block[0]], math.prod(x.shape[dim] for dim in block[1:])
    fitting = (n for n in range(-(-16 // row), 64 // row + 1) if rows % n == 0)
    return next(fitting, 0) if row > 1 and rows * row > 64 else 0


def _accumulated(builder: Builder, x: Value) -> Value:
    """`x` in the type of the node's result, as a sum or product takes it."""
    require(builder.result.dtype != torch.bool)
    return builder.convert(x, builder.result.dtype)


@lowers("sum.default", "sum.dim_IntList")
def _sum(builder: Builder, x: Value, dims: Dims = None, keep: bool = False, **_: Any) -> Value:
    return finish(builder, builder.reduce("add", _accumulated(builder, x), dims_of(x, dims)))


@lowers("nansum.default")
def _nansum(builder: Builder, x: Value, dims: Dims = None, keep: bool = False, **_: Any) -> Value:
    return _sum(builder, builder.map(lambda x: where(x.ne(x), 0, x), x, dtype=x.dtype), dims)


@lowers("count_nonzero")
def _count_nonzero(builder: Builder, x: Value, dims: Dims = None) -> Value:
    return _sum(builder, builder.convert(x, torch.bool), dims)


@lowers("trace")
def _trace(builder: Builder, x: Value) -> Value:
    return _sum(builder, x.view([min(x.shape)], lambda at: at * 2))


@lowers("prod.default", "prod.dim_int")
def _prod(builder: Builder, x: Value, dims: Dims = None, keep: bool = False, **_: Any) -> Value:
    return finish(builder, builder.reduce("mul", _accumulated(builder, x), dims_of(x, dims)))


@lowers("mean.default", "mean.dim")
def _mean(builder: Builder, x: Value, dims: Dims = None, keep: bool = False, **_: Any) -> Value:
    return finish(builder, mean(builder, _accumulated(builder, x), dims_of(x, dims)))


def numeric(builder: Builder, x: Value) -> Value:
    return builder.convert(x, torch.int32) if x.dtype == torch.bool else x


def _first_extreme(
    builder: Builder, combine: str, x: Value, dim: int | None
) -> tuple[Value, Value]:
    x = builder.share(numeric(builder, x))
    if dim is None or not x.rank:
        x, dim = x.reshape([x.size]), 0
    extreme = builder.reduce(combine, x, [dim])
    places = builder.map(
        lambda y, best, place: where(y.eq(best) | y.ne(y), place, x.shape[dim] - 1),
        x,
        extreme,
        positions(x.shape, dim),
    )
    return extreme, builder.reduce("minimum", places, [dim])


def _extremes(combine: str, short: str, logical: str) -> None:
    @lowers(f"a{short}", f"{short}.default")
    def values(builder: Builder, x: Value, dims: Dims = None, keep: bool = False) -> Value:
        return finish(builder, builder.reduce(combine, numeric(builder, x), dims_of(x, dims)))

    @lowers(f"arg{short}")
    def places(builder: Builder, x: Value, dim: int | None = None, keep: bool = False) -> Value:
        return finish(builder, _first_extreme(builder, combine, x, dim)[1])

    @lowers(f"{short}.dim")
    def both(builder: Builder, x: Value, dim: int, keep: bool = False) -> list[Value]:
        results = _first_extreme(builder, combine, x, dim)
        return [finish(builder, result, place) for place, result in enumerate(results)]

    @lowers(f"{logical}.default", f"{logical}.dim", f"{logical}.dims", f"_is_{logical}_true")
    def truth(builder: Builder, x: Value, dims: Dims = None, keep: bool = False) -> Value:
        require(dims is None or isinstance(dims, int) or dims)
        return values(builder, builder.convert(x, torch.bool), dims)


_extremes("maximum", "max", "any")
_extremes("minimum", "min", "all")


@lowers("aminmax.default")
def _aminmax(builder: Builder, x: Value, *, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    x, dims = builder.share(numeric(builder, x)), dims_of(x, dim)
    return [finish(builder, builder.reduce(how, x, dims), 0) for how in ("minimum", "maximum")]


def _spread(name: str, root: bool, with_mean: bool) -> None:
    @lowers(f"{name}.correction")
    def lower(
        builder: Builder, x: Value, dims: Dims = None, *, correction: Any = None, **_: Any
    ) -> Any:
        centre, squares = moments(builder, x, dims_of(x, dims))
        freedom = max(x.size // centre.size - (1 if correction is None else correction), 0)
        spread = builder.map(lambda total: power(total / freedom, 0.5 if root else 1), squares)
        if with_mean:
            return finish(builder, spread, 0), finish(builder, centre, 1)
        return finish(builder, spread)


_spread("var", root=False, with_mean=False)
_spread("std", root=True, with_mean=False)
_spread("var_mean", root=False, with_mean=True)
_spread("std_mean", root=True, with_mean=True)


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim")
def _norm(
    builder: Builder, x: Value, order: Any = 2, dims: Dims = None, keep: bool = False, **_: Any
) -> Value:
    order = 2 if order is None else order
    combine = {math.inf: "maximum", -math.inf: "minimum"}.get(order, "add")
    exponent = order if order and combine == "add" else 1

    def term(x: Expr) -> Operand:
        if not order:
            return cast(x.ne(0), x.dtype)
        return power(x if order == 2 else call("abs", x), exponent)

    terms = builder.map(term, builder.convert(x, builder.result.dtype))
    total = builder.reduce(combine, terms, dims_of(x, dims))
    return finish(builder, builder.map(lambda total: power(total, 1 / exponent), total))


@lowers("dot", "vdot")
def _dot(builder: Builder, x: Value, y: Value) -> Value:
    return _sum(builder, builder.map(lambda x, y: x * y, x, y))


def _exponentials(
    builder: Builder, x: Value, peak: Value, dims: Sequence[int]
) -> tuple[Value, Value]:
    terms = builder.share(builder.map(lambda x, peak: exp(x - peak), x, peak))
    return terms, builder.reduce("add", terms, dims)


@lowers("logsumexp")
def _logsumexp(builder: Builder, x: Value, dims: Dims, keep: bool = False) -> Value:
    x, dims = builder.share(_accumulated(builder, x)), dims_of(x, dims)
    peak = builder.reduce("maximum", x, dims)
    peak = builder.map(lambda peak: where(call("abs", peak).eq(math.inf), 0, peak), peak)
    _, total = _exponentials(builder, x, peak, dims)
    return finish(builder, builder.map(lambda total, peak: log(total) + peak, total, peak))


def _softmax_parts(builder: Builder, x: Value, dim: int) -> tuple[Value, Value, Value]:
    peak = builder.reduce("maximum", builder.share(x), [dim])
    return peak, *_exponentials(builder, x, peak, [dim])


@lowers("_softmax")
def _softmax(builder: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    _, terms, total = _softmax_parts(builder, x, dim)
    inverse = builder.map(lambda total: 1 / total, total)
    return builder.map(
        lambda term, inverse: term * inverse, terms, inverse, dtype=builder.result.dtype
    )


@lowers("_safe_softmax")
def _safe_softmax(builder: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    def element(peak: Expr, term: Expr, total: Expr) -> Expr:
        return where(peak.eq(-math.inf), 0, term * (1 / total))

    parts = _softmax_parts(builder, _accumulated(builder, x), dim)
    return builder.map(element, *parts, dtype=builder.result.dtype)


@lowers("_log_softmax")
def _log_softmax(builder: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    peak, _, total = _softmax_parts(builder, x, dim)
    shift = builder.map(log, total)
    return builder.map(
        lambda x, peak, shift: x - peak - shift, x, peak, shift, dtype=builder.result.dtype
    )


@lowers("_softmax_backward_data")
def _softmax_backward(builder: Builder, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    products = builder.map(lambda grad, y: grad * y, builder.share(grad), builder.share(y))
    total = builder.reduce("add", products, [dim])
    return builder.map(
        lambda grad, y, total: y * (grad - total), grad, y, total, dtype=builder.result.dtype
    )


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(builder: Builder, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    total = builder.reduce("add", builder.share(grad), [dim])
    return builder.map(
        lambda grad, y, total: grad - exp(y) * total, grad, y, total, dtype=builder.result.dtype
    )
