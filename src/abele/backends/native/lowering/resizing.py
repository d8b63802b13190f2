"""Nearest, linear and cubic resizing of images, and their gradients."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from abele.backends.native.builder import Builder, Placing
from abele.backends.native.expressions import Expr, cast, number_of
from abele.backends.native.indexing import Index, Position
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced


def _nearest(old: Sequence[int], new: Sequence[int], scales: Sequence[Any]) -> Placing:
    """Gives the source of each result."""
    for before, after, scale in zip(old[2:], new[2:], (*scales, None, None, None), strict=False):
        # Torch multiplies by a rounded ratio, which for some sizes lands one element earlier.
        ratio = np.float32(1 / scale) if scale else np.float32(before) / np.float32(after)
        places = np.arange(after)
        rounded = (places.astype(np.float32) * ratio).astype(np.int64).clip(0, before - 1)
        require((rounded == places * before // after).all())
    ratios = [Fraction(before, after) for before, after in zip(old, new, strict=True)]
    return lambda at: [i * x.numerator // x.denominator for i, x in zip(at, ratios, strict=True)]


@lowers("upsample_nearest1d.default", "upsample_nearest2d.default", "upsample_nearest3d.default")
def _upsample(builder: Builder, x: Value, size: Sequence[int], *scales: float | None) -> Value:
    return x.view(builder.result.shape, _nearest(x.shape, builder.result.shape, scales))


@lowers(*(f"upsample_nearest{n}d_backward.default" for n in (1, 2, 3)))
def _upsample_backward(builder: Builder, grad: Value, size: Any, shape: Any, *scales: Any) -> Value:
    source = _nearest(shape, grad.shape, scales)
    pairs = [(old, new // old) for old, new in zip(shape[2:], size, strict=True)]
    if [old * factor for old, factor in pairs] == list(size):
        blocks = grad.reshape([*shape[:2], *(n for pair in pairs for n in pair)])
        return finish(builder, builder.reduce("add", blocks, range(3, blocks.rank, 2)))
    grad = builder.widen(grad)
    total = builder.copy(builder.full(shape, 0, grad.dtype), builder.order_of(grad))
    builder.scatter(total, grad, source, range(2, grad.rank), "add")
    return finish(builder, total)


def _near(t: Expr) -> Expr:
    return ((_A + 2) * t - (_A + 3)) * t * t + 1


def _far(t: Expr) -> Expr:
    return ((_A * t - 5 * _A) * t + 8 * _A) * t - 4 * _A


Weights = dict[int, Callable[[Expr], Expr]]
"""For each neighbour, by its distance from the one before a result, its weight at a fraction."""
_LINEAR: Weights = {0: lambda t: 1 - t, 1: lambda t: t}
_CUBIC: Weights = {-1: lambda t: _far(t + 1), 0: _near, 1: lambda t: _near(1 - t)}
_CUBIC[2] = lambda t: _far(2 - t)
_A = -0.75


class _Line(NamedTuple):
    """Along `dim`, result i lies at (i * slope + start) / unit in a source of `extent`."""

    dim: int
    extent: int
    slope: int
    start: int
    unit: int

    def taps(
        self, weights: Weights, shape: Sequence[int], dtype: torch.dtype
    ) -> list[tuple[Placing, Value]]:
        """For each neighbour of the results, its place in the source and its weight."""

        def scaled(at: Position) -> Index:
            place = at[self.dim] * self.slope + self.start
            return place.clamp(0, (self.extent - 1) * self.unit) if weights is _LINEAR else place

        def source(distance: int, at: Position) -> Position:
            place = scaled(at) // self.unit + distance
            return replaced(at, self.dim, place.clamp(0, self.extent - 1))

        def weight(distance: int, at: Position) -> Expr:
            return weights[distance](cast(number_of(scaled(at) % self.unit), dtype) / self.unit)

        line = replaced([1] * len(shape), self.dim, shape[self.dim])
        return [
            (partial(source, n), Value(line, dtype, partial(weight, n), cost=4)) for n in weights
        ]


def _lines(
    source: Sequence[int], result: Sequence[int], corners: bool, scales: Sequence[Any]
) -> list[_Line]:
    lines = []
    for dim in range(2, len(source)):
        old, new, scale = source[dim], result[dim], (*scales, None, None, None)[dim - 2]
        require(old * new < 1 << 29 and (corners or not scale or old * scale == new))
        if old != new and corners:
            lines.append(_Line(dim, old, old - 1, 0, max(new - 1, 1)))
        elif old != new:
            lines.append(_Line(dim, old, 2 * old, old - new, 2 * new))
    return lines


def _interpolate(
    weights: Weights, builder: Builder, x: Value, size: Any, corners: bool, *scales: Any
) -> Value:
    require(x.dtype.is_floating_point)
    x = builder.widen(x)
    for line in reversed(_lines(x.shape, builder.result.shape, corners, scales)):
        builder.strided(x)
        shape = replaced(x.shape, line.dim, size[line.dim - 2])
        taps = line.taps(weights, shape, x.dtype)
        terms = [builder.map(Expr.__mul__, x.view(shape, at), weight) for at, weight in taps]
        x = builder.map(lambda first, *rest: sum(rest, first), *terms)
    return finish(builder, x)


def _interpolate_backward(
    weights: Weights, builder: Builder, grad: Value, _: Any, shape: Any, corners: bool, *scales: Any
) -> Value:
    grad = builder.widen(grad)
    for line in _lines(shape, grad.shape, corners, scales):
        zeros = builder.full(replaced(grad.shape, line.dim, line.extent), 0, grad.dtype)
        total = builder.copy(zeros, builder.order_of(builder.share(grad)))
        for at, weight in line.taps(weights, grad.shape, grad.dtype):
            builder.scatter(total, builder.map(Expr.__mul__, grad, weight), at, [line.dim], "add")
        grad = total
    return finish(builder, grad)


for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _weights = _CUBIC if "cubic" in _name else _LINEAR
    lowers(f"upsample_{_name}.default")(partial(_interpolate, _weights))
    lowers(f"upsample_{_name}_backward.default")(partial(_interpolate_backward, _weights))
