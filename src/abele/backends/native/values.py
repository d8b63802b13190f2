"""Tensors that are not computed until something needs them in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch

from abele.backends.native.expressions import Buffer, Expr, Number, load
from abele.backends.native.indexing import ZERO, Axis, Position, counter, dense_strides, dot


class Strided(NamedTuple):
    """Where a tensor's elements are in a buffer."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: int = 0


Patch = Callable[["Value", "Value | Number"], None]
"""Adds a multiple of a few elements to a value made by `Builder.copy`."""


class Patches(NamedTuple):
    parts: tuple[tuple[Patch, Value | Number], ...]
    """Each with its factor."""
    size: int
    rest: Value | None = None
    """A term for every element, which is zero unless the scalar `needed` is true."""
    needed: Value | None = None


class Value:
    """A tensor, as a function from a position to the expression for that element."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        element: Callable[[Position], Expr],
        inputs: Sequence[Value] = (),
        cost: int = 0,
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.size = prod(shape)
        self.memory: Strided | None = None
        """Where it has been stored, if it has."""
        self.parent: Value | None = None
        """The value whose elements it rearranges, if that is all that it does."""
        self.source: Callable[[Position], Sequence]
        """If it has a parent, where each element is in that."""
        self.narrower: Value | None = None
        """The 16-bit value that it is the same as, if any."""
        self.converted = {dtype: self}
        """Itself in other types, so that all who need one share its buffer."""
        self.unexpanded = self
        """What it repeats along some dimensions, or else itself."""
        self.patches: Patches | None = None
        """What it is the sum of, if it is mostly zeros."""
        self.rescaled: Callable[[Value, Value], Value] | None = None
        """Makes it anew with a constant factor and term for each channel, if those cost nothing."""
        self._element, self._inputs = element, inputs
        self._cost, self._depth = cost, 1
        for value in inputs:
            self._cost += value.cost
            self._depth = max(self._depth, value.depth + 1)
        self._elements: dict[Position, Expr] = {}

    @staticmethod
    def stored(shape: Sequence[int], memory: Strided) -> Value:
        value = Value(shape, memory.buffer.dtype, lambda at: _load(memory, at))
        value.memory = memory
        return value

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def root(self) -> Value:
        """The value that this one is a view of, or itself."""
        return self if self.memory or not self.parent else self.parent.root

    @property
    def cost(self) -> int:
        """Roughly how many instructions an element takes."""
        root = self.root
        return 0 if root.memory else root._cost

    @property
    def depth(self) -> int:
        """How many lazy values are stacked up to make this one."""
        return 0 if self.memory else self._depth

    def buffers(self) -> set[Buffer]:
        """The memory that it is computed from."""
        if self.memory:
            return {self.memory.buffer}
        return {buffer for value in self._inputs for buffer in value.buffers()}

    def at(self, position: Position) -> Expr:
        if self.memory:
            return _load(self.memory, position)
        if self.parent:
            return self._element(position)
        if position not in self._elements:
            self._elements[position] = self._element(position)
        return self._elements[position]

    def read_from(self, wider: Value) -> None:
        """From now on, take the elements of a stored value that has the same ones."""
        self._element, self._inputs, self._elements = wider.at, (wider,), {}
        self._cost, self._depth = 0, 1

    def strided(self) -> Strided | None:
        """Where its elements already are, if strides can say so."""
        if self.memory or not self.root.memory:
            return self.memory
        axes = [Axis(extent) for extent in self.shape]
        expr = self.at(tuple(map(counter, axes)))
        if expr.index is None or any(expr.index.nested()):
            return None
        strides = tuple(expr.index.terms.get(axis, 0) for axis in axes)
        return Strided(expr.detail, strides, expr.index.constant)

    def view(self, shape: Sequence[int], source: Callable[[Position], Sequence]) -> Value:
        """A value of `shape` whose element at a position is this one's at `source(position)`."""
        view = Value(shape, self.dtype, lambda at: self.at(tuple(source(at))), (self,))
        view.parent, view.source = self, source
        return view

    def permute(self, order: Sequence[int]) -> Value:
        order = [dim % self.rank for dim in order]
        places = [order.index(dim) for dim in range(self.rank)]
        return self.view([self.shape[dim] for dim in order], lambda at: [at[i] for i in places])

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        if self.rank < 2:
            return self
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def expand(self, shape: Sequence[int]) -> Value:
        if self.shape == tuple(shape):
            return self
        extra = len(shape) - self.rank
        view = self.view(
            shape,
            lambda at: [ZERO if n == 1 else i for n, i in zip(self.shape, at[extra:], strict=True)],
        )
        view.unexpanded = self.unexpanded
        return view

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Value:
        dim %= self.rank
        return self.view(
            replaced(self.shape, dim, length), lambda at: replaced(at, dim, at[dim] * step + start)
        )

    def reshape(self, shape: Sequence[int]) -> Value:
        if self.shape == tuple(shape):
            return self
        groups = _matching_dims(self.shape, shape)

        def source(at: Position) -> Sequence:
            position = [ZERO] * self.rank
            for old, new in groups:
                flat = dot([at[dim] for dim in new], dense_strides([shape[dim] for dim in new]))
                above = ZERO
                for dim, stride in zip(
                    old, dense_strides([self.shape[d] for d in old]), strict=True
                ):
                    quotient = flat // stride
                    position[dim] = quotient - above * self.shape[dim]
                    above = quotient
            return position

        return self.view(shape, source)


def replaced(items: Sequence, place: int, item: object) -> tuple:
    """`items` with another at `place`, which is not negative."""
    return (*items[:place], item, *items[place + 1 :])


def _load(memory: Strided, position: Position) -> Expr:
    return load(memory.buffer, dot(position, memory.strides, memory.offset))


def _matching_dims(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions of two shapes that hold the same elements."""
    olds, news = ([dim for dim, n in enumerate(shape) if n > 1] for shape in (old, new))
    groups = []
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while excess := prod(old[dim] for dim in left) - prod(new[dim] for dim in right):
            if excess < 0:
                left.append(olds.pop(0))
            else:
                right.append(news.pop(0))
        groups.append((left, right))
    return groups
