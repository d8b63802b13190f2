"""How values become the arguments of calls of the kernel library."""

from collections.abc import Sequence

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import REGISTERS
from abele.backends.native.lowering.table import require
from abele.backends.native.tasks import Call, Pointer
from abele.backends.native.values import Strided, Value

_FLOATS = (torch.float32, torch.float64)


def single(builder: Builder, x: Value) -> Value:
    """`x` as float32, the type that most of the library takes."""
    require(REGISTERS[x.dtype] == torch.float32)
    return builder.widen(x)


def reading(memory: Strided) -> Pointer:
    """The address of memory that a call only reads."""
    return Pointer(memory.buffer, memory.offset)


def as_floats(memory: Strided) -> Pointer:
    """The address of a factor, which the library takes as floats whatever it holds."""
    return Pointer(memory.buffer, memory.offset, as_floats=memory.buffer.dtype not in _FLOATS)


def writing(value: Value) -> Pointer:
    """The address of a value made by `Builder.empty`."""
    (buffer,) = value.buffers()
    return Pointer(buffer, written=True)


def dense(builder: Builder, x: Value | None, order: Sequence[int] | None = None) -> Pointer | None:
    """The address of `x` as float32 without gaps, with its dimensions in `order`."""
    return None if x is None else reading(builder.dense(single(builder, x), order))


def scratch(builder: Builder, size: int) -> Pointer:
    """The address of `size` new floats."""
    return writing(builder.empty([size], torch.float32))


def packed(builder: Builder, function: str, shape: list, weight: Strided, size: int) -> Pointer:
    """The `size` floats that `function` makes of `weight`, just once if it is constant."""
    target = scratch(builder, size)
    builder.add(Call(function, [shape, as_floats(weight), target], 32 * size))
    return Pointer(target.buffer)
