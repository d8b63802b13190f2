"""Maximum and average pooling over any number of axes, and their gradients.

A window is written out element by element. A gradient gathers from the windows that cover its
element, so it needs no scatter and fuses with what follows, unless channels are not last.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, cast, constant, number_of, where
from abele.backends.native.indexing import Index, Position, dense_strides, dot
from abele.backends.native.lowering.gathers import scattered
from abele.backends.native.lowering.reductions import finish, mean
from abele.backends.native.lowering.table import lowers, per_axis, require
from abele.backends.native.lowering.windows import uneven_means, uneven_means_backward
from abele.backends.native.values import Value

_MOST_TAPS = 64
_TRUE = constant(True, torch.bool)


class _Window(NamedTuple):
    """How windows slide along one axis."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    dilation: int


class _Tap(NamedTuple):
    """A position that is safe to read, and whether it is the one that was meant."""

    position: Position
    valid: Expr


def _windows(
    axes: int, x: Sequence[int], y: Sequence[int], kernel: Any, stride: Any, *others: Any
) -> list[_Window]:
    settings = [per_axis(setting, axes) for setting in (kernel, stride or kernel, *others)]
    return [_Window(*sizes) for sizes in zip(x[-axes:], y[-axes:], *settings, strict=True)]


def _within(index: Index, extent: int) -> list[Expr]:
    low, high = index.bounds()
    return [number_of(index) >= 0] * (low < 0) + [number_of(index) < extent] * (high >= extent)


def _taps(at: Position, choices: list[list[tuple[Index, list[Expr]]]]) -> Iterator[_Tap]:
    for choice in product(*choices):
        tests = [test for _, axis_tests in choice for test in axis_tests]
        position = (*at[: -len(choices)], *(index for index, _ in choice))
        yield _Tap(position, reduce(Expr.__and__, tests) if tests else _TRUE)


def _covered(at: Position, windows: Sequence[_Window]) -> Iterator[_Tap]:
    """The inputs in the window of the output `at`."""
    choices = []
    for index, w in zip(at[-len(windows) :], windows, strict=True):
        places = [index * w.stride + (tap * w.dilation - w.padding) for tap in range(w.kernel)]
        choices.append([(i.clamp(0, w.input - 1), _within(i, w.input)) for i in places])
    return _taps(at, choices)


def _reach(w: _Window) -> int:
    """The most windows that span one input."""
    return min(w.dilation * (w.kernel - 1) // w.stride + 1, w.input + 2 * w.padding)


def _covering(at: Position, windows: Sequence[_Window]) -> Iterator[_Tap]:
    """The outputs whose windows span the input `at`."""
    choices = []
    for index, w in zip(at[-len(windows) :], windows, strict=True):
        span, choice = w.dilation * (w.kernel - 1) + 1, []
        for back in reversed(range(_reach(w))):
            place = (index + w.padding) // w.stride - back
            tests = _within(place, w.output)
            if (back + 1) * w.stride > span:
                tests.append(number_of(index + w.padding - place * w.stride) < span)
            choice.append((place.clamp(0, w.output - 1), tests))
        choices.append(choice)
    return _taps(at, choices)


def _flat(at: Position, windows: Sequence[_Window]) -> Expr:
    return number_of(dot(at[-len(windows) :], dense_strides([w.input for w in windows])))


def _lazy(
    builder: Builder, shape: Any, dtype: torch.dtype, element: Any, taps: int, *inputs: Value
) -> Value:
    require(taps <= _MOST_TAPS)
    for value in inputs:
        if value.cost and taps * math.prod(shape) > value.size:
            builder.store(value.root)
    return Value(shape, dtype, lambda at: cast(element(at), dtype), inputs, 3 * taps)


def _max_pool(
    builder: Builder,
    axes: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> tuple[Value, Value]:
    shape = builder.result[0].shape
    windows = _windows(axes, x.shape, shape, kernel, stride, padding, dilation)
    require(x.dtype.is_floating_point and x.size < 1 << 31)
    require(all(w.dilation == 1 or not w.padding for w in windows))
    taps = math.prod(w.kernel for w in windows)
    if taps > _MOST_TAPS and _is_tiling(windows, None):
        return _tile_maxima(builder, axes, x)

    def search(at: Position) -> tuple[Expr, Expr]:
        # A first tap in the padding is clamped to the window's first element.
        first, *others = _covered(at, windows)
        best, place = x.at(first.position), _flat(first.position, windows)
        for tap in others:
            element = x.at(tap.position)
            better = tap.valid & ((element > best) | element.ne(element))
            best, place = (
                where(better, element, best),
                where(better, _flat(tap.position, windows), place),
            )
        return best, place

    maxima = _lazy(builder, shape, x.dtype, lambda at: search(at)[0], taps, x)
    places = _lazy(builder, shape, torch.int32, lambda at: search(at)[1], taps, x)
    builder.store(maxima), builder.store(places)
    return maxima, builder.convert(places, torch.int64)


def _max_pool_backward(builder: Builder, axes: int, grad: Value, x: Value, *settings: Any) -> Value:
    *sliding, _, places = settings
    windows = _windows(axes, x.shape, grad.shape, *sliding)
    require(x.size < 1 << 31)
    if builder.order_of(places)[-1] >= x.rank - axes and not _is_tiling(windows, None):
        return _scattered_back(builder, axes, grad, x, places)

    def element(at: Position) -> Expr:
        terms = []
        for tap in _covering(at, windows):
            chosen = cast(places.at(tap.position), torch.int32).eq(_flat(at, windows))
            terms.append(where(tap.valid & chosen, grad.at(tap.position), 0))
        return reduce(Expr.__add__, terms)

    return _lazy(builder, x.shape, x.dtype, element, math.prod(map(_reach, windows)), grad)


def _scattered_back(builder: Builder, axes: int, grad: Value, x: Value, places: Value) -> Value:
    """The gradient of maxima where vectors would run along windows, and so could not gather it."""
    planes, grad = math.prod(x.shape[:-axes]), builder.widen(grad)
    zeros = builder.full([planes, x.size // planes], 0, grad.dtype)
    places, grad = (each.reshape([planes, each.size // planes]) for each in (places, grad))
    return finish(builder, scattered(builder, zeros, 1, places, grad, "add"))


def _divisor(
    at: Position, windows: Sequence[_Window], dtype: torch.dtype, padded: bool, given: Any
) -> Expr:
    """The number of elements that the output `at` is the average of."""
    if given:
        return constant(given, dtype)
    counts = []
    for index, w in zip(at[-len(windows) :], windows, strict=True):
        start, margin = index * w.stride - w.padding, w.padding if padded else 0
        ends = (end.clamp(-margin, w.input + margin) for end in (start + w.kernel, start))
        counts.append(number_of(dot(list(ends), (1, -1))))
    return cast(reduce(Expr.__mul__, counts), dtype)


def _divides(x: Sequence[int], y: Sequence[int]) -> bool:
    return all(big % small == 0 for big, small in zip(x, y, strict=True))


def _tiles(x: Sequence[int], y: Sequence[int]) -> tuple[list[int], range]:
    """A shape for the input of pooling that tiles it exactly, and the dimensions within a tile."""
    require(_divides(x, y))
    pairs = [(small, big // small) for big, small in zip(x, y, strict=True)]
    return [n for pair in pairs for n in pair], range(1, 2 * len(x), 2)


def _is_tiling(windows: Sequence[_Window], given: Any) -> bool:
    return not given and all(
        (w.padding, w.dilation, w.input) == (0, 1, w.output * w.kernel)
        and (w.stride == w.kernel or w.output == 1)
        for w in windows
    )


def _tile_maxima(builder: Builder, axes: int, x: Value, *_: Any) -> tuple[Value, Value]:
    require(x.dtype.is_floating_point and x.size < 1 << 31)
    shape, dims = _tiles(x.shape, builder.result[0].shape)
    area, strides = math.prod(x.shape[-axes:]), dense_strides(x.shape[-axes:])
    flat = Value(x.shape, torch.int32, lambda at: number_of(dot(at[-axes:], strides)))
    tiles = builder.share(x).reshape(shape)
    maxima = builder.reduce("maximum", tiles, dims)
    candidates = builder.map(
        lambda y, best, place: where(y.eq(best) | y.ne(y), place, area - 1),
        *(tiles, maxima, flat.reshape(shape)),
    )
    places = builder.reduce("minimum", candidates, dims)
    return finish(builder, maxima, 0), finish(builder, places, 1)


def _tile_maxima_backward(
    builder: Builder, axes: int, grad: Value, x: Value, places: Value
) -> Value:
    kernel = _tiles(x.shape, grad.shape)[0][1::2][-axes:]
    return _max_pool_backward(builder, axes, grad, x, kernel, kernel, 0, 1, False, places)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _tile_means(builder: Builder, x: Value, *_: Any) -> Value:
    require(x.dtype.is_floating_point)
    if not _divides(x.shape, builder.result.shape):
        return uneven_means(builder, x)
    shape, dims = _tiles(x.shape, builder.result.shape)
    return finish(builder, mean(builder, x.reshape(shape), dims))


@lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _tile_means_backward(builder: Builder, grad: Value, x: Value) -> Value:
    if not _divides(x.shape, grad.shape):
        return uneven_means_backward(builder, grad)
    sizes = _tiles(x.shape, grad.shape)[0][1::2]
    shares = builder.map(lambda grad: grad / math.prod(sizes), grad, dtype=grad.dtype)
    return shares.view(x.shape, lambda at: [i // n for i, n in zip(at, sizes, strict=True)])


def _avg_pool(
    builder: Builder,
    axes: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    padded: bool = True,
    given: Any = None,
) -> Value:
    windows = _windows(axes, x.shape, builder.result.shape, kernel, stride, padding, 1)
    if _is_tiling(windows, given):
        return _tile_means(builder, x)

    def element(at: Position) -> Expr:
        terms = [where(tap.valid, x.at(tap.position), 0) for tap in _covered(at, windows)]
        return reduce(Expr.__add__, terms) / _divisor(at, windows, terms[0].dtype, padded, given)

    require(x.dtype.is_floating_point)
    return _lazy(
        builder, builder.result.shape, x.dtype, element, math.prod(w.kernel for w in windows), x
    )


def _avg_pool_backward(builder: Builder, axes: int, grad: Value, x: Value, *settings: Any) -> Value:
    *sliding, _, padded, given = settings
    windows = _windows(axes, x.shape, grad.shape, *sliding, 1)
    if _is_tiling(windows, given):
        return _tile_means_backward(builder, grad, x)

    def share(at: Position) -> Expr:
        return grad.at(at) / _divisor(at, windows, grad.at(at).dtype, padded, given)

    shares = Value(grad.shape, builder.widen(grad).dtype, share, [grad], cost=10)

    def element(at: Position) -> Expr:
        terms = [where(tap.valid, shares.at(tap.position), 0) for tap in _covering(at, windows)]
        return reduce(Expr.__add__, terms)

    return _lazy(builder, x.shape, x.dtype, element, math.prod(map(_reach, windows)), shares)


def _enter(name: str, rule: Any, axes: int) -> None:
    lowers(name)(lambda builder, *args: rule(builder, axes, *args))


for _axes in (2, 3):
    _enter(f"max_pool{_axes}d_with_indices", _max_pool, _axes)
    _enter(f"max_pool{_axes}d_with_indices_backward", _max_pool_backward, _axes)
    _enter(f"adaptive_max_pool{_axes}d", _tile_maxima, _axes)
    _enter(f"adaptive_max_pool{_axes}d_backward", _tile_maxima_backward, _axes)
    _enter(f"avg_pool{_axes}d", _avg_pool, _axes)
    _enter(f"avg_pool{_axes}d_backward", _avg_pool_backward, _axes)
