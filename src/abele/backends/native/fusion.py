"""Kernels: loops that run together, at one of three depths.

Loops with the same iterations share a body, and pass values in registers. Nests of those that
agree on a division into rows run one after another on each tile of rows, and pass values through
the first-level cache. A nest that follows a library call runs on each block of its result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from math import gcd, isqrt

from abele.backends.native.expressions import WIDE, Buffer
from abele.backends.native.loops import Loop, count
from abele.backends.native.tasks import Call, Check, Fallback, Task

_MOST_LOOPS = 32
_MANY_ROWS = 32
_SMALL_ROW = 4096
_SHARED_CALL = 200_000
"""The multiply-adds from which a library call is worth sharing among threads."""
_SHARED_LOOP = 150_000
"""The same for loops, in operations on one element."""
_LONG_SUM = 128
"""The terms from which a product is too slow for other replicas to wait through, and so is kept
apart from adding it to their accumulator."""


class Nest:
    """Loops that share one body."""

    def __init__(self, first: Loop) -> None:
        self.loops = [first]
        self.size = count(first.axes)
        self.cuts = first.cuts()
        self.leader = first
        """The loop whose axes say which are kept: a reduction, if there is one."""

    def accepts(self, loop: Loop) -> bool:
        leader = self.leader
        if count(loop.axes) != self.size or loop.vectorised != leader.vectorised:
            return False
        if loop.scatter or leader.scatter or not is_chain(self.cuts | loop.cuts()):
            return False
        if loop.serial and leader.serial:
            alike = count(loop.kept) == count(leader.kept) and loop.lanes_kept == leader.lanes_kept
        else:
            alike = not any(x.serial and x.lanes_kept for x in (loop, leader))
        return alike and all(
            buffer.size == self.size == x.alignment(buffer)
            and not (x.serial and x.target is buffer)
            for other in self.loops
            for buffer in hazards(loop, other)
            for x in (loop, other)
        )

    def add(self, loop: Loop) -> None:
        self.loops.append(loop)
        self.cuts |= loop.cuts()
        if loop.serial:
            self.leader = loop


class Kernel:
    """One step of a segment: nests, or another task, or a call with one nest as its epilogue."""

    def __init__(self, task: Task) -> None:
        self.head: Call | Check | Fallback | None = None
        self.nests: list[Nest] = []
        self.condition = task.condition if isinstance(task, Loop) else None
        """A loop that has one is alone in its kernel."""
        self.rows = 0
        """Any divisor of this count may be the number of tiles, as far as dependences go."""
        if isinstance(task, Loop):
            self.nests, self.rows = [Nest(task)], _most_rows(task)
        else:
            self.head = task

    @property
    def loops(self) -> list[Loop]:
        return [loop for nest in self.nests for loop in nest.loops]

    @property
    def tasks(self) -> list[Task]:
        return [self.head, *self.loops] if self.head else [*self.loops]

    @property
    def shared(self) -> bool:
        """Whether the whole team runs it, and not one thread."""
        return isinstance(self.head, Check) or self.load >= 1

    @property
    def load(self) -> float:
        """Its work, over the least that is worth sharing."""
        calls = self.head.work / _SHARED_CALL if isinstance(self.head, Call) else 0
        return calls + sum(map(_work, self.loops)) / _SHARED_LOOP

    def tile_counts(self, rows: int | None = None, extra: Iterable[set[int]] = ()) -> Iterator[int]:
        """The numbers of tiles that every nest can be cut into, smallest first."""
        cuts = set().union(*(nest.cuts for nest in self.nests), *extra)
        for tiles in divisors(rows or self.rows):
            if all(cut % tiles == 0 or tiles % cut == 0 for cut in cuts):
                yield tiles

    def in_place(self, tiles: int) -> dict[Buffer, list[Buffer]]:
        """For each result in the arena, the inputs that it could overwrite as it goes."""
        writers = Counter(buffer for task in self.tasks for buffer in task.writes)
        needed = {*writers, *(self.head.reads if self.head else ())}
        found = {}
        for number, nest in enumerate(self.nests):
            # What each reader must keep to: an earlier nest its tile, and this one its element.
            units = [*[tiles] * number, nest.size, *[0] * len(self.nests)]
            for loop in nest.loops:
                target = loop.target
                if target.slot is None and writers[target] == 1 and _fills_in_order(loop):
                    found[target] = [
                        buffer
                        for buffer in dict.fromkeys(b for x in nest.loops for b in x.reads)
                        if (buffer.size, buffer.bytes) == (target.size, target.bytes)
                        and buffer not in needed
                        and self._keeps_to(buffer, units)
                    ]
        return found

    def _keeps_to(self, buffer: Buffer, units: list[int]) -> bool:
        return all(
            unit and loop.alignment(buffer) % unit == 0
            for nest, unit in zip(self.nests, units, strict=False)
            for loop in nest.loops
            if buffer in loop.reads
        )

    def merge(self, loop: Loop) -> bool:
        """Add `loop` to the body of a nest, if it can run there."""
        if len(self.loops) >= _MOST_LOOPS:
            return False
        if self.head:
            return self._extend_epilogue(loop)
        rows = self._rows_with(loop)
        if len(self.nests) > 1 and not self._keeps_rows(loop, rows):
            return False
        for nest in reversed(self.nests):
            if nest.accepts(loop):
                nest.add(loop)
                self.rows = rows
                return True
            if any(hazards(loop, other) for other in nest.loops):
                break
        return False

    def append(self, loop: Loop) -> bool:
        """Add `loop` as a nest of its own, if that leaves enough rows."""
        if self.head or len(self.loops) >= _MOST_LOOPS:
            return False
        rows = self._rows_with(loop)
        if not self._keeps_rows(loop, rows):
            return False
        self.nests.append(Nest(loop))
        self.rows = rows
        return True

    def _rows_with(self, loop: Loop) -> int:
        limits = (
            x.alignment(buffer)
            for other in self.loops
            for buffer in hazards(loop, other)
            for x in (loop, other)
        )
        return gcd(self.rows, _most_rows(loop), *limits)

    def _keeps_rows(self, loop: Loop, rows: int) -> bool:
        tiles = max(self.tile_counts(rows, [loop.cuts()]))
        largest = max(count(loop.axes), *(nest.size for nest in self.nests))
        return tiles >= _MANY_ROWS or (tiles > 1 and largest <= tiles * _SMALL_ROW)

    def _extend_epilogue(self, loop: Loop) -> bool:
        call = self.head
        if not isinstance(call, Call) or not call.matrix or loop.serial or loop.scatter:
            return False
        result, columns = call.matrix.buffer, call.matrix.columns
        if call.work >= _LONG_SUM * result.size and any(b.contended for b in loop.reads):
            return False
        rows = result.size // columns
        fits = (
            columns > 1
            and count(loop.axes) == result.size
            and all(rows % cut == 0 for cut in loop.cuts() - {result.size})
            and hazards(loop, call) <= {result} - {loop.target}
            and (result not in loop.reads or loop.alignment(result) == result.size)
        )
        if fits and not self.nests:
            self.nests.append(Nest(loop))
        elif fits and self.nests[0].accepts(loop):
            self.nests[0].add(loop)
        else:
            return False
        return True


def hazards(first: Task, second: Task) -> set[Buffer]:
    """The buffers that both tasks touch and at least one writes."""
    ones, others = set(first.writes), set(second.writes)
    return ones & others | ones.intersection(second.reads) | others.intersection(first.reads)


def is_chain(cuts: set[int]) -> bool:
    """Whether one set of loops can be cut at all of `cuts`."""
    return all(larger % smaller == 0 for smaller, larger in pairwise(sorted(cuts)))


def _fills_in_order(loop: Loop) -> bool:
    size = loop.target.size
    return not (loop.serial or loop.scatter) and count(loop.axes) == size == loop.alignment(
        loop.target
    )


def _most_rows(loop: Loop) -> int:
    """How finely its iterations can be divided, short of breaking up the lanes of a reduction."""
    return count(loop.kept[:-1] if loop.serial and loop.lanes_kept else loop.kept)


def _work(loop: Loop) -> int:
    each = loop.expr.cost + 2 * len(loop.reads) + 2
    return count(loop.axes) * each * (1 + (loop.expr.dtype in WIDE) if loop.vectorised else 8)


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
