"""Factors in 16 bits, which a product reads where they are and converts a block at a time."""

from typing import Any, NamedTuple, cast

import torch
from torch import fx

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import HALVES
from abele.backends.native.indexing import Axis, counter
from abele.backends.native.values import Strided, Value
from abele.ir.graph import value
from abele.rules import bfloat16

aten = torch.ops.aten

SHORTEST = 16
"""A product with a shorter side gains nothing from pairs."""

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_WIDENINGS = {
    (torch.float16, torch.float16): "&kFromHalf",
    (torch.bfloat16, torch.bfloat16): "&kFromBFloat",
    (torch.float32, torch.float16): "&kThroughHalf",
    (torch.float32, torch.bfloat16): "&kThroughBFloat",
}


class Factor(NamedTuple):
    memory: Strided
    packing: str | None = None
    """The address of a `Packing` in kernels.h."""


def are_paired(*operands: Any) -> bool:
    """Whether some nodes hold only bfloat16 numbers, and the processor multiplies those faster."""

    def unwidened(node: fx.Node) -> Any:
        widens = node.target is aten._to_copy.default and value(node).dtype == torch.float32
        return node.args[0] if widens else node

    return all(value(unwidened(x)).dtype == torch.bfloat16 for x in operands) and bfloat16.is_fast()


def is_paired_product(node: fx.Node) -> bool:
    """Whether `node` is a matrix product that multiplies pairs of bfloat16 numbers."""
    if node.target not in _PRODUCTS:
        return node.target is bfloat16.bfloat16_product
    a, b = cast(tuple[fx.Node, ...], node.args[-2:])
    return are_paired(a, b) and min(*value(a).shape[-2:], value(b).shape[-1]) >= SHORTEST


def _source(x: Value) -> tuple[Strided, torch.dtype] | None:
    """The matrices that `x` is at most a rounding of, and the type that it has rounded them to."""
    if x.cost > 1:
        return None
    axes = [Axis(extent) for extent in x.shape]
    element = x.at(tuple(map(counter, axes)))
    read = element.args[0] if element.op == "narrow" else element
    if read.op != "load" or read.index is None or any(read.index.nested()):
        return None
    buffer, strides = read.detail, tuple(read.index.terms.get(axis, 0) for axis in axes)
    dtype = buffer.dtype if read is element else element.detail
    if buffer.dtype not in (dtype, torch.float32) or 1 not in strides[-2:]:
        return None
    return Strided(buffer, strides, read.index.constant), dtype


def narrow_weight(b: Value) -> Factor | None:
    """A matrix, if it is a changing slot in 16 bits, which a product widens as it goes."""
    if b.rank != 2 or min(b.shape) == 1 or b.root.memory or not (source := _source(b)):
        return None
    memory, dtype = source
    if dtype not in HALVES or memory.buffer.slot is None or memory.buffer.constant:
        return None
    return Factor(memory, _WIDENINGS[memory.buffer.dtype, dtype])


def paired(builder: Builder, x: Value) -> Factor:
    """Matrices in bfloat16 or float32, as pairs. What must be stored for that keeps its type."""
    memory, dtype = _source(x) or (None, None)
    # A weight is read twice at most, but an activation is rounded by the kernel that makes it.
    if not memory or dtype not in (x.dtype, torch.float32) or _needs_rounding(memory, dtype):
        memory = builder.strided(x, lambda strides: 1 in strides[-2:], range(x.rank))
    return Factor(memory, "&kPairs" if memory.buffer.dtype == torch.bfloat16 else "&kRoundedPairs")


def _needs_rounding(memory: Strided, dtype: torch.dtype | None) -> bool:
    return memory.buffer.slot is None and memory.buffer.dtype != dtype


def in_place(a: Factor, k: int) -> Factor:
    """The first factor with no packing and with strides in pairs, if its rows are pairs."""
    buffer, (*outer, column), offset = a.memory
    if buffer.dtype != torch.bfloat16 or column != 1 or any(n % 2 for n in (*outer, k, offset)):
        return a
    return Factor(Strided(buffer, (*(stride // 2 for stride in outer), 1), offset))
