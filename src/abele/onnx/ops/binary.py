"""Elementwise functions of two or more tensors."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from abele.capture import constant_value
from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Call
from abele.onnx.ops.common import choice
from abele.onnx.registry import GRAPHCORE, ONNX, graphcore_op, onnx_op
from abele.onnx.tensors import dtype_name, spaced

Binary = Callable[[Tensor, Tensor], Tensor]


def _register(name: str, function: Binary, domain: str = ONNX) -> None:
    @onnx_op(name, domain=domain)
    def apply(
        a: Tensor, b: Tensor, *, axis: int | None = None, broadcast: int = 0, call: Call
    ) -> Tensor:
        # Until opset 7, `axis` says where the axes of `b` start among those of `a`.
        if broadcast and axis is not None:
            b = b.reshape(*b.shape, *[1] * (a.dim() - b.dim() - axis % a.dim()))
        _check_shapes(a, b, call)
        if name == "Mul" and (_is_half_by_scalar(a, b) or _is_half_by_scalar(b, a)):
            return (a.float() * b.float()).half()
        if name != "Pow":
            _check_types(a, b)
        return function(a, b)


def _check_shapes(a: Tensor, b: Tensor, call: Call) -> None:
    pairs = zip(reversed(a.shape), reversed(b.shape), strict=False)
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ModelError(
            f"np broadcasting failed on '{call.node}': "
            f"frames {list(a.shape)} and {list(b.shape)} are not aligned"
        )


def _check_types(a: Tensor, b: Tensor) -> None:
    # Integers may differ in width, since 64-bit ones are narrowed only where users see them.
    if a.dtype != b.dtype and (a.is_floating_point() or b.is_floating_point()):
        raise ValueError(
            f"has inputs of the incompatible types {dtype_name(a.dtype)} and {dtype_name(b.dtype)} "
            f"(shapes {spaced(a.shape)} and {spaced(b.shape)})"
        )


def _is_half_by_scalar(a: Tensor, b: Tensor) -> bool:
    """Whether this is the one mixed product that PopART allows."""
    return (a.dtype, b.dtype, b.numel()) == (torch.float16, torch.float32, 1)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        # A number as the exponent lets a square become a product.
        fixed = constant_value(b) if b.dim() == 0 and not b.requires_grad else None
        return a.pow(b.to(a.dtype) if fixed is None else fixed.item())
    return (a.double() if b.is_floating_point() else a).pow(b).to(a.dtype)


_BITWISE: dict[str, Binary] = {
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}
_STANDARD: dict[str, Binary] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divide,
    "Pow": _power,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}
_GRAPHCORE: dict[str, Binary] = {
    "Atan2": torch.atan2,
    "Fmod": torch.fmod,
    "Remainder": torch.remainder,
    "BitwiseXnor": lambda a, b: ~(a ^ b),
}
for _name, _function in (_STANDARD | _BITWISE).items():
    _register(_name, _function)
for _name, _function in (_GRAPHCORE | _BITWISE).items():
    _register(_name, _function, GRAPHCORE)


@onnx_op("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@onnx_op("BitShift", since=11)
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    shifts = {"LEFT": torch.bitwise_left_shift, "RIGHT": torch.bitwise_right_shift}
    return choice(shifts, direction, "direction")(x, amount)


@onnx_op("Where", since=9, typed_by=1)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@onnx_op("Max")
@onnx_op("Min")
@onnx_op("Sum")
@onnx_op("Mean")
def combine(*inputs: Tensor, call: Call) -> Tensor:
    name = call.node.proto.op_type
    if call.node.opset < 8 and len({x.shape for x in inputs}) > 1:
        raise ModelError(
            f"Inputs to ai.onnx.{name}:6 do not all the same type & shape. "
            "They broadcast only from opset 8."
        )
    result = reduce({"Max": torch.maximum, "Min": torch.minimum}.get(name, torch.add), inputs)
    return result / len(inputs) if name == "Mean" else result


@graphcore_op("ScaledAdd")
def scaled_add(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    scale0: float = 1.0,
    scale1: float = 1.0,
) -> Tensor:
    first = a * (scale0 if a_scale is None else a_scale)
    return (first + b * (scale1 if b_scale is None else b_scale)).to(a.dtype)
