"""Decides which kernels keep denormal numbers. The others treat them as zero, which is faster.

The difference is under 1e-37 until it reaches a divisor or a logarithm, where it can be infinite.
So the loops that lead there keep them, back to where an epsilon is added.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abele.backends.native.expressions import Buffer, Expr
from abele.backends.native.fusion import Kernel
from abele.backends.native.loops import Loop

_SINGULAR = {
    **dict.fromkeys(("log", "log2", "log10", "lgamma", "pow"), 0),
    **dict.fromkeys(("div", "fmod"), 1),
}
"""For each operation that may not be finite at zero, the operand that matters."""
_FLAT = ("exp", "exp2", "cos", "cosh", "sigmoid", "erfc")
"""These give the same for a denormal number as for zero."""
_NO_SMALLER = ("sqrt", "abs", "neg", "cast", "where")
"""These are tiny only if an operand is under float32's least normal number."""
_AT_LEAST_ONE = ("_softmax", "_safe_softmax", "_log_softmax", "logsumexp")
"""The operators whose sums are."""


class Scalar(NamedTuple):
    """An element in memory."""

    buffer: Buffer
    offset: int


Condition = bool | list[Scalar]
"""Whether a kernel keeps denormals: always, never, or while one of some scalars is tiny."""


@dataclass
class _Sources:
    """What could make some expressions denormal."""

    arithmetic: bool = False
    """Any element of a tensor, or any result that can underflow."""
    constant: bool = False
    scalars: dict[Scalar, None] = field(default_factory=dict)
    buffers: dict[Buffer, None] = field(default_factory=dict)
    """What they read other than as `scalars`."""

    def include(self, other: "_Sources") -> None:
        self.arithmetic |= other.arithmetic
        self.constant |= other.constant
        self.scalars |= other.scalars


def kept(kernels: Sequence[Kernel]) -> list[Condition]:
    """The condition for each of a segment's kernels, which are in order."""
    loops = [loop for kernel in kernels for loop in kernel.loops]
    state, conditions = _new_state(loops), list[Condition]()
    operands, results = _exposed(loops, state)
    computed: dict[Buffer, _Sources] = {}
    for kernel in kernels:
        own, written = _Sources(), {buffer for task in kernel.tasks for buffer in task.writes}
        if kernel.head:
            computed |= {buffer: _Sources(arithmetic=True) for buffer in kernel.head.writes}
        for loop in kernel.loops:
            own.include(_resolve(operands[loop], computed, written))
            if loop in results:
                own.include(_resolve(results[loop], computed, written))
                computed.setdefault(loop.target, _Sources()).include(results[loop])
        always = own.constant or (own.arithmetic and state.isdisjoint(written))
        conditions.append(always or list(own.scalars))
    return conditions


def _exposed(
    loops: Sequence[Loop], state: set[Buffer]
) -> tuple[dict[Loop, _Sources], dict[Loop, _Sources]]:
    """The sources of each loop's singular operands, and of the results that lead to any."""
    operands, results, wanted = {}, {}, set[Buffer]()
    for loop in reversed(loops):
        exprs = list(_walk(loop.expr))
        found = [_sources([x.args[_SINGULAR[x.op]] for x in exprs if x.op in _SINGULAR])]
        operands[loop] = found[0]
        if loop.target in wanted and not loop.target.updated and loop.target not in state:
            safe = loop.reduces and loop.origin.operator in _AT_LEAST_ONE
            results[loop] = _sources([] if safe else [loop.expr])
            results[loop].arithmetic |= loop.combine == "mul"
            found.append(results[loop])
        for sources in found:
            sources.constant = any(map(_is_denormal, exprs))
            wanted.update(sources.buffers, (scalar.buffer for scalar in sources.scalars))
    return operands, results


def _resolve(sources: _Sources, computed: dict[Buffer, _Sources], written: set[Buffer]) -> _Sources:
    """Follow `sources` into earlier loops, for a kernel that can test no scalar that it writes."""
    late = [scalar.buffer for scalar in sources.scalars if scalar.buffer in written]
    for buffer in (*sources.buffers, *late):
        earlier = computed.get(buffer, _Sources(arithmetic=buffer.dtype.is_floating_point))
        # Only a slot is sure to hold its scalar still.
        lasting = {x: None for x in earlier.scalars if x.buffer.slot is not None}
        lost = len(lasting) < len(earlier.scalars)
        sources.include(_Sources(earlier.arithmetic or lost, earlier.constant, lasting))
    sources.scalars = {x: None for x in sources.scalars if x.buffer not in written}
    return sources


def _sources(roots: Sequence[Expr]) -> _Sources:
    # An expression is decisive if the root is tiny only when it is.
    found, pending, seen = _Sources(), [(root, True) for root in roots], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        expr, decisive = item
        if decisive and (scalar := _scalar(expr)):
            found.scalars[scalar] = None
        elif expr.op == "load":
            found.buffers[expr.detail] = None
        elif epsilons := _epsilons(expr):
            pending += [(epsilon, True) for epsilon in epsilons]
        elif expr.args:
            shrinks = expr.op not in _NO_SMALLER
            found.arithmetic |= shrinks and expr.dtype.is_floating_point
            is_square = expr.op == "mul" and expr.args[0] is expr.args[1]
            if expr.op not in _FLAT and not is_square:
                pending += [(arg, decisive and not shrinks) for arg in expr.args]
    return found


def _epsilons(expr: Expr) -> list[Expr]:
    """The operands that keep a sum or a maximum clear of denormals, unless they are tiny too."""
    if expr.op not in ("add", "sub", "maximum"):
        return []
    args = [arg.args[0] if arg.op == "cast" else arg for arg in expr.args]
    constants = [
        arg
        for arg in args
        if arg.op == "constant" and (arg.detail > 0 if expr.op == "maximum" else arg.detail)
    ]
    normal = [arg for arg in constants if not _is_denormal(arg)]
    return normal or [arg for arg in args if _scalar(arg) and not constants]


def _scalar(expr: Expr) -> Scalar | None:
    if expr.op != "load" or expr.index is None or expr.index.terms:
        return None
    return Scalar(expr.detail, expr.index.constant) if expr.dtype.is_floating_point else None


def _is_denormal(expr: Expr) -> bool:
    if expr.op != "constant" or not expr.dtype.is_floating_point:
        return False
    return bool(0 < abs(expr.detail) < torch.finfo(expr.dtype).tiny)


def _walk(root: Expr) -> Iterator[Expr]:
    pending, seen = [root], set()
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            pending += expr.args
            yield expr


def _new_state(loops: Sequence[Loop]) -> set[Buffer]:
    """The buffers that hold new values of state, in which moments would decay into denormals."""
    updates = [loop for loop in loops if loop.target.updated and loop.target.size > 1]
    copied = {loop.expr.detail for loop in updates if loop.expr.op == "load"}
    return copied | {loop.target for loop in updates}
