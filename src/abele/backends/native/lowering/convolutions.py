"""Convolutions, as calls of the kernel library. Images have their channels last."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from math import prod
from typing import Any

import torch
from torch import fx

from abele.backends.native.builder import Builder
from abele.backends.native.indexing import Position
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import dense, packed, reading, scratch, single, writing
from abele.backends.native.lowering.paired_convolutions import Pointwise, Windowed, is_paired
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, per_axis, require
from abele.backends.native.lowering.unfolded import Unfolded
from abele.backends.native.tasks import Call, Matrix, Pointer, Rows
from abele.backends.native.values import Strided, Value, replaced

_BAND_PIXELS = 96
"""The fewest that repay fetching or packing a weight."""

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
        self.work = max(prod(y) * max(prod(weight.shape[1:]), 32), 8 * weight.size)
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
        return self._image(call, x, bias, False, tile)

    def rescaled(
        self, node: fx.Node, x: Value, bias: Value | None, scale: Value, shift: Value
    ) -> Value:
        """`forward` for `node`, with a factor and a term that go into the weight and the bias."""
        builder, scaled = self.builder, copy(self)
        scale, shift = scale.reshape([scale.size]), shift.reshape([shift.size])
        current, builder.node = builder.node, node
        factors = scale.reshape([scale.size, *[1] * (self.weight.rank - 1)])
        scaled.weight = builder.map(lambda weight, factor: weight * factor, self.weight, factors)
        if bias:
            shift = builder.map(lambda bias, scale, shift: bias * scale + shift, bias, scale, shift)
        y = scaled.forward(x, shift)
        builder.node = current
        return y

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        weight = self.builder.dense(single(self.builder, self.weight))
        if tile := self._tile(self.x, weight.buffer.constant):
            call = self._winograd(tile, weight, backward=True)
        elif sliding := self._sliding(weight, backward=True):
            call = sliding
        else:
            call = "conv_input_grad", self.shape, reading(weight), self.extras
        return self._image(call, dy, bias, True, tile)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        builder, size, parts = self.builder, self.weight.shape, self.parts
        part, packed_size = self._slides(backward=False)
        work, images = self.work, [dense(builder, image, self.order) for image in (x, dy)]
        arguments: list
        if tile := self._tile(self.y, packed_once=False):
            function, arguments = "winograd_weight_grad", [[self.shape, tile, False], *images]
            shared = library.winograd_shared_size(tile, size, _pixels(self.y))
        elif part:
            sums = self._in_parts("slide_weight_parts", parts, packed_size, images, [part])
            function, arguments = "slide_weight_grad", [self.shape, parts, dense(builder, sums)]
            work, shared = 32 * sums.size, 0
        elif parts:
            sums = self._in_parts("conv_weight_parts", parts, prod(size), images, [])
            return builder.reduce("add", sums, [0]).reshape(size)
        else:
            function, arguments = "conv_weight_grad", [self.shape, *images]
            shared = library.conv_weight_grad_shared_size(size)
        result = builder.empty(size, torch.float32)
        target = writing(result)
        arguments += [target, scratch(builder, shared)] if shared else [target]
        matrix = Matrix(target.buffer, size[0], prod(size[1:]), not part)
        builder.add(Call(function, arguments, work, matrix, [] if part else self.extras))
        return result

    @property
    def parts(self) -> int:
        """The parts of the rows that the weight's gradient is summed in, if it has any."""
        output = [self.y[0], *(axis[1] for axis in self.shape[4:])]
        (part, packed_size), floats = self._slides(backward=False), prod(self.x) + prod(self.y)
        if part:
            return library.slide_parts(packed_size, output, floats)
        return library.product_parts(self.weight.size, output, floats) if self.is_product else 0

    def _in_parts(
        self, function: str, parts: int, size: int, images: list, extras: list[str]
    ) -> Value:
        """The sums for the weight's gradient over each part of the rows."""
        sums = self.builder.empty([parts, size], torch.float32)
        target, rows = writing(sums), self._rows(images[0], images[1], backward=False)
        if rows and rows.total % parts == 0:
            rows = rows._replace(total=parts, buffers=[*rows.buffers, target.buffer])
        else:
            rows = None
        self.builder.add(
            Call(function, [self.shape, parts, *images, target], self.work, None, extras, rows)
        )
        return sums

    def _rows(self, source: Any, result: Any, backward: bool, tile: int = 1) -> Rows | None:
        """How a kernel from one image to the other, `tile` rows at once, runs in bands."""
        shapes = (self.y, self.x) if backward else (self.x, self.y)
        if [source.buffer.size, result.buffer.size] != list(map(prod, shapes)):
            return None
        buffers, batch, pixels = [source.buffer, result.buffer], self.x[0], prod(_pixels(shapes[1]))
        if self.is_product:
            return Rows(pixels, pixels // _BAND_PIXELS, buffers)
        inputs, outputs, kernel, stride, padding, dilation = self.shape[4]
        above, height = (outputs, inputs) if backward else (inputs, outputs)
        # The most rows by which a band's sources lie outside the same part of their image.
        span, drift = dilation * (kernel - 1) + 1, abs(outputs * stride - inputs)
        reach = max(padding, span - stride - padding, 1) + drift
        if backward:
            reach = -(-(max(span - 1 - padding, padding - 1 + stride, 1) + drift) // stride)
        most = min(max(batch, batch * above // reach), pixels // (_BAND_PIXELS * tile))
        count = batch if height % tile else batch * height // tile
        return Rows(count, most, buffers, source.buffer, batch)

    def _reads_in_place(self) -> bool:
        pixels = prod(_pixels(self.y))
        return self.is_product and library.reads_in_place(pixels, self.y[1], self.x[1])

    def _tile(self, result: Sequence[int], packed_once: bool) -> int:
        if not self.suits_winograd:
            return 0
        return library.winograd_tile(self.weight.shape, _pixels(result), packed_once=packed_once)

    def _winograd(self, tile: int, weight: Strided, backward: bool) -> _Kernel:
        pixels = _pixels(self.x if backward else self.y)
        if not weight.buffer.constant and not library.winograd_packs(self.weight.shape, pixels):
            return "winograd_unpacked", [self.shape, tile, backward], reading(weight), []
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
        self, call: _Kernel, source: Value, bias: Value | None, backward: bool, tile: int
    ) -> Value:
        builder, (function, shape, weight, extras) = self.builder, call
        size = self.x if backward else self.y
        result = builder.empty(size, torch.float32, self.order)
        target = writing(result)
        image = dense(builder, source, self.order)
        arguments = [shape, image, weight, dense(builder, bias), target]
        in_bands = function != "winograd_unpacked"
        rows = self._rows(image, target, backward, tile or 1) if in_bands else None
        matrix = Matrix(target.buffer, result.size // size[1], size[1], self.is_product)
        builder.add(Call(function, arguments, self.work, matrix, extras, rows))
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
    y = finish(builder, plain.forward(x, bias))
    is_fixed = all(b.constant for each in (weight, bias) if each for b in each.buffers())
    if isinstance(plain, _Convolution) and is_fixed and y.dtype == torch.float32:
        y.rescaled = partial(plain.rescaled, builder.node, x, bias)
    return y


@lowers("convolution_backward")
def _convolution_backward(
    builder: Builder, grad: Value, x: Value, weight: Value, _: Any, *settings: Any
) -> Any:
    *sliding, transposed, _, groups, wanted = settings
    copies = 1 if transposed else _multiplier(weight, groups)
    source, result = (grad, x) if transposed else (_repeated(x, copies), grad)
    plain = _plain(builder, source.shape, result.shape, weight, sliding, groups * copies)
    dx = dw = db = None
    # In bands, the input's gradient can then take the place of the input while that is in cache.
    if wanted[1] and isinstance(plain, _Convolution) and plain.parts:
        dw = finish(builder, plain.weight_grad(source, result), 1)
    if wanted[0]:
        dx = plain.forward(grad, None) if transposed else plain.input_grad(grad)
        each = dx.reshape([*x.shape[:2], copies, *x.shape[2:]])
        dx = finish(builder, builder.reduce("add", each, [2]) if copies > 1 else dx, 0)
    if wanted[1] and dw is None:
        dw = finish(builder, plain.weight_grad(source, result), 1)
    if wanted[2]:
        db = finish(builder, builder.reduce("add", grad, plain.order[:-1]), 2)
    return dx, dw, db
