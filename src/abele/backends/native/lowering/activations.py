"""Activation functions and their gradients."""

import math

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, Number, call, where
from abele.backends.native.lowering.pointwise import clamp, exp, formula, sigmoid
from abele.backends.native.lowering.shapes import concatenate
from abele.backends.native.lowering.table import lowers
from abele.backends.native.values import Value

_GELU_CUBIC, _GELU_SCALE = 0.044715, math.sqrt(2 / math.pi)

formula("relu")(lambda x: clamp(x, 0))
formula("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
formula("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
formula("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
formula("leaky_relu_backward")(lambda grad, x, slope, _: where(x > 0, grad, grad * slope))
formula("_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))
formula("hardtanh")(lambda x, low=-1, high=1: clamp(x, low, high))
formula("hardtanh_backward")(lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
formula("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) * (1 / 6))
formula("hardsigmoid_backward")(lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0))
formula("hardswish")(lambda x: x * (clamp(x + 3, 0, 6) * (1 / 6)))
formula("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
formula("tanh_backward")(lambda grad, y: grad * (1 - y * y))
formula("silu")(lambda x: x * sigmoid(x))
formula("mish")(lambda x: x * call("tanh", call("log1p", exp(x))))


formula("hardshrink")(lambda x, limit=0.5: where(call("abs", x) <= limit, 0, x))
formula("softshrink")(lambda x, limit=0.5: x - clamp(x, -limit, limit))
formula("hardshrink_backward", "softshrink_backward")(
    lambda grad, x, limit: where(call("abs", x) <= limit, 0, grad)
)


def log_sigmoid(x: Expr) -> Expr:
    return call("minimum", x, 0) - call("log1p", exp(-call("abs", x)))


@lowers("log_sigmoid_forward")
def _log_sigmoid(builder: Builder, x: Value) -> tuple[Value, Value]:
    saved = builder.map(lambda x: exp(-call("abs", x)), x, dtype=x.dtype)
    return builder.map(log_sigmoid, x, dtype=x.dtype), saved


@lowers("log_sigmoid_backward")
def _log_sigmoid_backward(builder: Builder, grad: Value, x: Value, saved: Value) -> Value:
    return builder.map(lambda grad, x: grad * sigmoid(-x), grad, x, dtype=x.dtype)


@lowers("_prelu_kernel_backward")
def _prelu_backward(builder: Builder, grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    operands = builder.share(grad), builder.share(x), slope
    return (
        builder.map(
            lambda grad, x, slope: where(x > 0, grad, grad * slope), *operands, dtype=x.dtype
        ),
        builder.map(lambda grad, x, _: where(x > 0, 0, grad * x), *operands, dtype=x.dtype),
    )


def _halves(x: Value, dim: int) -> list[Value]:
    half = x.shape[dim] // 2
    return [x.narrow(dim, start, half) for start in (0, half)]


@lowers("glu")
def _glu(builder: Builder, x: Value, dim: int = -1) -> Value:
    return builder.map(lambda x, gate: x * sigmoid(gate), *_halves(x, dim), dtype=x.dtype)


@lowers("glu_backward")
def _glu_backward(builder: Builder, grad: Value, x: Value, dim: int) -> Value:
    passed, gate = _halves(x, dim)
    gate, grad = builder.share(builder.map(sigmoid, gate)), builder.share(grad)
    parts = (
        builder.map(lambda grad, gate: grad * gate, grad, gate),
        builder.map(lambda grad, gate, x: (1 - gate) * gate * x * grad, grad, gate, passed),
    )
    return concatenate(builder, parts, dim, x.dtype)


@formula("hardswish_backward")
def _hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return where(x <= -3, 0, where(x < 3, grad * (x * (1 / 3) + 0.5), grad))


@formula("silu_backward")
def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@formula("mish_backward")
def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = call("tanh", call("log1p", exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@formula("elu")
def _elu(x: Expr, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Expr:
    return where(x > 0, x * scale, call("expm1", x * input_scale) * (alpha * scale))


formula("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha))


@formula("elu_backward")
def _elu_backward(
    grad: Expr, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@formula("softplus")
def _softplus(x: Expr, beta: Number = 1, threshold: Number = 20) -> Expr:
    return where(x * beta > threshold, x, call("log1p", exp(x * beta)) / beta)


@formula("softplus_backward")
def _softplus_backward(grad: Expr, x: Expr, beta: Number, threshold: Number) -> Expr:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


def _gelu_tanh(x: Expr) -> Expr:
    return call("tanh", (x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)


@formula("gelu")
def _gelu(x: Expr, approximate: str = "none") -> Expr:
    odd = _gelu_tanh(x) if approximate == "tanh" else call("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + odd)


@formula("gelu_backward")
def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        odd = _gelu_tanh(x)
        slope = 0.5 * (1 - odd * odd) * ((1 + x * x * (3 * _GELU_CUBIC)) * _GELU_SCALE)
    else:
        odd = call("erf", x * math.sqrt(0.5))
        slope = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + odd) + x * slope)
