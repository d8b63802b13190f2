"""Elementwise functions of one tensor, activations and casts."""

import math

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.ops.common import along, axis_of
from abele.onnx.registry import GRAPHCORE, graphcore_op, onnx_op, unary_op
from abele.onnx.tensors import torch_dtype

for _name in (
    *("Abs", "Ceil", "Floor", "Neg", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh"),
    *("Atanh", "Relu", "Sigmoid"),
):
    unary_op(_name, getattr(torch, _name.lower()))
unary_op("Erf", lambda x: torch.erf(x).to(x.dtype))
unary_op("Sign", lambda x: torch.where(x.isnan(), x.detach(), x.sign()))
unary_op("IsNaN", torch.isnan)
unary_op("Not", torch.logical_not)
unary_op("BitwiseNot", torch.bitwise_not)
unary_op("Softplus", F.softplus)
unary_op("Softsign", F.softsign)
unary_op("HardSwish", F.hardswish)
unary_op("Mish", F.mish)
unary_op("Round", torch.round, since=12)

unary_op("Expm1", torch.expm1, domain=GRAPHCORE)
unary_op("Log1p", torch.log1p, domain=GRAPHCORE)
unary_op("NearbyInt", torch.round, domain=GRAPHCORE)
unary_op("BitwiseNot", torch.bitwise_not, domain=GRAPHCORE)
unary_op("Swish", F.silu, domain=GRAPHCORE)
unary_op("GeluErf", F.gelu, domain=GRAPHCORE)
unary_op("Gelu", lambda x: F.gelu(x, approximate="tanh"), domain=GRAPHCORE)
unary_op("Detach", torch.Tensor.detach, domain=GRAPHCORE, widens=False)


@onnx_op("Identity", widens=False)
@graphcore_op("Nop", widens=False)
@graphcore_op("TensorRemap", widens=False)
def identity(x: Tensor) -> Tensor:
    # A view, so that the result can be told from the input. It may also be a sequence or None.
    return x.view_as(x) if isinstance(x, Tensor) else x


@onnx_op("Round", since=11)
@graphcore_op("Round")
def round_half_away(x: Tensor) -> Tensor:
    # PopART sends halves away from zero, where the standard sends them to the even neighbour.
    whole = x.trunc()
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


@onnx_op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@onnx_op("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@onnx_op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.05070098735548
) -> Tensor:
    return gamma * F.elu(x, alpha)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@onnx_op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@onnx_op("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    return prelu(x, along(slope, 1, x.dim()) if slope.dim() == 1 < x.dim() else slope)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@onnx_op("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@onnx_op("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@onnx_op("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@onnx_op("Clip")
def clip_to_attributes(x: Tensor, *, min: float = -math.inf, max: float = math.inf) -> Tensor:
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    low, high = (None if min < limits.min else min), (None if max > limits.max else max)
    return x if low is None and high is None else x.clamp(low, high).to(x.dtype)


@onnx_op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    # Exporters store the bounds as initializers, but do not mean them to be trained.
    low, high = (None if bound is None else bound.detach() for bound in (low, high))
    return x if low is None and high is None else x.clamp(low, high).to(x.dtype)


@graphcore_op("Scale")
def scale(x: Tensor, *, scale: float) -> Tensor:
    return (x * scale).to(x.dtype)


@graphcore_op("IncrementMod")
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    if not x.is_floating_point():
        increment, modulus = int(increment), int(modulus)
    return torch.fmod(x + increment, modulus)


@onnx_op("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@onnx_op("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@onnx_op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    places = along(torch.arange(x.shape[axis]), axis, x.dim())
    return (places == x.argmax(axis, keepdim=True)).to(x.dtype)


@onnx_op("Softmax")
@onnx_op("LogSoftmax")
@onnx_op("Hardmax")
def over_trailing_axes(x: Tensor, *, axis: int = 1, call: Call) -> Tensor:
    # Until opset 13, all axes from `axis` onwards are normalised together.
    function = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}
    rows = x.unsqueeze(-1) if axis == x.dim() else x.flatten(axis_of(axis, x.dim()))
    return function[call.node.proto.op_type](rows).reshape(x.shape)


def converted(x: Tensor, dtype: torch.dtype, saturate: int = 1) -> Tensor:
    """`x` as `dtype`, treating values beyond a float8's range as the standard says."""
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return x.to(dtype)
    x, largest = x.float(), torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:
        # Torch saturates this type. Up to 464, values round to the largest, 448.
        x = torch.where(x.abs() > 464, math.nan, x)
    return x.to(dtype)


@onnx_op("Cast", widens=False)
def cast(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # `round_mode` concerns only FLOAT8E8M0, which `torch_dtype` refuses.
    code = TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return converted(x, torch_dtype(code), saturate)


@onnx_op("CastLike", since=15, widens=False, examples=(1,))
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype, saturate)


@onnx_op("BitCast", since=26, widens=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if torch_dtype(to).itemsize != x.dtype.itemsize:
        raise ValueError("needs two types of the same width")
    return x.view(torch_dtype(to))
