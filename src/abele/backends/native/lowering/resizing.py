"""Nearest and linear resizing of images, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, cast, number_of
from abele.backends.native.indexing import Index, Position
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced


def _whole_factors(small: Sequence[int], large: Sequence[int], scales: Sequence[Any]) -> list[int]:
    factors = [big // little for little, big in zip(small, large, strict=True)]
    require(all(n * factor == big for n, factor, big in zip(small, factors, large, strict=True)))
    require(all(scale in (None, factor) for scale, factor in zip(scales, factors, strict=False)))
    # Torch multiplies by a rounded inverse, which for some factors lands one element earlier.
    for big, factor in zip(large, factors, strict=True):
        places = np.arange(big)
        rounded = places.astype(np.float32) * np.float32(1 / factor)
        require((rounded.astype(np.int64) == places // factor).all())
    return factors


@lowers("upsample_nearest1d.default", "upsample_nearest2d.default", "upsample_nearest3d.default")
def _upsample(builder: Builder, x: Value, size: Sequence[int], *scales: float | None) -> Value:
    factors = [1, 1, *_whole_factors(x.shape[2:], size, scales)]
    return x.view(
        builder.result.shape, lambda at: [i // n for i, n in zip(at, factors, strict=True)]
    )


@lowers(*(f"upsample_nearest{n}d_backward.default" for n in (1, 2, 3)))
def _upsample_backward(builder: Builder, grad: Value, size: Any, shape: Any, *scales: Any) -> Value:
    pairs = zip(shape[2:], _whole_factors(shape[2:], size, scales), strict=True)
    blocks = grad.reshape([*shape[:2], *(n for pair in pairs for n in pair)])
    total = builder.reduce("add", blocks, range(3, blocks.rank, 2))
    return builder.convert(total.reshape(shape), grad.dtype)


class _Line(NamedTuple):
    """Along `dim`, result i lies at (i * slope + start) / unit in a source of `extent`."""

    dim: int
    extent: int
    slope: int
    start: int
    unit: int

    def _scaled(self, at: Position) -> Index:
        return (at[self.dim] * self.slope + self.start).clamp(0, (self.extent - 1) * self.unit)

    def neighbour(self, after: bool) -> Callable[[Position], Position]:
        """Gives the place in the source before or after a result."""

        def source(at: Position) -> Position:
            place = self._scaled(at) // self.unit + after
            return replaced(at, self.dim, place.clamp(0, self.extent - 1))

        return source

    def fraction(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """How far each result is from the one neighbour to the other."""

        def element(at: Position) -> Expr:
            return cast(number_of(self._scaled(at) % self.unit), dtype) / self.unit

        line = replaced([1] * len(shape), self.dim, shape[self.dim])
        return Value(line, dtype, element, cost=4)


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


_LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")


@lowers(*(f"{name}.default" for name in _LINEAR))
def _interpolate(builder: Builder, x: Value, size: Any, corners: bool, *scales: Any) -> Value:
    require(x.dtype.is_floating_point)
    x = builder.widen(x)
    for line in reversed(_lines(x.shape, builder.result.shape, corners, scales)):
        builder.strided(x)
        shape = replaced(x.shape, line.dim, size[line.dim - 2])
        before, after = (x.view(shape, line.neighbour(after)) for after in (False, True))
        x = builder.map(
            lambda a, b, t: a * (1 - t) + b * t, before, after, line.fraction(shape, x.dtype)
        )
    return finish(builder, x)


@lowers(*(f"{name}_backward.default" for name in _LINEAR))
def _interpolate_backward(
    builder: Builder, grad: Value, _: Any, shape: Sequence[int], corners: bool, *scales: Any
) -> Value:
    grad = builder.widen(grad)
    for line in _lines(shape, grad.shape, corners, scales):
        zeros = builder.full(replaced(grad.shape, line.dim, line.extent), 0, grad.dtype)
        total = builder.copy(zeros, builder.order_of(builder.share(grad)))
        for after, weigh in (False, lambda g, t: g * (1 - t)), (True, lambda g, t: g * t):
            part = builder.map(weigh, grad, line.fraction(grad.shape, grad.dtype))
            builder.scatter(total, part, line.neighbour(after), [line.dim], "add")
        grad = total
    return finish(builder, grad)
