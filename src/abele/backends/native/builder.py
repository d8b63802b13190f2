"""Decides which values reach memory and in what layout, and records the tasks that put them there.

Storing is generous, because fusion later removes any buffer whose readers join its writer's loop.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import fx

from abele.backends.native.expressions import (
    HALVES,
    REGISTERS,
    Buffer,
    Expr,
    Operand,
    cast,
    constant,
    load,
)
from abele.backends.native.indexing import (
    Axis,
    Index,
    Position,
    counter,
    dense_strides,
    dot,
    flatten,
)
from abele.backends.native.loops import Loop, Origin, count, leaves, memory_order
from abele.backends.native.tasks import Call, Pointer, Task
from abele.backends.native.values import Strided, Value

CHEAP = 8
"""The most instructions that are repeated to save a buffer."""

SMALL_PART = 8
"""How many times smaller than a tensor a part is, if it pays to leave the rest untouched."""

_DEEPEST, _DEAREST = 24, 400
"""Limits on one expression, which keep Python's stack and the compiler's time small."""

Placing = Callable[[Position], Sequence[Index]]


class Builder:
    """The tasks of one segment, in an order in which they could run."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.node: fx.Node
        """The node being lowered."""
        self.packings: dict[tuple[Strided, int, int, int, bool], Pointer] = {}
        """The matrices that have been laid out for products, by their memory and their shape."""
        self.transposed_later: dict[fx.Node, bool] = {}
        """What products have found of the sums that they go into, whose chains may be long."""
        self._written: set[Buffer] = set()
        self._extracts: dict[Buffer, list[Value]] = {}

    @property
    def result(self) -> Any:
        """A stand-in for what the node gives: its shapes and types."""
        return self.node.meta["val"]

    def add(self, task: Task) -> None:
        name = getattr(self.node.target, "__name__", self.node.op).split(".")[0]
        meta = self.node.meta
        task.origin = Origin(
            name, str(meta.get("scope") or ""), meta.get("stage"), meta.get("source", "")
        )
        fixed = isinstance(task, Loop | Call) and all(buffer.constant for buffer in task.reads)
        for buffer in task.writes:
            if buffer.slot is None:
                buffer.constant = fixed and (buffer.constant or buffer not in self._written)
                self._written.add(buffer)
        self.tasks.append(task)

    # Lazy values.

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype) -> Value:
        element = cast(constant(number, dtype), dtype)
        return Value(shape, dtype, lambda _: element)

    def map(
        self, function: Callable[..., Operand], *values: Value, dtype: torch.dtype | None = None
    ) -> Value:
        """`function` of the broadcast values' elements, as `dtype` or else as it comes."""
        shape = broadcast([value.shape for value in values])
        if not any(value.dtype.is_floating_point for value in values):
            # An index or a mask that is repeated along a dimension is worked out once.
            repeated = [value.unexpanded for value in values]
            if prod(broadcast([value.shape for value in repeated])) < prod(shape):
                return self.map(function, *repeated, dtype=dtype).expand(shape)
        for value in values:
            if value.cost and value.root.size < prod(shape):
                self.store(value.root)

        def element(*elements: Expr) -> Any:
            result = function(*elements)
            return result if dtype is None else cast(result, dtype)

        # A trial finds the cost, and raises Unsupported now if it is ever going to be raised.
        trial = element(*(Expr("argument", REGISTERS[value.dtype]) for value in values))
        spread = [value.expand(shape) for value in values]
        return Value(
            shape,
            dtype or trial.dtype,
            lambda at: element(*[value.at(at) for value in spread]),
            spread,
            trial.cost,
        )

    def convert(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype in value.converted:
            return value.converted[dtype]
        widens = value.dtype in HALVES and dtype == torch.float32
        if widens and value.parent and not value.memory:
            # All views of a value then share one copy of it for the library.
            result = self.convert(value.parent, dtype).view(value.shape, value.source)
        else:
            result = self.map(lambda x: x, value, dtype=dtype)
            result.narrower = value if widens else None
        if widens:
            result.converted[value.dtype] = value
        value.converted[dtype] = result
        return result

    def widen(self, value: Value) -> Value:
        """`value` in the type that it is computed in."""
        return self.convert(value, REGISTERS[value.dtype])

    # Putting values in memory.

    def share(self, value: Value) -> Value:
        """Prepare for `value` to be read more than once."""
        root = value.root
        if root.cost > CHEAP or (root.cost and _elements_read(root) > 1.5 * root.size):
            self.store(root)
        return value

    def limit(self, value: Value) -> None:
        """Store `value` if its expression has grown too large."""
        if value.depth > _DEEPEST or value.cost > _DEAREST:
            self.store(value)

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Value:
        """A new buffer, for a task to fill."""
        return Value.stored(shape, Strided(Buffer(dtype, prod(shape)), dense_strides(shape, order)))

    def store(self, value: Value, order: Sequence[int] | None = None) -> Strided:
        """Compute `value` into a new buffer, from which it is read from now on."""
        axes, position = _axes(value.shape)
        expr = value.at(position)
        strides = dense_strides(value.shape, _order(axes, expr) if order is None else order)
        value.memory = Strided(Buffer(value.dtype, value.size), strides)
        self.add(Loop(axes, (), expr, value.memory.buffer, dot(position, strides)))
        if value.narrower and not value.narrower.memory:
            value.narrower.read_from(Value.stored(value.shape, value.memory))
        return value.memory

    def strided(
        self,
        value: Value,
        suits: Callable[[Sequence[int]], bool] = lambda _: True,
        order: Sequence[int] | None = None,
    ) -> Strided:
        """`value` in memory with strides that suit, storing it in `order` if nothing else does."""
        if (memory := value.strided()) and suits(memory.strides):
            return memory
        # Storing what it is a view of also serves the other views, as of a transposed matrix.
        for parent in reversed(_lazy_parents(value)):
            self.store(parent)
            if (memory := value.strided()) and suits(memory.strides):
                return memory
            parent.memory = None
        return self.store(value, order)

    def dense(self, value: Value, order: Sequence[int] | None = None) -> Strided:
        """`value` in memory without gaps, with its dimensions in `order`."""
        wanted = dense_strides(value.shape, order)

        def suits(strides: Sequence[int]) -> bool:
            return all(
                n == 1 or a == b for n, a, b in zip(value.shape, strides, wanted, strict=True)
            )

        return self.strided(value, suits, range(value.rank) if order is None else order)

    def copy(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """A new buffer that holds `value`, for other tasks to change."""
        if (memory := value.strided()) and memory.buffer.size == value.size:
            for extract in self._extracts.pop(memory.buffer, ()):
                if not extract.memory and memory.buffer in extract.buffers():
                    self.store(extract)
        result = self.empty(value.shape, value.dtype, order)
        self.write(result, value)
        return result

    def note_extract(self, part: Value, whole: Value) -> None:
        """If `part` is small, store it before `whole` is copied, which may then be needless."""
        if (
            not part.memory
            and part.size * SMALL_PART <= whole.size
            and (memory := whole.root.memory)
        ):
            self._extracts.setdefault(memory.buffer, []).append(part)

    def is_zero(self, value: Value) -> bool:
        if value.cost or value.root.memory:
            return False
        element = value.at(_axes(value.shape)[1])
        return element.op == "constant" and element.detail == 0

    def repeats(self, value: Value, dim: int) -> bool:
        """Whether `value` is plainly the same all along `dim`, which is longer than 1."""
        if value.cost or value.shape[dim] == 1:
            return False
        axes, position = _axes(value.shape)
        indices = [leaf.index for leaf in leaves([value.at(position)]) if leaf.index]
        return not any(axes[dim] in part.terms for index in indices for part in index.sums())

    def order_of(self, value: Value) -> list[int]:
        """The layout in which `value` is cheapest to read."""
        axes, position = _axes(value.shape)
        return _order(axes, value.at(position))

    def write(self, target: Value, part: Value, placing: Placing = lambda at: at) -> None:
        """Copy `part` into a value made by `empty`, or a view of one, with no place used twice."""
        axes, position = _axes(part.shape)
        self.add(Loop(axes, (), part.at(position), *_address(target, placing(position))))

    def write_if(self, condition: Value, target: Value, new: Value) -> None:
        """Replace all of `target`, but only in runs in which the scalar `condition` is true."""
        flag = self.dense(self.convert(condition, torch.int32))
        axes, position = _axes(new.shape)
        test = load(flag.buffer, Index({}, flag.offset))
        self.add(Loop(axes, (), new.at(position), *_address(target, position), condition=test))

    def scatter(
        self,
        target: Value,
        part: Value,
        placing: Placing,
        serial: Collection[int],
        combine: str | None,
    ) -> None:
        """Like `write`, where elements that differ only along `serial` may go to one place."""
        axes, position = _axes(part.shape)
        kept, ordered = _parted(axes, serial)
        buffer, index = _address(target, placing(position))
        self.add(Loop(kept, ordered, part.at(position), buffer, index, combine, True))

    def reduce(self, combine: str, value: Value, dims: Iterable[int]) -> Value:
        """Combine along `dims`, which stay with size 1, by add, mul, maximum or minimum."""
        dims = {dim % value.rank for dim in dims if value.rank and value.shape[dim] > 1}
        if not dims:
            return self.widen(value)
        axes, position = _axes(value.shape)
        expr = value.at(position)
        shape = [1 if dim in dims else n for dim, n in enumerate(value.shape)]
        order = _order(axes, expr)
        strides = dense_strides(shape, order)
        index = dot(position, [0 if dim in dims else s for dim, s in enumerate(strides)])
        loop = Loop(*_parted(axes, dims), expr, Buffer(expr.dtype, prod(shape)), index, combine)
        row = value.shape[next(dim for dim in reversed(order) if dim in dims)]
        return Value.stored(shape, Strided(self._reduce_in_stages(loop, combine, row), strides))

    def _reduce_in_stages(self, loop: Loop, combine: str, row: int) -> Buffer:
        """Cut a long reduction into chunks, whose results are then reduced.

        Long sums stay accurate, and threads can share the chunks. Their size depends on the shape
        alone, so the result does not depend on the number of threads.
        """
        longest = 2048 if loop.vectorised else 128
        if loop.lanes_kept:
            longest = 32 if loop.kept[-1].extent >= 128 else 128
        if count(loop.serial) <= 2 * longest:
            self.add(loop)
            return loop.target
        outer, inner = list(loop.serial), list[Axis]()
        while count(inner) * outer[-1].extent <= longest:
            inner.insert(0, outer.pop())
        axis = outer.pop()
        length = _chunk_length(axis.extent, longest // count(inner), row)
        whole, rest = divmod(axis.extent, length)
        size, chunks = loop.target.size, whole + (rest > 0)
        partial = Buffer(loop.target.dtype, count(outer) * chunks * size)
        for first, chunk, within in (0, Axis(whole), Axis(length)), (whole, Axis(1), Axis(rest)):
            if within.extent:
                number = counter(chunk) + first
                split = len(loop.kept) - loop.lanes_kept
                part = loop.rewritten(
                    {axis: number * length + counter(within)},
                    [*loop.kept[:split], *outer, chunk, *loop.kept[split:]],
                    [within, *inner],
                )
                part.target = partial
                part.index += (flatten(outer) * chunks + number) * size
                self.add(part.settled())
        partials = Value.stored((partial.size // size, size), Strided(partial, (size, 1)))
        return self.dense(self.reduce(combine, partials, [0])).buffer


def _elements_read(value: Value) -> int:
    """What computing `value` reads. For a 16-bit one, a float32 in the arena counts twice."""
    halves = value.dtype in HALVES
    return sum(
        buffer.size * (1 + (halves and buffer.slot is None and buffer.dtype == torch.float32))
        for buffer in value.buffers()
    )


def _axes(shape: Sequence[int]) -> tuple[list[Axis], Position]:
    axes = [Axis(extent) for extent in shape]
    return axes, tuple(map(counter, axes))


def _parted(axes: Sequence[Axis], dims: Collection[int]) -> tuple[list[Axis], list[Axis]]:
    return [a for dim, a in enumerate(axes) if dim not in dims], [axes[dim] for dim in sorted(dims)]


def _order(axes: Sequence[Axis], expr: Expr) -> list[int]:
    loads = [(x.detail, x.index) for x in leaves([expr]) if x.op == "load" and x.index]
    return memory_order(axes, loads)


def _address(target: Value, position: Sequence[Index]) -> tuple[Buffer, Index]:
    element = target.at(tuple(position))
    if element.op != "load" or element.index is None:
        raise ValueError("Only a stored value can be written to.")
    return element.detail, element.index


def _lazy_parents(value: Value) -> list[Value]:
    """What `value` is a view of, nearest first, while that is not in memory or much larger."""
    parents = []
    parent = None if value.memory else value.parent
    while parent and parent.size <= 4 * value.size and not parent.strided():
        parents.append(parent)
        parent = parent.parent
    return parents


def _chunk_length(extent: int, most: int, row: int) -> int:
    """A divisor of `extent` that is not much under `most`, or else `most`.

    It is whole rows or an equal part of one if it can be, since other kernels divide by rows.
    """
    near = [n for n in range(most, most // 4, -1) if extent % n == 0]
    return max(near, key=lambda n: n % row == 0 or row % n == 0, default=most)


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*[(1,) * (rank - len(s)) + s for s in shapes], strict=True)))
