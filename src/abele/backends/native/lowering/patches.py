"""Tensors that are mostly zeros, such as the gradient of a few rows, cost only the rest to add.

They stay so through a product with a scalar, and through weight decay that may be off. Whether the
zeros are still zeros is then known only as the program runs, so a loop over them runs if need be.
"""

from math import inf

import torch

from abele.backends.native.builder import SMALL_PART, Builder
from abele.backends.native.expressions import REGISTERS, Number, call, where
from abele.backends.native.values import Patch, Patches, Value


def mark(whole: Value, patch: Patch, size: int) -> None:
    """Note that `whole` is zeros but for `size` elements, which `patch` adds to another tensor."""
    if size * SMALL_PART <= whole.size:
        whole.patches = Patches(((patch, 1),), size)


def times(builder: Builder, x: Value, factor: Value | Number) -> Value:
    if isinstance(factor, Value):
        return builder.map(lambda a, b: a * b, x, factor)
    return builder.map(lambda a: a * factor, x)


def _fits(builder: Builder, *values: Value) -> bool:
    """Whether `values` are all like the node's result, which is of a type that registers hold."""
    shape, dtype = tuple(builder.result.shape), builder.result.dtype
    alike = all((value.shape, value.dtype) == (shape, dtype) for value in values)
    return alike and dtype.is_floating_point and REGISTERS[dtype] == dtype


def scaled(builder: Builder, x: Value | Number, factor: Value | Number) -> Patches | None:
    """The patches of `x * factor`."""
    if not isinstance(x, Value) or x.patches is None or not _fits(builder, x):
        return None
    if isinstance(factor, Value) and factor.size == 1 and factor.dtype == x.dtype:
        return _scaled(builder, x.patches, factor.reshape(()))
    finite = isinstance(factor, int | float) and abs(factor) < 1e38
    return _scaled(builder, x.patches, factor) if finite else None


def _scaled(builder: Builder, patches: Patches, factor: Value | Number) -> Patches:
    def product(old: Value | Number) -> Value | Number:
        if isinstance(old, Value):
            return times(builder, old, factor)
        return times(builder, factor, old) if isinstance(factor, Value) else old * factor

    parts, size, rest, needed = patches
    if isinstance(factor, Value):
        wild = builder.map(lambda x: ~(call("abs", x) < inf), factor)
        rest = builder.full((), 0, factor.dtype) if rest is None else rest
        needed = wild if needed is None else builder.map(lambda a, b: a | b, needed, wild)
    parts = tuple((patch, product(old)) for patch, old in parts)
    return Patches(parts, size, rest and times(builder, rest, factor), needed)


def added(builder: Builder, x: Value, patches: Patches | None) -> Value | None:
    """`x` plus a tensor that has `patches`, if that is quicker than adding all of it."""
    if patches is None or not _fits(builder, x):
        return None
    total = builder.copy(x, builder.order_of(x))
    if patches.rest and patches.needed:
        builder.write_if(
            patches.needed, total, builder.map(lambda a, b: a + b, total, patches.rest)
        )
    for patch, factor in patches.parts:
        patch(total, factor)
    own = x.patches
    if own and not (own.rest or patches.rest) and (own.size + patches.size) * SMALL_PART <= x.size:
        total.patches = Patches(own.parts + patches.parts, own.size + patches.size)
    return total


def beside(builder: Builder, x: Value, y: Value, factor: Value) -> Patches | None:
    """The patches of `x + y * factor`, whose rest is always needed."""
    if x.patches is None or not _fits(builder, x, y) or factor.dtype != x.dtype:
        return None
    rest = times(builder, y, factor)
    rest = builder.map(lambda a, b: a + b, x.patches.rest, rest) if x.patches.rest else rest
    return x.patches._replace(rest=rest, needed=builder.full((), True, torch.bool))


def chosen(builder: Builder, condition: Value, x: Value, y: Value) -> Patches | None:
    """The patches of `where(condition, x, y)`, if those differ only in their rest."""
    first, second = x.patches, y.patches
    if not (first and second and first.parts is second.parts and condition.size == 1):
        return None
    if not (first.rest and second.rest and first.needed and second.needed and _fits(builder, x, y)):
        return None
    flag = condition.reshape(())
    rest = builder.map(where, flag, first.rest, second.rest)
    return first._replace(rest=rest, needed=builder.map(where, flag, first.needed, second.needed))
