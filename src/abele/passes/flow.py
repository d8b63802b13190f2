"""The cuts that run a loop or a branch: nodes that hold graphs of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, fx

from abele.ir.frame import Frame
from abele.ir.graph import calls, has_effect, inputs, outputs, stand_in, value
from abele.ir.program import Cut, Steps
from abele.ir.slots import Place
from abele.passes.segments import CutTarget, Planner

RunSteps = Callable[[Steps, Sequence[Place]], None]


class Trips(NamedTuple):
    """How often a loop runs, and how many values it has of each kind."""

    length: int
    carried: int
    scanned: int
    conditional: bool = False
    """Whether to skip the trips for which a flag is false. That is the first carried value or, in
    the backward pass of such a loop, the first scanned one."""
    summed: int = 0
    reverse: bool = False


class Loop(CutTarget):
    """Runs `body` once for each trip.

    The node takes the carried values, the scanned stacks and what else the body reads. The body
    takes the index and the same, with one slice of each stack. It returns the new carried values,
    then values to stack, then values to sum; the node returns all three kinds.
    """

    def __init__(self, body: fx.Graph, trips: Trips) -> None:
        super().__init__("loop")
        self.body, self.trips = body, trips
        self.effect = any(map(has_effect, calls(body)))
        results = [value(node) for node in outputs(body)]
        stacked = range(trips.carried, len(results) - trips.summed)
        self.like = [
            stand_in((trips.length, *x.shape), x.dtype) if i in stacked else x
            for i, x in enumerate(results)
        ]

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        kept, own = self.trips.carried, self.trips.carried + self.trips.scanned
        arguments = inputs(self.body)
        index = planner.scratch(value(arguments[0]))
        slices = [planner.scratch(value(node)) for node in arguments[1 + kept : 1 + own]]
        parts = [planner.scratch(value(node)) for node in outputs(self.body)[kept:]]
        carried = writes[:kept]
        slots = _Slots(index, reads[:kept], carried, reads[kept:own], slices, parts, writes[kept:])
        reads = [index, *carried, *slices, *reads[own:]]
        steps = planner.steps(self.body, reads, [*carried, *parts])
        return Cut("loop", PlannedLoop(self.trips, slots, steps))


class _Slots(NamedTuple):
    trip: int
    initial: Sequence[int]
    carried: Sequence[int]
    scanned: Sequence[int]
    slices: Sequence[int]
    parts: Sequence[int]
    wholes: Sequence[int]


@dataclass(frozen=True)
class PlannedLoop:
    trips: Trips
    slots: _Slots
    steps: Steps

    @property
    def flag(self) -> int | None:
        """The slot that says whether to make a trip, if one does."""
        flags = self.slots.slices if self.trips.reverse else self.slots.carried
        return flags[0] if self.trips.conditional else None

    def __call__(self, frame: Frame, places: Sequence[Place], run: RunSteps) -> None:
        trips, travellers = self.trips, [_Traveller(self, frame, place) for place in places]
        for index in reversed(range(trips.length)) if trips.reverse else range(trips.length):
            going = [traveller for traveller in travellers if traveller.start(index)]
            if going:
                run(self.steps, [traveller.place for traveller in going])
            elif not trips.reverse:
                break
            for traveller in going:
                traveller.finish(index)


class _Traveller:
    """One replica's way through a loop."""

    def __init__(self, loop: PlannedLoop, frame: Frame, place: Place) -> None:
        def pairs(*sides: Sequence[int]) -> list[list[Tensor]]:
            return [[frame.piece(slot, place) for slot in row] for row in zip(*sides, strict=True)]

        self.place, trips, slots = place, loop.trips, loop.slots
        self._index = frame.piece(slots.trip, place)
        self._scans = pairs(slots.slices, slots.scanned)
        results = pairs(slots.wholes, slots.parts)
        stacked = len(results) - trips.summed
        self._stacks, self._sums = results[:stacked], results[stacked:]
        self._flag = None if loop.flag is None else frame.piece(loop.flag, place)
        for carried, initial in pairs(slots.carried, slots.initial):
            carried.copy_(initial)
        for whole, _ in results:
            whole.zero_()

    def start(self, index: int) -> bool:
        """Set out a trip's arguments, and say whether it is to be made."""
        self._index.fill_(index)
        for part, whole in self._scans:
            part.copy_(whole[index])
        return self._flag is None or bool(self._flag)

    def finish(self, index: int) -> None:
        for whole, part in self._stacks:
            whole[index].copy_(part)
        for total, part in self._sums:
            total.add_(part)


class Branch(CutTarget):
    """Runs the first of two graphs where a flag is true and the second elsewhere.

    The node takes the flag, then each graph's arguments. If `joined` it returns the results of the
    graph that ran; otherwise those of both, with zeros for the other's.
    """

    def __init__(self, sides: Sequence[fx.Graph], joined: bool) -> None:
        super().__init__("branch")
        self.sides, self.joined = sides, joined
        self.effect = any(has_effect(node) for side in sides for node in calls(side))
        self.like = [value(node) for side in sides[: 2 - joined] for node in outputs(side)]

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        first, second = self.sides
        taken, given = 1 + len(inputs(first)), len(outputs(first))
        then = planner.steps(first, reads[1:taken], writes[:given])
        otherwise = planner.steps(second, reads[taken:], writes if self.joined else writes[given:])
        return Cut(
            "branch", PlannedBranch(reads[0], then, otherwise, () if self.joined else writes)
        )


@dataclass(frozen=True)
class PlannedBranch:
    flag: int
    then: Steps
    otherwise: Steps
    cleared: Sequence[int]

    def __call__(self, frame: Frame, places: Sequence[Place], run: RunSteps) -> None:
        flags = [bool(frame.piece(self.flag, place)) for place in places]
        for place in places:
            for slot in self.cleared:
                frame.piece(slot, place).zero_()
        for steps, wanted in ((self.then, True), (self.otherwise, False)):
            chosen = [p for p, flag in zip(places, flags, strict=True) if flag == wanted]
            if chosen:
                run(steps, chosen)
