"""Layer, batch and group normalisation, and their gradients."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import REGISTERS, Expr, call
from abele.backends.native.lowering.pointwise import power, rsqrt
from abele.backends.native.lowering.reductions import finish, moments
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced

Maybe = Value | None


def _finished(
    builder: Builder, results: Sequence[Maybe], wanted: Sequence[bool] = (True,) * 3
) -> list[Maybe]:
    return [
        finish(builder, result, place) if result and want else None
        for place, (result, want) in enumerate(zip(results, wanted, strict=True))
    ]


def _shaped(
    builder: Builder, parameter: Maybe, shape: Sequence[int], like: Value, absent: int
) -> Value:
    """A weight, bias or statistic, in the type that `like` is computed in."""
    dtype = REGISTERS[like.dtype]
    if parameter is None:
        return builder.full(shape, absent, dtype)
    return builder.convert(parameter, dtype).reshape(shape)


def _inverse_deviation(builder: Builder, squares: Value, count: int, eps: float) -> Value:
    return builder.share(builder.map(lambda total: rsqrt(total / count + eps), squares))


def _product(builder: Builder, x: Value, y: Value) -> Value:
    return builder.map(lambda x, y: x * y, x, y)


def _scale_and_shift(builder: Builder, x: Value, centre: Value, scale: Value, bias: Value) -> Value:
    return builder.map(
        lambda x, centre, scale, bias: (x - centre) * scale + bias, x, centre, scale, bias
    )


def _gradient_sums(
    builder: Builder, grad: Value, x: Value, centre: Value, dims: Sequence[int]
) -> tuple[Value, Value]:
    """The sums of the gradient, and of its product with the centred input."""
    builder.share(grad), builder.share(x)
    products = builder.map(lambda grad, x, centre: grad * (x - centre), grad, x, centre)
    return builder.reduce("add", grad, dims), builder.reduce("add", products, dims)


def _input_gradient(
    builder: Builder, grad: Value, x: Value, centre: Value, inverse: Value, sums: Sequence[Value]
) -> Value:
    """The gradient of `x` over `inverse`, given that of the normalised `x` and its sums."""
    count = x.size // centre.size
    offset = builder.map(lambda total: total / count, sums[0])
    slope = builder.map(lambda total, inverse: total * inverse * inverse / count, sums[1], inverse)

    def element(grad: Expr, x: Expr, centre: Expr, offset: Expr, slope: Expr) -> Expr:
        return grad - offset - (x - centre) * slope

    return builder.map(element, grad, x, centre, offset, slope)


@lowers("native_layer_norm")
def _layer_norm(
    builder: Builder, x: Value, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> Any:
    centre, squares = moments(builder, x, range(x.rank - len(shape), x.rank))
    inverse = _inverse_deviation(builder, squares, prod(shape), eps)
    y = builder.map(
        lambda x, centre, inverse, weight, bias: (x - centre) * inverse * weight + bias,
        *(x, centre, inverse),
        _shaped(builder, weight, shape, x, 1),
        _shaped(builder, bias, shape, x, 0),
    )
    return _finished(builder, (y, centre, inverse))


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    inverse: Value,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> Any:
    rows, columns = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    centre, inverse = (_shaped(builder, v, v.shape, x, 0) for v in (centre, inverse))
    scaled = _product(builder, builder.share(grad), _shaped(builder, weight, shape, x, 1))
    sums = _gradient_sums(builder, scaled, x, centre, columns)
    dx = _product(builder, _input_gradient(builder, scaled, x, centre, inverse, sums), inverse)
    terms = builder.map(
        lambda g, x, centre, inverse: g * (x - centre) * inverse, grad, x, centre, inverse
    )
    dw, db = builder.reduce("add", terms, rows), builder.reduce("add", grad, rows)
    return _finished(builder, (dx, weight and dw, bias and db), wanted)


def _all_but(x: Value, dim: int) -> list[int]:
    return [other for other in range(x.rank) if other != dim % x.rank]


@lowers("_weight_norm_interface")
def _weight_norm(builder: Builder, v: Value, gain: Value, dim: int = 0) -> Any:
    squares = builder.reduce("add", _product(builder, builder.share(v), v), _all_but(v, dim))
    norm = builder.share(builder.map(lambda total: power(total, 0.5), squares))
    scale = builder.map(lambda gain, norm: gain / norm, gain.reshape(norm.shape), norm)
    return finish(builder, _product(builder, v, scale), 0), finish(builder, norm, 1)


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(
    builder: Builder, grad: Value, v: Value, gain: Value, norm: Value, dim: int
) -> Any:
    total = builder.reduce("add", _product(builder, builder.share(grad), v), _all_but(v, dim))
    gain, norm = gain.reshape(total.shape), norm.reshape(total.shape)
    scale = builder.map(lambda gain, norm: gain / norm, gain, norm)
    slope = builder.map(lambda total, norm: total / (norm * norm), total, norm)
    dv = builder.map(
        lambda grad, v, scale, slope: scale * (grad - v * slope), grad, v, scale, slope
    )
    return finish(builder, dv, 0), finish(builder, _product(builder, slope, norm), 1)


def _per_channel(x: Value) -> tuple[tuple[int, ...], list[int]]:
    """The shape of a channel's parameter, and the dimensions that it is broadcast along."""
    return replaced([1] * x.rank, 1, x.shape[1]), [0, *range(2, x.rank)]


@lowers("native_batch_norm", empty=True)
def _batch_norm(
    builder: Builder,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    require(x.size and training == (running_mean is None) == (running_var is None))
    shape, dims = _per_channel(x)
    if training:
        centre, squares = moments(builder, x, dims)
        inverse = _inverse_deviation(builder, squares, x.size // x.shape[1], eps)
    else:
        centre = _shaped(builder, running_mean, shape, x, 0)
        inverse = _inverse_deviation(builder, _shaped(builder, running_var, shape, x, 1), 1, eps)
    scale = _product(builder, inverse, _shaped(builder, weight, shape, x, 1))
    shift = _shaped(builder, bias, shape, x, 0)
    if training:
        y = _scale_and_shift(builder, x, centre, scale, shift)
    else:  # In one instruction, as PyTorch has it.
        shift = builder.map(lambda bias, centre, scale: bias - centre * scale, shift, centre, scale)
        is_fixed = all(buffer.constant for buffer in scale.buffers() | shift.buffers())
        if x.rescaled and is_fixed and len(builder.node.all_input_nodes[0].users) == 1:
            y = x.rescaled(scale, shift)
        else:
            y = builder.map(partial(call, "fma"), x, scale, shift)
    if not builder.result[1].numel():
        return finish(builder, y, 0), *(builder.empty(t.shape, t.dtype) for t in builder.result[1:])
    return _finished(builder, (y, centre, inverse))


@lowers("_native_batch_norm_legit_no_training", empty=True)
def _batch_norm_for_inference(builder: Builder, *args: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm(builder, x, weight, bias, mean, variance, False, momentum, eps)


@lowers("native_batch_norm_backward", empty=True)
def _batch_norm_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    weight: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    saved_mean: Maybe,
    saved_inverse: Maybe,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    require(x.size)
    shape, dims = _per_channel(x)
    centre = _shaped(builder, saved_mean if training else running_mean, shape, x, 0)
    inverse = _shaped(builder, saved_inverse if training else running_var, shape, x, 1)
    if not training:
        inverse = _inverse_deviation(builder, inverse, 1, eps)
    sums = _gradient_sums(builder, grad, x, centre, dims)
    scale = _product(builder, inverse, _shaped(builder, weight, shape, x, 1))
    dx = _input_gradient(builder, grad, x, centre, inverse, sums) if training else grad
    results = _product(builder, dx, scale), _product(builder, sums[1], inverse), sums[0]
    return _finished(builder, results, wanted)


def _over_groups(builder: Builder, x: Value, groups: int) -> Value:
    """Sums over each group, of a value with one element for each sample and channel."""
    return builder.reduce("add", x.reshape([x.shape[0], groups, x.shape[1] // groups]), [2])


def _for_channels(builder: Builder, x: Value, like: Value) -> Value:
    """A value for each sample and group, repeated for the group's channels."""
    samples, groups = x.shape[:2]
    x = builder.convert(x, REGISTERS[like.dtype]).reshape([samples, groups, 1])
    spread = x.expand([samples, groups, like.shape[1] // groups])
    spread = spread.reshape([*like.shape[:2], *[1] * (like.rank - 2)])
    builder.dense(spread)
    return spread


@lowers("native_group_norm")
def _group_norm(builder: Builder, x: Value, weight: Maybe, bias: Maybe, *sizes: Any) -> Any:
    # Channels are summed first and groups after, so any layout has long runs for vectors.
    *_, groups, eps = sizes
    shape, pixels, count = _per_channel(x)[0], range(2, x.rank), x.size // (x.shape[0] * groups)
    totals = _over_groups(builder, builder.reduce("add", builder.share(x), pixels), groups)
    mean = builder.map(lambda total: total / count, totals)
    centre = _for_channels(builder, mean, x)
    squares = builder.reduce("add", builder.map(lambda x, c: power(x - c, 2), x, centre), pixels)
    inverse = _inverse_deviation(builder, _over_groups(builder, squares, groups), count, eps)
    scale = _product(
        builder, _for_channels(builder, inverse, x), _shaped(builder, weight, shape, x, 1)
    )
    y = _scale_and_shift(builder, x, centre, scale, _shaped(builder, bias, shape, x, 0))
    return _finished(builder, (y, mean, inverse))


@lowers("native_group_norm_backward")
def _group_norm_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    mean: Value,
    deviation: Value,
    weight: Maybe,
    *sizes: Any,
) -> Any:
    *_, groups, wanted = sizes
    count = x.size // mean.size
    centre, inverse = (_for_channels(builder, v, x) for v in (mean, deviation))
    gain = _shaped(builder, weight, _per_channel(x)[0], x, 1)
    sums = _gradient_sums(builder, grad, x, centre, range(2, x.rank))
    plain, centred = (
        _for_channels(builder, _over_groups(builder, _product(builder, total, gain), groups), x)
        for total in sums
    )
    dx = builder.map(
        lambda grad, x, centre, scale, offset, slope: grad * scale - offset - (x - centre) * slope,
        *(grad, x, centre, _product(builder, gain, inverse)),
        builder.map(lambda total, inverse: total * inverse / count, plain, inverse),
        builder.map(lambda total, inverse: total * power(inverse, 3) / count, centred, inverse),
    )
    dw = builder.reduce("add", _product(builder, sums[1], inverse), [0])
    return _finished(builder, (dx, dw, builder.reduce("add", sums[0], [0])), wanted)
