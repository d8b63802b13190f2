"""Gives each buffer its place in the arena, and finds where threads must wait for each other."""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from abele.backends.native.expressions import Buffer

ALIGNMENT = 64
_MOST_UNORDERED = 16


@dataclass(frozen=True)
class Use:
    """The memory that one step touches, and whether more than the first thread runs it."""

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    shared: bool
    in_place: Mapping[Buffer, Sequence[Buffer]]
    """For a buffer that it writes, those that it may overwrite if no later step reads them."""
    interleaved: bool = False
    """Whether the next step may start before it has finished."""


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def allocate(
    steps: Sequence[Use], start: int, placed: Iterable[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Offsets from `start` for the arena's buffers that are not `placed`, and where they end.

    Buffers that are never alive at once share memory. Each takes the smallest gap that holds it.
    """
    skipped = set(placed)
    touched = [
        [
            b
            for b in dict.fromkeys((*step.reads, *step.writes))
            if b.slot is None and b not in skipped
        ]
        for step in steps
    ]
    last_use = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    gaps, end, dead = _Gaps(start), start, list[Buffer]()
    for number, buffers in enumerate(touched):
        dead += (buffer for buffer in buffers if last_use[buffer] == number)
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            if spent := [old for old in steps[number].in_place.get(buffer, ()) if old in dead]:
                offsets[buffer] = offsets[spent[0]]
                dead.remove(spent[0])
            else:
                offsets[buffer] = gaps.take(aligned(buffer.bytes))
                end = max(end, gaps.top)
        while dead and not steps[number].interleaved:
            buffer = dead.pop()
            gaps.give(offsets[buffer], aligned(buffer.bytes))
    return offsets, end


class _Gaps:
    """Free memory: all from `top` on, and some ranges below it."""

    def __init__(self, top: int) -> None:
        self.top = top
        self._ranges: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [(end - begin, begin, end) for begin, end in self._ranges if end - begin >= size]
        if not fitting:
            self.top += size
            return self.top - size
        _, begin, end = min(fitting)
        self._ranges.remove((begin, end))
        if begin + size < end:
            insort(self._ranges, (begin + size, end))
        return begin

    def give(self, begin: int, size: int) -> None:
        end = begin + size
        for touching in [pair for pair in self._ranges if pair[1] == begin or pair[0] == end]:
            self._ranges.remove(touching)
            begin, end = min(begin, touching[0]), max(end, touching[1])
        if size and end == self.top:
            self.top = begin
        elif size:
            insort(self._ranges, (begin, end))


def barriers(steps: Sequence[Use], offsets: Mapping[Buffer, int]) -> list[bool]:
    """For each step, whether the team must meet before it. It always does before the first."""

    def overlap(some: Sequence[Buffer], others: Sequence[Buffer]) -> bool:
        return any(
            a is b
            if a.slot is not None or b.slot is not None
            else offsets[a] < offsets[b] + b.bytes and offsets[b] < offsets[a] + a.bytes
            for a in some
            for b in others
        )

    def conflict(early: Use, late: Use) -> bool:
        return (early.shared or late.shared) and (
            overlap(early.writes, [*late.reads, *late.writes]) or overlap(early.reads, late.writes)
        )

    needed: list[bool] = []
    since: list[Use] = []
    for step in steps:
        waits = not since or len(since) > _MOST_UNORDERED or any(conflict(x, step) for x in since)
        needed.append(waits)
        since = [step] if waits else [*since, step]
    return needed
