"""An arrangement of overlapping micro-batches, as the memory and tables that lanes.h walks."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from abele.backends import Turn
from abele.backends.native.loading import pages
from abele.backends.native.memory import aligned
from abele.backends.native.overlap import Arrangement
from abele.backends.native.source import ARENA, Source

_SYNC_BYTES = 1024
"""The room for a lane's `Sync`, and the units whose turns are timed, as in lanes.h."""
_TIMED_UNITS = 64


class Lanes:
    """`arrangement` on `threads` threads, for the steps from `begin` on.

    `arguments` is the program's table of them, with offsets from the address `arena`. The first
    `common` bytes there are only read, and serve every unit.
    """

    def __init__(
        self,
        arrangement: Arrangement,
        threads: int,
        source: Source,
        begin: int,
        arguments: np.ndarray,
        arena: int,
        common: int,
    ) -> None:
        self.arrangement, self.threads = arrangement, threads
        self._replicas = source.phases[0].replicas
        count, size = arrangement.groups * arrangement.stages, aligned(source.arena_bytes - common)
        self._arenas = pages((count - 1) * size)
        self.arena_bytes = self._arenas.numel()
        """The working memory of all the units in flight but one."""
        copies = np.repeat(arguments[None], count, 0)
        own = (arguments[:, 0] == ARENA) & (arguments[:, 1] >= common)
        for number, copy in enumerate(copies[1:]):
            copy[own, 1] += self._arenas.data_ptr() + number * size - common - arena
        self._times = np.zeros((_TIMED_UNITS, arrangement.stages, 2, 2), dtype=np.int64)
        self._syncs = pages(count * _SYNC_BYTES)
        self._tables = [np.array(list(self._lanes()), np.int64), self._gates(), copies, self._times]
        fields = [table.ctypes.data for table in self._tables]
        fields += [self._syncs.data_ptr(), len(arguments), begin, arrangement.bounds[-1], threads]
        fields += [arrangement.groups, arrangement.stages, arrangement.iterations]
        self._overlap = np.array(fields, dtype=np.uint64)
        self.address: int = self._overlap.ctypes.data

    def turns(self) -> list[Turn]:
        """When the first units ran, the last time that they were profiled."""
        groups, stages = self.arrangement.groups, self.arrangement.stages
        found = []
        for unit, stage, backward in np.argwhere(self._times[..., 0]).tolist():
            start, end = self._times[unit, stage, backward].tolist()
            lane = f"Stage {stage}" if stages > 1 else "Replicas"
            lane += f", group {unit % groups}" * (groups > 1)
            name = f"Micro-batch {unit // self._replicas}"
            name += f" of replica {unit % self._replicas}" * (self._replicas > 1)
            if stage < stages - 1:
                name += ": backward" if backward else ": forward"
            found.append(Turn(lane, name, start / 1e9, (end - start) / 1e9))
        return found

    def _lanes(self) -> Iterator[tuple[int, ...]]:
        arrangement = self.arrangement
        pieces = list(pairwise(arrangement.bounds))
        count = arrangement.groups * arrangement.stages
        firsts = [self.threads * lane // count for lane in range(count + 1)]
        for lane, threads in enumerate(pairwise(firsts)):
            stage = lane % arrangement.stages
            backward = pieces[-1 - stage] if stage < arrangement.stages - 1 else (0, 0)
            yield *threads, *pieces[stage], *backward

    def _gates(self) -> np.ndarray:
        gates = np.zeros((self.arrangement.bounds[-1], 3), dtype=np.int64)
        for before, distance, after, _ in self.arrangement.waits:
            column = int(distance > 1)
            gates[before, column] = max(gates[before, column], after)
            gates[after - 1, 2] = True
        return gates
