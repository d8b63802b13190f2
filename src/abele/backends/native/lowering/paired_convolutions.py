"""Convolutions of bfloat16 images, on processors that multiply those in pairs."""

from collections.abc import Sequence
from math import prod
from typing import Any, Protocol

import torch
from torch import fx

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, call
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import as_floats, dense, packed, scratch, writing
from abele.backends.native.lowering.factors import SHORTEST, are_paired
from abele.backends.native.lowering.products import product
from abele.backends.native.lowering.table import per_axis
from abele.backends.native.tasks import Call, Matrix, Pointer
from abele.backends.native.values import Strided, Value, replaced
from abele.ir.graph import value

aten = torch.ops.aten

_OPERANDS: dict[Any, int] = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
_LEAST_USES = 1024
"""The pixels times taps that repay pairing a weight in a pass of its own."""
_PAIRED_TIME = 0.65
"""The time of a convolution in pairs, with its pairing, over that in float32."""
_SMALL_WEIGHT, _PART, _MOST_PARTS = 1 << 14, 512, 16
"""The gradient of a weight smaller than this is summed in parts of at least so many pixels."""


class Plain(Protocol):
    """The same convolution in float32."""

    builder: Builder
    x: Sequence[int]
    y: Sequence[int]
    weight: Value
    shape: list
    order: list[int]
    work: int

    def weight_grad(self, x: Value, dy: Value) -> Value: ...


def is_paired(node: fx.Node) -> bool:
    """Whether `node` is a convolution, or the gradients of one, that multiplies pairs."""
    count = _OPERANDS.get(node.target)
    if not count or not are_paired(*node.args[:count]):
        return False
    args: Any = node.args
    stride, padding, dilation, _, _, groups = args[count + 1 : count + 7]
    outputs, inputs, *kernel = value(args[count - 1]).shape
    if groups > 1 or len(kernel) > 2 or min(outputs, inputs) < SHORTEST:
        return False
    is_dense = {*per_axis(stride, 1), *per_axis(dilation, 1)} == {1}
    pixels = min(value(x).numel() // max(value(x).shape[1], 1) for x in _images(node, count))
    if prod(kernel) == 1 and is_dense and not any(per_axis(padding, 1)):
        return pixels >= SHORTEST
    if inputs % 2 or outputs % 2 or pixels * prod(kernel) < _LEAST_USES:
        return False
    return not (is_dense and kernel == [3, 3] and _prefers_winograd(args[count - 1], args[0]))


def _prefers_winograd(weight: fx.Node, images: fx.Node) -> bool:
    trains = any(user.target is aten.convolution_backward.default for user in weight.users)
    batch, _, *size = value(images).shape
    shape, pixels = value(weight).shape, [batch, *size]
    return library.winograd_tile(shape, pixels, packed_once=not trains, direct=_PAIRED_TIME) > 0


def _images(node: fx.Node, count: int) -> Any:
    return (node.args[0], node if count == 2 else node.args[1])


class Pointwise:
    """A convolution that is a matrix product, with a row for each pixel."""

    def __init__(self, plain: Plain) -> None:
        self.builder, self.plain, self.order = plain.builder, plain, plain.order
        weight = self.builder.convert(plain.weight, torch.bfloat16)
        self.weight = weight.reshape(weight.shape[:2])

    def forward(self, x: Value, bias: Value | None) -> Value:
        y = product(self.builder, self._rows(x), self.weight.transpose(), bias, rounds=True)
        return self._image(y, self.plain.y)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        dx = product(self.builder, self._rows(dy), self.weight, bias, rounds=True)
        return self._image(dx, self.plain.x)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        builder, x, dy = self.builder, self._rows(x), self._rows(dy)
        pixels, parts = x.shape[0], 1
        while parts < _MOST_PARTS and pixels % (2 * parts) == 0 and pixels >= 2 * parts * _PART:
            parts *= 2
        if parts == 1 or self.weight.size >= _SMALL_WEIGHT:
            dw = product(builder, dy.transpose(), x, rounds=True)
            return dw.reshape(self.plain.weight.shape)
        x, dy = (each.reshape([parts, pixels // parts, each.shape[1]]) for each in (x, dy))
        if x.shape[2] < dy.shape[2]:  # Tiles are fullest along the longer side.
            sums = product(builder, x.transpose(), dy, rounds=True).transpose()
        else:
            sums = product(builder, dy.transpose(), x, rounds=True)
        return builder.reduce("add", sums, [0]).reshape(self.plain.weight.shape)

    def _rows(self, image: Value) -> Value:
        memory = self.builder.dense(self.builder.convert(image, torch.bfloat16), self.order)
        channels = image.shape[1]
        rows = Strided(memory.buffer, (channels, 1), memory.offset)
        return Value.stored([image.size // channels, channels], rows)

    def _image(self, rows: Value, size: Any) -> Value:
        pixels = rows.reshape([size[dim] for dim in self.order])
        return pixels.permute([self.order.index(dim) for dim in range(len(size))])


class Windowed:
    """Any other. Pairs are of adjacent channels, or for the weight's gradient of two images."""

    def __init__(self, plain: Plain) -> None:
        self.builder, self.plain, self.order = plain.builder, plain, plain.order

    def forward(self, x: Value, bias: Value | None) -> Value:
        builder, weight = self.builder, self.plain.weight
        if weight.size == prod(weight.shape[:2]):
            memory = builder.dense(builder.convert(weight, torch.bfloat16))
        else:
            memory = builder.dense(self._paired(weight, 1))
        shape, taps = self._halved(1), as_floats(memory)
        if is_packed := memory.buffer.constant:
            size = library.conv_packed_size(replaced(weight.shape, 1, weight.shape[1] // 2), 1)
            taps = packed(builder, "conv_pack", shape, memory, size)
        return self._image("conv_forward", [*shape, is_packed], x, taps, bias, self.plain.y)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        taps = as_floats(self.builder.dense(self._paired(self.plain.weight, 0)))
        shape = [*self._halved(2), False]
        return self._image("conv_input_grad", shape, dy, taps, bias, self.plain.x)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        builder, size = self.builder, self.plain.weight.shape
        if x.shape[0] % 2:
            return self.plain.weight_grad(x, dy)
        images = [as_floats(builder.dense(self._paired(each, 0), self.order)) for each in (x, dy)]
        result = builder.empty(size, torch.float32)
        shared = scratch(builder, library.conv_weight_grad_shared_size(size))
        arguments = [*images, writing(result), shared]
        matrix = Matrix(writing(result).buffer, size[0], prod(size[1:]), True)
        self._call("conv_weight_grad", [*self._halved(0), False], arguments, matrix)
        return result

    def _halved(self, place: int) -> list:
        return list(replaced(self.plain.shape, place, self.plain.shape[place] // 2))

    def _paired(self, x: Value, dim: int) -> Value:
        def pair(first: Expr, second: Expr) -> Expr:
            low, high = (Expr("reinterpret", torch.int32, (each,)) for each in (first, second))
            return (call("shr", low, 16) & 0xFFFF) | high

        x = self.builder.convert(x, torch.bfloat16)
        return self.builder.map(pair, *(x.narrow(dim, i, x.shape[dim] // 2, 2) for i in (0, 1)))

    def _image(
        self, name: str, shape: list, source: Value, taps: Pointer, bias: Value | None, size: Any
    ) -> Value:
        builder = self.builder
        pairs = builder.dense(builder.convert(source, torch.bfloat16), self.order)
        result = builder.empty(size, torch.float32, self.order)
        matrix = Matrix(writing(result).buffer, result.size // size[1], size[1], False)
        arguments = [as_floats(pairs), taps, dense(builder, bias), writing(result)]
        self._call(name, shape, arguments, matrix)
        return result

    def _call(self, name: str, shape: list, arguments: list, matrix: Matrix) -> None:
        arguments = [[*shape, "multiply_pairs"], *arguments]
        self.builder.add(Call(name, arguments, self.plain.work, matrix, [library.BFLOAT16]))
