"""An arrangement of overlapping micro-batches, as the memory and tables that lanes.h walks."""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from abele.backends import Turn
from abele.backends.native.loading import pages
from abele.backends.native.memory import aligned
from abele.backends.native.overlap import Arrangement
from abele.backends.native.source import Source
from abele.ir import interface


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
        own = (arguments["slot"] == interface.ARENA) & (arguments["offset"] >= common)
        for number, copy in enumerate(copies[1:]):
            copy["offset"][own] += self._arenas.data_ptr() + number * size - common - arena
        self._times = np.zeros((interface.TIMED_UNITS, arrangement.stages, 2), dtype=interface.Span)
        syncs = pages(count * interface.SYNC_BYTES)
        lanes, gates = (interface.Lane * count)(*self._lanes()), self._gates()
        overlap = interface.Overlap(
            lanes=ctypes.addressof(lanes),
            gates=gates.ctypes.data,
            arguments=copies.ctypes.data,
            times=self._times.ctypes.data,
            syncs=syncs.data_ptr(),
            lane_count=count,
            argument_count=len(arguments),
            first_step=begin,
            step_count=len(gates),
            threads=threads,
            groups=arrangement.groups,
            stages=arrangement.stages,
            iterations=arrangement.iterations,
        )
        self._in_use = overlap, lanes, gates, copies, syncs
        self.address = ctypes.addressof(overlap)

    def turns(self) -> list[Turn]:
        """When the first units ran, the last time that they were profiled."""
        groups, stages = self.arrangement.groups, self.arrangement.stages
        found = []
        for unit, stage, backward in np.argwhere(self._times["begin"]).tolist():
            start, end = self._times[unit, stage, backward].tolist()
            lane = f"Stage {stage}" if stages > 1 else "Replicas"
            lane += f", group {unit % groups}" * (groups > 1)
            name = f"Micro-batch {unit // self._replicas}"
            name += f" of replica {unit % self._replicas}" * (self._replicas > 1)
            if stage < stages - 1:
                name += ": backward" if backward else ": forward"
            found.append(Turn(lane, name, start / 1e9, (end - start) / 1e9))
        return found

    def _lanes(self) -> Iterator[Any]:
        arrangement = self.arrangement
        pieces = list(pairwise(arrangement.bounds))
        count = arrangement.groups * arrangement.stages
        firsts = [self.threads * lane // count for lane in range(count + 1)]
        for lane, threads in enumerate(pairwise(firsts)):
            stage = lane % arrangement.stages
            backward = pieces[-1 - stage] if stage < arrangement.stages - 1 else (0, 0)
            yield interface.Lane(threads=threads, forward=pieces[stage], backward=backward)

    def _gates(self) -> np.ndarray:
        gates = np.zeros(self.arrangement.bounds[-1], dtype=interface.Gate)
        for before, distance, after, _ in self.arrangement.waits:
            needed = gates["own" if distance > 1 else "previous"]
            needed[before] = max(needed[before], after)
            gates["awaited"][after - 1] = True
        return gates
