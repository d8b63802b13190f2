"""A nest of loops that stores one expression, and the ways to rearrange it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import NamedTuple

import torch

from abele.backends.native.expressions import WIDE, Buffer, Expr
from abele.backends.native.indexing import ZERO, Axis, Index, Lookup, Quotient, counter, flatten

_BY_LANE = ("index", "div", "quotient", "pow")
"""What vectors of int64 have no instruction for."""
_GATHER = 40
"""The instructions that reading a vector's lanes one by one takes as long as."""


class Origin(NamedTuple):
    """Where a task comes from."""

    operator: str = ""
    layer: str = ""
    stage: int | None = None
    source: str = ""


NO_ORIGIN = Origin()


class Loop:
    """For all of `kept` and then of `serial`, put `expr` in `target` at `index`.

    Iterations of `kept` are independent of each other. Over `serial` they are combined by the
    operation `combine`, into one element; or under `scatter` they run in order, each combined with
    (or replacing) what the target holds. None of it runs if the load `condition` gives 0.

    Expressions never change. When the axes do, `now` gives the new form of each index in them.
    """

    def __init__(
        self,
        kept: Sequence[Axis],
        serial: Sequence[Axis],
        expr: Expr,
        target: Buffer,
        index: Index,
        combine: str | None = None,
        scatter: bool = False,
        condition: Expr | None = None,
    ) -> None:
        self.kept = [axis for axis in kept if axis.extent > 1]
        self.serial = [axis for axis in serial if axis.extent > 1]
        self.expr, self.target, self.index = expr, target, index
        self.combine, self.scatter, self.condition = combine, scatter, condition
        self.origin = NO_ORIGIN
        self._alignments: dict[Buffer, int] = {}
        self.leaves = leaves([expr, *_looked_up(index), *filter(None, [condition])])
        self.now = {leaf.index: leaf.index for leaf in self.leaves if leaf.index is not None}
        self.reads = list(dict.fromkeys(leaf.detail for leaf in self.leaves if leaf.op == "load"))
        self._remove_quotients()
        self.kept.sort(key=lambda axis: -self.index.slope(axis))
        self.lanes_kept = not self.serial or (scatter and self._ends_in_unit_stride())
        """Whether vectors run along the last of `kept`, and not the last of `serial`."""
        if self.serial and not scatter:
            self._follow_memory()
        self.kept, self.serial = self._merged(self.kept), self._merged(self.serial)

    @property
    def writes(self) -> list[Buffer]:
        return [self.target]

    @property
    def axes(self) -> list[Axis]:
        return self.kept + self.serial

    @property
    def reduces(self) -> bool:
        return bool(self.serial) and not self.scatter

    @property
    def last(self) -> Axis | None:
        """The axis that vectors would run along."""
        axes = self.kept if self.lanes_kept else self.serial
        return axes[-1] if axes else None

    @cached_property
    def vectorised(self) -> bool:
        """Whether all that varies along the last axis steps evenly."""
        if self.last is None or (self.scatter and not self.lanes_kept):
            return False
        lanes = _Lanes(self, self.last)
        lanes.of_expr(self.expr)
        lanes.of_index(self.index)
        return lanes.possible and not self._gathers_too_much(self.last)

    def _gathers_too_much(self, axis: Axis) -> bool:
        """Whether collecting lanes from all over memory would cost more than vectors save."""
        steps = [index.terms.get(axis, 0) for index in (self.index, *self.now.values())]
        gathers = sum(step not in (0, 1) for step in steps)
        if all(buffer.dtype.itemsize == 4 for buffer in self.reads):
            gathers -= steps[1:].count(-1)  # One load and one shuffle.
        wide = self.target.dtype in WIDE or any(buffer.dtype in WIDE for buffer in self.reads)
        return gathers * _GATHER * (3 if wide else 1) > min(axis.extent, 16) * (
            self.expr.cost + len(steps)
        )

    def cuts(self) -> set[int]:
        """The number of iterations of the first loop, of the first two together, and so on."""
        return set(accumulate((axis.extent for axis in self.axes), mul))

    def accesses(self, buffer: Buffer) -> list[Index]:
        """The indices at which it reads or writes `buffer`."""
        found = [self.now[x.index] for x in self.leaves if x.detail is buffer and x.index]
        return [*found, self.index] if buffer is self.target else found

    def alignment(self, buffer: Buffer) -> int:
        """A count n, such that the i-th n-th of the iterations stays in that n-th of `buffer`."""
        if buffer not in self._alignments:
            each = (_alignment(index, self.axes, buffer.size) for index in self.accesses(buffer))
            self._alignments[buffer] = min(each)
        return self._alignments[buffer]

    def rewritten(
        self, mapping: Mapping[Axis, Index], kept: Sequence[Axis], serial: Sequence[Axis]
    ) -> Loop:
        """The same work over other axes."""
        loop = object.__new__(Loop)
        vars(loop).update(vars(self))
        loop.kept, loop.serial = ([a for a in axes if a.extent > 1] for axes in (kept, serial))
        loop._substitute(mapping)
        return loop

    def rename(self, names: Mapping[Buffer, Buffer]) -> None:
        """Use other buffers. Every loop that reads them must, since loops share expressions."""
        for leaf in self.leaves:
            leaf.detail = names.get(leaf.detail, leaf.detail)
        self.target, self._alignments = names.get(self.target, self.target), {}
        self.reads = list(dict.fromkeys(names.get(buffer, buffer) for buffer in self.reads))

    def settled(self) -> Loop:
        """A rewritten reduction, which is a plain loop if nothing is left to combine."""
        self.lanes_kept |= not self.serial
        self.__dict__.pop("vectorised", None)
        return self

    def over(self, axes: Sequence[Axis]) -> Loop:
        """The same iterations in the same order, over `axes` that are cut wherever its own are."""
        remaining, mapping = iter(axes), {}
        parts: list[list[Axis]] = []
        for axis in self.axes:
            parts.append([])
            while count(parts[-1]) < axis.extent:
                parts[-1].append(next(remaining))
            mapping[axis] = flatten(parts[-1])
        kept = sum(map(len, parts[: len(self.kept)]))
        return self.rewritten(mapping, axes[:kept], axes[kept:])

    def _substitute(self, mapping: Mapping[Axis, Index]) -> None:
        self.now = {old: index.substitute(mapping) for old, index in self.now.items()}
        self.index, self._alignments = self.index.substitute(mapping), {}

    def _sums(self) -> list[Index]:
        return [part for index in (self.index, *self.now.values()) for part in index.sums()]

    def _remove_quotients(self) -> None:
        """Split axes in two wherever that saves a division."""
        while split := _useful_split((self.index, *self.now.values())):
            axis, inner = split
            parts = [Axis(axis.extent // inner), Axis(inner)]
            axes = self.kept if axis in self.kept else self.serial
            axes[axes.index(axis) : axes.index(axis) + 1] = parts
            self._substitute({axis: flatten(parts)})

    def _ends_in_unit_stride(self) -> bool:
        return bool(self.kept) and self.index.terms.get(self.kept[-1]) == 1

    def _follow_memory(self) -> None:
        """Order a reduction's axes as the largest thing that it reads is laid out."""
        loads = [(x.detail, self.now[x.index]) for x in self.leaves if x.op == "load" and x.index]
        order = [self.axes[dim] for dim in memory_order(self.axes, loads)]
        self.serial.sort(key=order.index)
        self.lanes_kept = order[-1] in self.kept

    def _merged(self, axes: list[Axis]) -> list[Axis]:
        """`axes`, with one in place of each run that every index treats as one."""
        if len(axes) < 2:
            return axes
        sums, runs = self._sums(), [[axes[0]]]
        for outer, inner in pairwise(axes):
            if all(x.terms.get(outer, 0) == x.terms.get(inner, 0) * inner.extent for x in sums):
                runs[-1].append(inner)
            else:
                runs.append([inner])
        merged = [run[0] if len(run) == 1 else Axis(count(run)) for run in runs]
        if len(merged) < len(axes):
            mapping = dict.fromkeys(axes, ZERO)
            mapping.update({run[-1]: counter(x) for run, x in zip(runs, merged, strict=True)})
            self._substitute(mapping)
        return merged


def count(axes: Iterable[Axis]) -> int:
    """The iterations of loops over `axes`."""
    return prod([axis.extent for axis in axes])


def leaves(roots: Iterable[Expr]) -> list[Expr]:
    """The loads and other uses of an index in some expressions."""
    pending, seen = list(roots), {}
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen[expr] = True
            pending += expr.args if expr.index is None else _looked_up(expr.index)
    return [expr for expr in seen if expr.index is not None]


def memory_order(axes: Sequence[Axis], loads: Iterable[tuple[Buffer, Index]]) -> list[int]:
    """The numbers of `axes`, outermost first, as they lie in the load that matters most.

    Between loads of one size, a slot that is being updated wins, since its layout is fixed. Then an
    unusual layout does, since something chose it on purpose.
    """
    best, order = (0, False, False), list(range(len(axes)))
    for buffer, index in loads:
        slopes = {dim: slope for dim, axis in enumerate(axes) if (slope := index.slope(axis))}
        ranked = sorted(slopes, key=lambda dim: -slopes[dim])
        merit = (count(axes[dim] for dim in slopes), buffer.updated, ranked != list(slopes))
        if merit > best:
            moved = dict(zip(slopes, ranked, strict=True))
            best, order = merit, [moved.get(dim, dim) for dim in range(len(axes))]
    return sorted(order, key=lambda dim: axes[dim].extent > 1)


def _looked_up(index: Index) -> list[Expr]:
    return [atom.expr for atom in index.nested() if isinstance(atom, Lookup)]


def _useful_split(indices: Iterable[Index]) -> tuple[Axis, int] | None:
    for quotient in (x for index in indices for x in index.nested() if isinstance(x, Quotient)):
        for axis, coefficient in quotient.index.terms.items():
            inner, left = divmod(quotient.divisor, abs(coefficient))
            splits = isinstance(axis, Axis) and not left and 1 < inner < axis.extent
            if splits and isinstance(axis, Axis) and axis.extent % inner == 0:
                return axis, inner
    return None


def _alignment(index: Index, axes: Sequence[Axis], size: int) -> int:
    best = parts = 1
    low, high = index.bounds()
    for axis in axes:
        parts *= axis.extent
        if index.terms.get(axis, 0) * parts != size:
            break
        high -= size // parts * axis.high
        if low >= 0 and high < size // parts:
            best = parts
    return best


class _Lanes:
    """Finds what varies along one axis of a loop, and whether vectors can hold it."""

    def __init__(self, loop: Loop, axis: Axis) -> None:
        self.loop, self.axis = loop, axis
        self.possible = True
        self.known: dict[Expr, bool] = {}

    def of_expr(self, expr: Expr) -> bool:
        if expr not in self.known:
            if expr.index is None:
                varies = True in [self.of_expr(arg) for arg in expr.args]
            else:
                varies = self.of_index(self.loop.now[expr.index])
            self.possible &= not (varies and expr.dtype == torch.int64 and expr.op in _BY_LANE)
            self.known[expr] = varies
        return self.known[expr]

    def of_index(self, index: Index) -> bool:
        for atom in index.nested():
            if (
                self.of_expr(atom.expr)
                if isinstance(atom, Lookup)
                else self.axis in atom.index.terms
            ):
                self.possible = False
        return self.axis in index.terms
