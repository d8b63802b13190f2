"""A convolution as a product with a copy of its windows, for float64, which the library lacks."""

from collections.abc import Sequence
from math import prod
from typing import Any

from abele.backends.native.builder import Builder
from abele.backends.native.indexing import Position
from abele.backends.native.lowering.products import product
from abele.backends.native.lowering.table import per_axis
from abele.backends.native.values import Value


class Unfolded:
    """A plain convolution from `x` to `y`. Each group is a matrix with a row for each pixel."""

    def __init__(
        self,
        builder: Builder,
        x: Sequence[int],
        y: Sequence[int],
        weight: Value,
        settings: Sequence[Any],
        groups: int,
    ) -> None:
        self.builder, self.x, self.y, self.weight, self.groups = builder, x, y, weight, groups
        self.axes = len(x) - 2
        self.stride, self.padding, self.dilation = (per_axis(s, self.axes) for s in settings)
        self.order = [0, *range(2, len(x)), 1]
        self.pixels = y[0] * prod(y[2:])
        self.windows = [groups, y[0], *y[2:], *weight.shape[2:], weight.shape[1]]
        self.matrices = weight.permute(self.order).reshape(
            [groups, y[1] // groups, prod(weight.shape[1:])]
        )

    def forward(self, x: Value, bias: Value | None) -> Value:
        y = product(self.builder, self._unfolded(x), self.matrices.transpose())
        y = y.transpose(0, 1).reshape([self.y[dim] for dim in self.order])
        return self._biased(self._channels_first(y), bias)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        padded, dx = self._padded()
        parts = product(self.builder, self._grouped(dy), self.matrices).reshape(self.windows)
        self.builder.scatter(padded, parts, self._source, range(2, 2 + 2 * self.axes), "add")
        return self._biased(dx, bias)

    def weight_grad(self, x: Value, dy: Value) -> Value:
        dw = product(self.builder, self._grouped(dy).transpose(), self._unfolded(x))
        return self._channels_first(dw.reshape([self.weight.shape[dim] for dim in self.order]))

    def _channels_first(self, x: Value) -> Value:
        return x.permute([0, -1, *range(1, x.rank - 1)])

    def _biased(self, x: Value, bias: Value | None) -> Value:
        if bias is None:
            return x
        return self.builder.map(lambda x, b: x + b, x, bias.reshape([bias.size, *[1] * self.axes]))

    def _grouped(self, y: Value) -> Value:
        shape = [self.pixels, self.groups, self.y[1] // self.groups]
        return y.permute(self.order).reshape(shape).transpose(0, 1)

    def _padded(self) -> tuple[Value, Value]:
        """Zeros like `x` with its padding, and the part of them that is not padding."""
        size = [n + 2 * pad for n, pad in zip(self.x[2:], self.padding, strict=True)]
        zeros = self.builder.full([*self.x[:2], *size], 0, self.weight.dtype)
        padded = inside = self.builder.copy(zeros, self.order)
        for dim, pad in enumerate(self.padding, 2):
            inside = inside.narrow(dim, pad, self.x[dim])
        return padded, inside

    def _source(self, at: Position) -> Position:
        group, image, *places, channel = at
        steps = zip(places, places[self.axes :], self.stride, self.dilation, strict=False)
        pixel = (place * stride + tap * dilation for place, tap, stride, dilation in steps)
        return image, group * self.weight.shape[1] + channel, *pixel

    def _unfolded(self, x: Value) -> Value:
        padded, inside = self._padded()
        self.builder.write(inside, x)
        windows = self.builder.copy(padded.view(self.windows, self._source))
        return windows.reshape([self.groups, self.pixels, self.matrices.shape[-1]])
