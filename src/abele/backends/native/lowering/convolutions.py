"""Convolutions, as calls of the kernel library. Images have their channels last."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.indexing import Position
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import dense, packed, reading, scratch, single, writing
from abele.backends.native.lowering.paired_convolutions import Pointwise, Windowed, is_paired
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, per_axis, require
from abele.backends.native.lowering.unfolded import Unfolded
from abele.backends.native.tasks import Call, Matrix, Pointer
from abele.backends.native.values import Strided, Value, replaced

_Kernel = tuple[str, list, Pointer, list[str]]
"""A function, with its shape, its weight and the other parts of the library that it needs."""


class _Convolution:
    """The geometry of a plain convolution from `x` to `y`, whichever way it is run."""

    def __init__(
        self,
        builder: Builder,
        x: Sequence[int],
        y: Sequence[int],
        weight: Value,
        settings: Sequence[Any],
        groups: int,
    ) -> None:
        axes = len(x) - 2
        require(axes in (1, 2) and prod(weight.shape[2:]) <= library.MAX_TAPS)
        sliding = [per_axis(setting, axes) for setting in settings]
        spatial = [
            list(axis) for axis in zip(x[2:], y[2:], weight.shape[2:], *sliding, strict=True)
        ]
        self.builder, self.x, self.y, self.weight, self.groups = builder, x, y, weight, groups
        self.shape: list = [x[0], x[1], y[1], groups, *[[1, 1, 1, 1, 0, 1], *spatial][-2:]]
        self.order = [0, *range(2, len(x)), 1]
        self.work = prod(y) * max(prod(weight.shape[1:]), 32)
        self.extras = [library.DEPTHWISE] * (groups == x[1] == y[1])
        stride, padding, dilation = sliding
        self.is_product = groups == 1 and all(
            axis[0] == axis[1] and axis[2:5] == [1, 1, 0] for axis in spatial
        )
        """Whether the library makes it a matrix product, whose result needs no memory."""
        self.suits_winograd = (
            weight.shape[2:] == (3, 3) and {groups, *stride, *dilation} == {1} and max(padding) <= 2
        )

    def forward(self, x: Value, bias: Value | None) -> Value:
        weight = self.builder.dense(single(self.builder, self.weight))
        if tile := self._tile(self.y, weight.buffer.constant):
            call = self._winograd(tile, weight, backward=False)
        elif sliding := self._sliding(weight, backward=False):
            call = sliding
        elif weight.buffer.constant and not self._reads_in_place():
            size = library.conv_packed_size(self.weight.shape, self.groups)
            taps = packed(self.builder, "conv_pack", self.shape, weight, size)
            call = "conv_forward", [*self.shape, True], taps, self.extras
        else:
            call = "conv_forward", self.shape, reading(weight), self.extras
        return self._image(call, x, bias, self.y)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        weight = self.builder.dense(single(self.builder, self.weight))
        if tile := self._tile(self.x, weight.buffer.constant):
            call = self._winograd(tile, weight, backward=True)
        elif sliding := self._sliding(weight, backward=True):
            call = sliding
        else:
            call = "conv_input_grad", self.shape, reading(weight), self.extras
        return self._image(call, dy, bias, self.x)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        builder, size, extras = self.builder, self.weight.shape, self.extras
        part, packed_size = self._slides(backward=False)
        shapes: list
        if tile := self._tile(self.y, packed_once=False):
            function, shapes = "winograd_weight_grad", [[self.shape, tile, False]]
            shared = library.winograd_shared_size(tile, size, _pixels(self.y))
        elif part:
            parts = library.slide_parts(packed_size, [self.y[0], *(a[1] for a in self.shape[4:])])
            function, shapes, extras = "slide_weight_grad", [self.shape, parts], [part]
            shared = parts * packed_size
        else:
            function, shapes = "conv_weight_grad", [self.shape]
            shared = library.conv_weight_grad_shared_size(size)
        images = [dense(builder, image, self.order) for image in (x, dy)]
        result = builder.empty(size, torch.float32)
        target = writing(result)
        arguments = [*shapes, *images, target, scratch(builder, shared)]
        matrix = Matrix(target.buffer, size[0], prod(size[1:]), not part)
        builder.add(Call(function, arguments, self.work, matrix, extras))
        return result

    def _reads_in_place(self) -> bool:
        pixels = prod(_pixels(self.y))
        return self.is_product and library.reads_in_place(pixels, self.y[1], self.x[1])

    def _tile(self, result: Sequence[int], packed_once: bool) -> int:
        if not self.suits_winograd:
            return 0
        return library.winograd_tile(self.weight.shape, _pixels(result), packed_once=packed_once)

    def _winograd(self, tile: int, weight: Strided, backward: bool) -> _Kernel:
        shape, size = (
            [self.shape, tile, backward],
            library.winograd_packed_size(tile, self.weight.shape),
        )
        return "winograd", shape, packed(self.builder, "winograd_pack", shape, weight, size), []

    def _slides(self, backward: bool) -> tuple[str | None, int]:
        """The part of the library that slides this way, if any, and the size of its weight."""
        sources, results = (each[1] // self.groups for each in (self.x, self.y))
        channels = (results, sources, self.groups) if backward else (sources, results, self.groups)
        size = library.slide_packed_size(*channels, prod(self.weight.shape[2:]))
        return library.slides(*channels, self.shape[4:]), size

    def _sliding(self, weight: Strided, backward: bool) -> _Kernel | None:
        (part, size), shape = self._slides(backward), [self.shape, backward]
        if not part:
            return None
        return "slide", shape, packed(self.builder, "slide_pack", shape, weight, size), [part]

    def _image(
        self, call: _Kernel, source: Value, bias: Value | None, size: Sequence[int]
    ) -> Value:
        builder, (function, shape, weight, extras) = self.builder, call
        result = builder.empty(size, torch.float32, self.order)
        target = writing(result)
        arguments = [
            shape,
            dense(builder, source, self.order),
            weight,
            dense(builder, bias),
            target,
        ]
        matrix = Matrix(target.buffer, result.size // size[1], size[1], self.is_product)
        builder.add(Call(function, arguments, self.work, matrix, extras))
        return result


class _Volume:
    """A convolution in three dimensions, as one in two.

    Each plane of `y` is an image of the batch, and the planes of `x` that it covers are channels.
    """

    def __init__(
        self,
        builder: Builder,
        x: Sequence[int],
        y: Sequence[int],
        weight: Value,
        settings: Sequence[Any],
        groups: int,
    ) -> None:
        sliding = [per_axis(setting, 3) for setting in settings]
        self.stride, self.padding, self.dilation = (setting[0] for setting in sliding)
        outputs, self.inputs, taps, *kernel = weight.shape
        self.builder, self.x, self.y, self.order = builder, x, y, [0, 2, 3, 4, 1]
        self.covered = [x[0], y[2], groups, taps, self.inputs, *x[3:]]
        self.tapped = [outputs, taps, self.inputs, *kernel]
        images = x[0] * y[2]
        self.flat = _Convolution(
            builder,
            [images, taps * x[1], *x[3:]],
            [images, outputs, *y[3:]],
            weight.transpose(1, 2).reshape([outputs, taps * self.inputs, *kernel]),
            [setting[1:] for setting in sliding],
            groups,
        )

    def forward(self, x: Value, bias: Value | None) -> Value:
        planes = self.flat.forward(self._unfolded(x), bias)
        batch, channels, depth, *size = self.y
        return planes.reshape([batch, depth, channels, *size]).transpose(1, 2)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        padded, dx = self._padded()
        parts = self.flat.input_grad(self._planes(dy)).reshape(self.covered)
        self.builder.scatter(padded, parts, self._source, [1, 3], "add")
        if bias is None:
            return dx
        return self.builder.map(lambda x, b: x + b, dx, bias.reshape([bias.size, 1, 1, 1]))

    def weight_grad(self, x: Value, dy: Value) -> Value:
        dw = self.flat.weight_grad(self._unfolded(x), self._planes(dy))
        return dw.reshape(self.tapped).transpose(1, 2)

    def _planes(self, y: Value) -> Value:
        return y.transpose(1, 2).reshape(self.flat.y)

    def _padded(self) -> tuple[Value, Value]:
        """Zeros like `x` with its padding in depth, and the part of them that is not padding."""
        shape = replaced(self.x, 2, self.x[2] + 2 * self.padding)
        padded = self.builder.copy(self.builder.full(shape, 0, torch.float32), self.order)
        return padded, padded.narrow(2, self.padding, self.x[2])

    def _source(self, at: Position) -> Position:
        image, plane, group, tap, channel, *pixel = at
        depth = plane * self.stride + tap * self.dilation
        return image, group * self.inputs + channel, depth, *pixel

    def _unfolded(self, x: Value) -> Value:
        padded, inside = self._padded()
        self.builder.write(inside, single(self.builder, x))
        return padded.view(self.covered, self._source).reshape(self.flat.x)


def _plain(
    builder: Builder, x: Sequence[int], y: Sequence[int], weight: Value, *others: Any
) -> _Convolution | _Volume | Unfolded | Pointwise | Windowed:
    if is_paired(builder.node):
        plain = _Convolution(builder, x, y, weight, *others)
        return Pointwise(plain) if plain.is_product else Windowed(plain)
    kind = Unfolded if weight.dtype == torch.float64 else _Volume if len(x) == 5 else _Convolution
    return kind(builder, x, y, weight, *others)


def _is_weight_grad(builder: Builder, weight: Value, y: Sequence[int]) -> bool:
    """Whether the weight is a batch of images with its first dimensions swapped, or as large.

    That is how a second derivative asks for the gradient of a weight.
    """
    taps = prod(weight.shape[2:])
    swapped = min(weight.shape[:2]) > 1 and builder.order_of(weight)[0] == 1
    return prod(y[2:]) < taps and (swapped or taps > library.MAX_TAPS)


def _pixels(image: Sequence[int]) -> list[int]:
    return [image[0], *image[2:]]


def _multiplier(weight: Value, groups: int) -> int:
    """How many copies of each input channel make narrow groups depthwise, which fills vectors."""
    outputs = weight.shape[0] // groups
    return outputs if groups > 1 and weight.shape[1] == 1 and outputs <= 8 else 1


def _repeated(x: Value, copies: int) -> Value:
    if copies == 1:
        return x
    batch, channels, *size = x.shape
    return x.view([batch, channels * copies, *size], lambda at: [at[0], at[1] // copies, *at[2:]])


@lowers("convolution")
def _convolution(
    builder: Builder, x: Value, weight: Value, bias: Value | None, *settings: Any
) -> Value:
    *sliding, transposed, _, groups = settings
    if transposed:
        plain = _plain(builder, builder.result.shape, x.shape, weight, sliding, groups)
        return finish(builder, plain.input_grad(x, bias))
    if groups == 1 and bias is None and _is_weight_grad(builder, weight, builder.result.shape):
        like = builder.full(builder.result.shape, 0, x.dtype)
        x, dy, like = (each.transpose(0, 1) for each in (x, weight, like))
        plain = _plain(builder, x.shape, dy.shape, like, sliding[::-1], 1)
        return finish(builder, plain.weight_grad(x, dy).transpose(0, 1))
    copies = _multiplier(weight, groups)
    x = _repeated(x, copies)
    plain = _plain(builder, x.shape, builder.result.shape, weight, sliding, groups * copies)
    return finish(builder, plain.forward(x, bias))


@lowers("convolution_backward")
def _convolution_backward(
    builder: Builder, grad: Value, x: Value, weight: Value, _: Any, *settings: Any
) -> Any:
    *sliding, transposed, _, groups, wanted = settings
    copies = 1 if transposed else _multiplier(weight, groups)
    source, result = (grad, x) if transposed else (_repeated(x, copies), grad)
    plain = _plain(builder, source.shape, result.shape, weight, sliding, groups * copies)
    dx = dw = db = None
    if wanted[0]:
        dx = plain.forward(grad, None) if transposed else plain.input_grad(grad)
        each = dx.reshape([*x.shape[:2], copies, *x.shape[2:]])
        dx = finish(builder, builder.reduce("add", each, [2]) if copies > 1 else dx, 0)
    if wanted[1]:
        dw = finish(builder, plain.weight_grad(source, result), 1)
    if wanted[2]:
        db = finish(builder, builder.reduce("add", grad, plain.order[:-1]), 2)
    return dx, dw, db
