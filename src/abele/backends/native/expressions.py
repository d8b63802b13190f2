"""The arithmetic that gives one element of a tensor.

Expressions have the types that registers hold: float32, float64, int32, int64 and bool. Narrower
types exist only in memory, and as a "narrow" operation that rounds or wraps as storing would.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abele.backends.native.indexing import Index, Lookup

REGISTERS = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int64: torch.int64,
    torch.int32: torch.int32,
    torch.int16: torch.int32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.bool: torch.bool,
}
"""For each type that generated code handles, the type that it computes in."""

HALVES = (torch.float16, torch.bfloat16)

WIDE = (torch.int64, torch.float64)
"""The types whose vectors take two registers."""

_COSTS = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "neg", "abs", "where", "cast", "narrow"), 1),
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "xor", "not", "shl", "shr"), 1),
    **dict.fromkeys(("maximum", "minimum", "copysign", "reinterpret"), 2),
    **dict.fromkeys(("div", "sqrt", "round", "floor", "ceil", "trunc"), 6),
    **dict.fromkeys(("constant", "load", "index", "argument"), 0),
}
_FUNCTION_COST, _DEAREST = 20, 200


class Unsupported(Exception):
    """Generated code does not cover this use of an operator, so PyTorch will run it."""


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements: a piece of a slot, or else a part of the arena."""

    dtype: torch.dtype
    size: int
    slot: int | None = None
    constant: bool = False
    """Whether it changes only when something outside the program changes the state."""
    updated: bool = False
    """Whether it is a slot that this segment replaces."""
    contended: bool = False
    """Whether replicas that run at the same time take turns to update it."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


Number = bool | int | float


class Expr:
    """An operation on other expressions. Python numbers take the type of the other operand."""

    __slots__ = ("args", "cost", "detail", "dtype", "index", "op")

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        args: tuple[Expr, ...] = (),
        detail: Any = None,
        index: Index | None = None,
    ) -> None:
        self.op, self.dtype, self.args, self.index = op, dtype, args, index
        self.detail = detail
        """A constant's value, a load's buffer, or the type to narrow to."""
        cost = _COSTS.get(op, _FUNCTION_COST)
        for arg in args:
            cost += arg.cost
        self.cost: int = min(cost, _DEAREST)
        """Roughly how many instructions it takes."""

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self if other == 1 else call("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return self if other == 1 else call("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __and__(self, other: Operand) -> Expr:
        if self.op == "constant" and self.detail is True and isinstance(other, Expr):
            return other
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __invert__(self) -> Expr:
        return call("xor", self, True) if self.dtype == torch.bool else call("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return compare("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return compare("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return compare("ne", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expr | Number


def constant(number: Number, dtype: torch.dtype) -> Expr:
    """`number` in the register type of `dtype`. An integer that does not fit wraps."""
    register = REGISTERS[dtype]
    if isinstance(number, complex):
        raise Unsupported
    if register == torch.bool:
        number = bool(number)
    elif register == torch.float32:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    elif register == torch.float64:
        number = float(number)
    elif isinstance(number, float) and not number.is_integer():
        raise Unsupported
    else:
        half = 1 << (8 * register.itemsize - 1)
        number = (int(number) + half) % (2 * half) - half
    return Expr("constant", register, detail=number)


def identity(combine: str, dtype: torch.dtype) -> Expr:
    """What leaves any value as it is when they are combined."""
    if combine in ("add", "mul"):
        return constant(combine == "mul", dtype)
    if dtype.is_floating_point:
        return constant(float("-inf" if combine == "maximum" else "inf"), dtype)
    return constant(
        torch.iinfo(dtype).min if combine == "maximum" else torch.iinfo(dtype).max, dtype
    )


def load(buffer: Buffer, index: Index) -> Expr:
    return Expr("load", REGISTERS.get(buffer.dtype, buffer.dtype), detail=buffer, index=index)


def number_of(index: Index) -> Expr:
    """The value of `index`, as an int32."""
    if max(map(abs, index.bounds())) >= 1 << 31:
        return Expr("index", torch.int64, index=index)
    if not index.terms:
        return constant(index.constant, torch.int32)
    return Expr("index", torch.int32, index=index)


def lookup(expr: Expr, extent: int) -> Index:
    """The index that `expr` gives, along a dimension of `extent`."""
    return Index({Lookup(expr, extent - 1): 1})


def call(op: str, *operands: Operand) -> Expr:
    """An operation whose operands and result all have one type."""
    args = _alike(operands)
    if args[0].dtype == torch.bool and op not in ("and", "or", "xor"):
        return cast(call(op, *(cast(arg, torch.int32) for arg in args)), torch.bool)
    return Expr(op, args[0].dtype, args)


def compare(op: str, left: Operand, right: Operand) -> Expr:
    args = _alike((left, right))
    if args[0].dtype == torch.bool:
        args = tuple(cast(arg, torch.int32) for arg in args)
    return Expr(op, torch.bool, args)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    args = _alike((chosen, otherwise))
    if condition.op == "constant":
        return args[0] if condition.detail else args[1]
    return Expr("where", args[0].dtype, (condition, *args))


def cast(x: Operand, dtype: torch.dtype) -> Expr:
    """`x` converted to `dtype`, and held in that type's register."""
    register = REGISTERS[dtype]
    if not isinstance(x, Expr):
        x = constant(x, dtype)
    if x.op == "cast" and x.dtype == torch.int64 and x.args[0].dtype == torch.int32:
        x = x.args[0]
    if x.dtype != register:
        if register == torch.bool:
            return x.ne(0)
        if x.dtype == torch.bool and register != torch.int32:
            x = Expr("cast", torch.int32, (x,))
        x = Expr("cast", register, (x,))
    return x if register == dtype or _fits(x, dtype) else Expr("narrow", register, (x,), dtype)


def _fits(x: Expr, dtype: torch.dtype) -> bool:
    """Whether every value of `x` is known to be one that `dtype` has."""
    if x.op in ("where", "maximum", "minimum"):
        return x.cost < _DEAREST and all(_fits(arg, dtype) for arg in x.args[-2:])
    if x.op == "constant":
        return x.detail == 0
    return (x.detail.dtype if x.op == "load" else x.detail) == dtype


def has_short_nans(x: Expr, depth: int = 4) -> bool:
    """Whether `x` is never a NaN with more bits than a bfloat16, which rounding has to test for.

    Arithmetic gives the NaN of an operand, or one that has only its leading bits.
    """
    if x.op in ("add", "sub", "mul", "div", "fma", "neg", "abs", "where"):
        operands = x.args[1:] if x.op == "where" else x.args
        return depth > 0 and all(has_short_nans(arg, depth - 1) for arg in operands)
    return x.op == "constant" or (x.op in ("load", "narrow") and _fits(x, torch.bfloat16))


def _alike(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise Unsupported
    dtype = dtypes.pop()
    return tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in operands)
