"""Decides whether a program's micro-batches should overlap, and on which threads.

A *unit* is one micro-batch of one replica, and units are numbered in the order in which they would
run in turn. Overlapping changes no kernel. Each unit in flight has an arena of its own, and waits
before it touches a slot until the unit before has finished with it. So every accumulator, buffer
and counter sees the same changes in the same order.

Units are dealt out to *groups* of threads. In a group, each stage of a pipeline has a *lane*, which
alternates between the forward *piece* of one unit and the backward piece of an earlier one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, log2, prod
from typing import NamedTuple

from abele.backends.native.source import Step
from abele.ir.interface import Flag
from abele.ir.program import Program
from abele.ir.slots import Role

LEAST_GAIN = 1.0
"""The estimated speed-up, over units in turn on all the threads, from which they overlap."""

# Times are in the units of `Step.load`.
_STEP = 0.05
"""What any step takes, besides its work."""
_BARRIER = 0.1
"""What a barrier takes, for each doubling of the threads."""
_SPLIT = 0.15
"""The share of a kernel's work that is added by each doubling, as data moves between cores."""
_HAND_OVER = 2.0
"""What it takes to wait for another lane, and to fetch what that wrote."""
_BYTE = 5e-5
"""What it takes to change a byte that another core changed last."""
_ROUND = 25_000
"""About how long independent iterations overlap before Python gets to see signals."""


class Wait(NamedTuple):
    """Step `before` starts once the unit `distance` earlier has done the steps below `after`."""

    before: int
    distance: int
    after: int
    bytes: int
    """The size of the slot that they both use."""


@dataclass(frozen=True)
class Arrangement:
    """Lanes for the steps of one segment, which are numbered from zero here."""

    groups: int
    bounds: Sequence[int]
    """The ends of the pieces: each stage's forward pass, then the backward passes in reverse.

    The first is zero. The last stage's two passes are one piece.
    """
    waits: Sequence[Wait]
    iterations: int
    """How many iterations overlap. Only those that leave no state behind can."""

    @property
    def stages(self) -> int:
        return len(self.bounds) // 2

    def piece_of(self, step: int) -> int:
        return sum(bound <= step for bound in self.bounds) - 1

    def can_run(self) -> bool:
        """Whether no unit waits for a piece that its lane puts after the one that is waiting."""

        def tick(step: int) -> int:
            # A group's unit k runs this piece at the time 2k + tick.
            piece = self.piece_of(step)
            return piece + (piece >= self.stages)

        return all(
            tick(wait.after - 1) - tick(wait.before) <= 2 * (wait.distance // self.groups)
            for wait in self.waits
        )


class Planner:
    """Weighs the ways to run `steps`, the one segment of a program's first phase."""

    def __init__(self, program: Program, segment: int, steps: Sequence[Step]) -> None:
        self._program, self._steps = program, steps
        self._phase = program.phases[0]
        self._written = set(program.segments[segment].writes)
        state = any(program.slots[slot].role is Role.STATE for slot in self._written)
        self._independent = len(program.phases) == 1 and not state
        self._waits = sorted(self._find_waits())
        self._pipeline = _bounds(steps)

    def choose(self, threads: int, iterations: int) -> Arrangement | None:
        """The quickest arrangement for a call, unless it is to run the units in turn."""
        if not self._independent:
            iterations = 1
        each = self._phase.micro_batches * self._phase.replicas
        in_turn = min(self._clock(2**n)[-1] for n in range(threads.bit_length()))
        in_turn = min(in_turn, self._clock(threads)[-1])
        iterations = min(iterations, max(ceil(_ROUND / (each * in_turn)), 4 * len(self._pipeline)))
        units = each * iterations
        timed = [
            (self._time(arrangement, threads, units), arrangement)
            for arrangement in self._candidates(threads, iterations)
            if units > 1 and arrangement.can_run()
        ]
        if not timed:
            return None
        time, best = min(timed, key=lambda pair: pair[0])
        return best if units * in_turn > LEAST_GAIN * time else None

    def _candidates(self, threads: int, iterations: int) -> Iterator[Arrangement]:
        for bounds in dict.fromkeys([self._pipeline, (0, len(self._steps))]):
            stages = len(bounds) // 2
            for groups in range(1, min(self._phase.replicas, threads // stages) + 1):
                if groups * stages > 1:
                    yield Arrangement(groups, bounds, self._waits, iterations)

    def _find_waits(self) -> Iterator[Wait]:
        uses: dict[int, list[int]] = {}
        for number, step in enumerate(self._steps):
            for index in self._written.intersection(index for index, _ in step.arguments):
                uses.setdefault(index, []).append(number)
        phase = self._phase
        for index, numbers in uses.items():
            slot = self._program.slots[index]
            by_iteration, by_micro_batch, by_replica = slot.steps
            distance = phase.replicas if by_replica else 1
            reused = (phase.micro_batches > 1 and not by_micro_batch) or (
                self._independent and not by_iteration
            )
            if reused or distance < phase.replicas:
                size = prod(slot.shape) * slot.dtype.itemsize
                yield Wait(numbers[0], distance, numbers[-1] + 1, size)

    def _clock(self, threads: int, groups: int = 1) -> list[float]:
        """When each step of a unit would start on a team of this size, and when the last ends."""
        doublings = log2(threads)

        def time(step: Step) -> float:
            share = (1 + _SPLIT * doublings) / threads if step.flags & Flag.SHARED else 1
            barrier = _BARRIER * doublings if step.flags & Flag.BARRIER else 0
            return _STEP + step.load * share + barrier

        times = list(map(time, self._steps))
        for wait in self._waits:
            if wait.distance % groups:
                times[wait.before] += _BYTE * wait.bytes / threads
        return list(accumulate(times, initial=0.0))

    def _time(self, arrangement: Arrangement, threads: int, units: int) -> float:
        groups, stages = arrangement.groups, arrangement.stages
        clock = self._clock(threads // (groups * stages), groups)
        pieces = [clock[b] - clock[a] + _HAND_OVER for a, b in pairwise(arrangement.bounds)]
        lanes = [pieces[s] + pieces[-1 - s] * (s < stages - 1) for s in range(stages)]
        # Units cannot follow each other more closely than the longest use of a slot allows.
        lag = max(((clock[w.after] - clock[w.before]) / w.distance for w in self._waits), default=0)
        lag += _HAND_OVER
        rounds, last = divmod(units - 1, groups)
        return sum(pieces) + rounds * max(*lanes, groups * lag) + last * lag


def _bounds(steps: Sequence[Step]) -> tuple[int, ...]:
    """The cut into pieces that leaves the most work in the stage that it was given.

    Fusion moves some steps out of their stage's stretch. Any cut gives the right results.
    """
    stages = sorted({step.stage for step in steps if step.stage is not None})
    if len(stages) < 2:
        return 0, len(steps)
    labels = stages + stages[-2::-1]
    # For each piece, the best cut so far that has reached it: its score, and where pieces start.
    best = [(0.0, (0,) * (piece + 1)) for piece in range(len(labels))]
    for number, step in enumerate(steps):
        for piece, label in enumerate(labels):
            score, starts = best[piece]
            best[piece] = score + (_STEP + step.load) * (step.stage == label), starts
        for piece in range(1, len(labels)):
            score, starts = best[piece - 1]
            if score >= best[piece][0]:
                best[piece] = score, (*starts, number + 1)
    return *best[-1][1], len(steps)
