"""Spells out loops and branches as the moves that `include/moves.h` makes."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from abele.ir import interface
from abele.ir.interface import Action
from abele.ir.program import Cut, Steps
from abele.ir.slots import Slot
from abele.passes.flow import PlannedBranch, PlannedLoop

_ADDITIONS = {
    torch.float32: Action.ADD_FLOAT,
    torch.float64: Action.ADD_DOUBLE,
    torch.float16: Action.ADD_HALF,
    torch.bfloat16: Action.ADD_BFLOAT,
}


def segments_within(cut: Cut) -> list[int] | None:
    """The segments of a loop or a branch, unless it is another kind of cut or holds one."""
    found = list(_flattened((cut,)))
    segments = [step for step in found if isinstance(step, int)]
    return segments if len(segments) == len(found) else None


def _flattened(steps: Steps) -> Iterator[int | Cut]:
    for step in steps:
        if isinstance(step, Cut) and isinstance(step.run, PlannedLoop):
            yield from _flattened(step.run.steps)
        elif isinstance(step, Cut) and isinstance(step.run, PlannedBranch):
            yield from _flattened((*step.run.then, *step.run.otherwise))
        else:
            yield step


class Moves:
    """Those of one program. `spans` has the steps of each segment."""

    def __init__(self, slots: Sequence[Slot], spans: Sequence[tuple[int, int]]) -> None:
        self._slots, self._spans = slots, spans
        self.table: list[Any] = []

    def add(self, cut: Cut) -> int:
        """Append the moves of a cut that has `segments_within`, and give the first one's number."""
        first = len(self.table)
        self._steps((cut,))
        self._move(Action.END)
        return first

    def _steps(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, int):
                self._move(Action.RUN, span=self._spans[step])
            elif isinstance(step.run, PlannedLoop):
                self._loop(step.run)
            elif isinstance(step.run, PlannedBranch):
                self._branch(step.run)

    def _loop(self, loop: PlannedLoop) -> None:
        trips, slots = loop.trips, loop.slots
        stacked = len(slots.wholes) - trips.summed
        for carried, initial in zip(slots.carried, slots.initial, strict=True):
            self._move(Action.COPY, carried, target=carried, source=initial)
        for whole in slots.wholes[0 if trips.conditional else stacked :]:
            self._move(Action.CLEAR, whole, target=whole)
        if trips.length <= 0:
            return
        span = (trips.length - 1, -1) if trips.reverse else (0, trips.length)
        self._move(Action.FIRST_TRIP, trip=slots.trip, span=span)
        start = len(self.table)
        for part, whole in zip(slots.slices, slots.scanned, strict=True):
            self._move(Action.TAKE, part, target=part, source=whole, trip=slots.trip)
        skip = None if loop.flag is None else self._move(Action.JUMP_UNLESS, source=loop.flag)
        self._steps(loop.steps)
        for number, (whole, part) in enumerate(zip(slots.wholes, slots.parts, strict=True)):
            dtype = self._slots[part].dtype
            action = Action.PUT if number < stacked else _ADDITIONS[dtype.to_real()]
            self._move(action, part, target=whole, source=part, trip=slots.trip)
        if skip is not None:
            skip.jump = len(self.table) + (not trips.reverse)
        self._move(Action.NEXT_TRIP, trip=slots.trip, span=span, jump=start)

    def _branch(self, branch: PlannedBranch) -> None:
        for slot in branch.cleared:
            self._move(Action.CLEAR, slot, target=slot)
        test = self._move(Action.JUMP_UNLESS, source=branch.flag)
        self._steps(branch.then)
        leave = self._move(Action.JUMP)
        test.jump = len(self.table)
        self._steps(branch.otherwise)
        leave.jump = len(self.table)

    def _move(self, action: Action, sized_like: int | None = None, **fields: Any) -> Any:
        if sized_like is not None:
            slot = self._slots[sized_like]
            fields["bytes"] = prod(slot.shape) * slot.dtype.itemsize
        self.table.append(interface.Move(action=action, **fields))
        return self.table[-1]
