"""Linear quantisation, and products of quantised tensors."""

import torch
from torch import Tensor

from abele.onnx.ops.common import along
from abele.onnx.ops.unary import converted
from abele.onnx.ops.windows import conv
from abele.onnx.registry import Ints, onnx_op
from abele.onnx.tensors import torch_dtype
from abele.rules.half import at_least_float


@onnx_op("QuantizeLinear", since=10, widens=False)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = torch_dtype(output_dtype or 2) if zero is None else zero.dtype
    working = torch_dtype(precision) if precision else scale.dtype
    scaled = at_least_float(x.to(working) / _spread(scale, x, axis, block_size).to(working))
    offset = 0 if zero is None else _spread(zero.float(), x, axis, block_size)
    if dtype.is_floating_point:
        return converted(scaled + offset, dtype, saturate)
    return (scaled.round() + offset).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@onnx_op("DequantizeLinear", since=10, widens=False)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    centred = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    result = centred * _spread(scale.float(), x, axis, block_size)
    return result.to(torch_dtype(output_dtype) if output_dtype else scale.dtype)


@onnx_op("DynamicQuantizeLinear", since=11)
def quantize_to_own_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the tensor, an axis or each block, shaped to broadcast with `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(parameter, axis, x.dim()) if parameter.dim() == 1 else parameter


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`x` less its zero point, in float64, where sums of 8-bit products are exact."""
    return x.double() if zero is None else x.double() - _spread(zero.double(), x, axis, 0)


@onnx_op("MatMulInteger", since=10)
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@onnx_op("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    product = (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).float()
    product = product * _spread(a_scale, a, -2, 0) * _spread(b_scale, b, -1, 0)
    return quantize(product, scale.float(), zero)


@onnx_op("ConvInteger", since=10)
def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return conv(
        x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    ).int()


@onnx_op("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    bias = None if bias is None else bias.double()
    total = conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=pads,
        strides=strides,
    )
    return quantize(total.float() * x_scale * _spread(weight_scale, total, 1, 0), scale, zero)
