"""A built program, bound to a frame."""

import time
from collections.abc import Sequence
from itertools import accumulate, count
from math import sqrt
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from abele.backends import Timing, Turn
from abele.backends.native.fallback import TorchCall
from abele.backends.native.kernels.library import THREAD_SCRATCH
from abele.backends.native.lanes import Lanes
from abele.backends.native.loading import Library, openmp, pages, return_freed_memory
from abele.backends.native.overlap import Planner
from abele.backends.native.source import ARENA, Flag, Source, Step
from abele.backends.native.tasks import Check, Fallback
from abele.base.signals import signals_deferred
from abele.errors import Fault
from abele.ir.frame import Frame
from abele.ir.program import Cut, Phase
from abele.ir.slots import Place

SLICE = 0.05
"""The seconds after which `run_iterations` returns, as in runtime.cpp."""

_BARRIER_LOAD = 0.05
"""An estimate of what each thread adds to a barrier, in the units of `Kernel.load`."""

_SCRATCH, _TIMINGS = 8, 9
"""Fields of runtime.cpp's Program that change."""


class _Stretch(NamedTuple):
    """Steps that native code runs in one call."""

    begin: int
    end: int
    threads: int


class NativeExecutable:
    """Runs `source`, as built into the library at `library_path`, on `frame`."""

    def __init__(self, source: Source, library_path: Path, frame: Frame) -> None:
        self._source, self._frame = source, frame
        self._library = Library(library_path, source.digest)
        self.arena_bytes = source.arena_bytes
        self._arena = pages(source.arena_bytes)
        self._scratch = pages(0)
        self._timings = np.zeros((len(source.steps), 2), dtype=np.int64)
        self._torch_calls = {
            number: TorchCall(step.task, self._arena, source.offsets, frame)
            for number, step in enumerate(source.steps)
            if isinstance(step.task, Fallback)
        }
        self.calls_python = bool(self._torch_calls)
        self._useful = _useful_threads(source.steps)
        self._version: int | None = None
        # A prologue's results serve every place, unless places have different state.
        self._begins = [
            span.begin if self._varies(span.begin, span.main) else span.main
            for span in source.spans
        ]
        self._parts = [
            self._split(begin, span.end)
            for begin, span in zip(self._begins, source.spans, strict=True)
        ]
        self._cuts = [x for phase in source.phases for x in phase.steps if isinstance(x, Cut)]
        self._sums = np.zeros(len(self._cuts), dtype=np.uint64)
        self._tables = self._make_tables()
        steps, arguments, phases, spans = (table.ctypes.data for table in self._tables)
        fields = [steps, arguments, frame.table.ctypes.data, phases, spans, len(source.phases)]
        fields += [
            frame.finished.ctypes.data,
            self._arena.data_ptr(),
            0,
            0,
            self._sums.ctypes.data,
            *(openmp() or (0, 0, 0)),
        ]
        self._program = np.array(fields, dtype=np.uint64)
        self._address = self._program.ctypes.data
        self._most_threads = 0
        self.lanes: Lanes | None = None
        """How micro-batches overlapped when last they ran, if they did."""
        self._overlappable = self._overlappable_segment()
        self._arranged_for = (1, 0)

    def run_segment(self, index: int, place: Place) -> None:
        """Run one segment at one place."""
        if self._version != self._frame.version:
            self._run_prologues()
        for part in self._parts[index]:
            if isinstance(part, _Stretch):
                self._run_stretch(part, place)
            else:
                self._run_torch(part, place)

    def run_iterations(self, stop: int) -> None:
        """Run iterations of a program without cuts, from `frame.finished` towards `stop`.

        It returns early, between two iterations, after about 50 ms.
        """
        if self._version != self._frame.version:
            self._run_prologues()
        if self._torch_calls:
            self._iterate_in_python(stop)
        elif self._overlappable is not None and (lanes := self._arranged(stop)):
            self._run_lanes(lanes, stop, len(self._source.phases))
        else:
            self._check(
                self._library.run_iterations(self._address, self._threads(self._useful), stop)
            )

    def run_through_cuts(self, stop: int) -> bool:
        """The same for a program with cuts, if native code can make them all. Say whether so."""
        sums = [found for cut in self._cuts if (found := cut.natively(self._frame))]
        if self._torch_calls or len(sums) < len(self._cuts):
            return False
        self._sums[:] = [each.address for each in sums]
        with signals_deferred():  # Python runs in the middle of an update when a peer is late.
            self.run_iterations(stop)
            for each in sums:
                each.raise_any_error()
        return True

    def overlap_first_phase(self) -> bool:
        """Run the next iteration's first phase, if its micro-batches overlap. Say whether so."""
        lanes = self._arranged(1)
        if lanes is not None:
            if self._version != self._frame.version:
                self._run_prologues()
            self._run_lanes(lanes, self._frame.finished.item() + 1, 1)
        return lanes is not None

    def turns(self) -> list[Turn]:
        """A timeline of the latest micro-batches that overlapped while profiling was on."""
        return self.lanes.turns() if self.lanes else []

    def set_profiling(self, enabled: bool) -> None:
        """Start timing each kernel from zero, or stop. While it is on, threads meet after each."""
        if enabled:
            self._timings[:] = 0
        self._program[_TIMINGS] = self._timings.ctypes.data if enabled else 0

    def profile(self) -> list[Timing]:
        """Each kernel that ran while profiling was on, in the program's order."""
        return [
            Timing(step.name, step.scope, nanoseconds / 1e9, calls)
            for step, (nanoseconds, calls) in zip(
                self._source.steps, self._timings.tolist(), strict=True
            )
            if calls
        ]

    def _overlappable_segment(self) -> int | None:
        """The first phase's segment, if that is all of it, needs no Python, and has parts."""
        phase = self._source.phases[0]
        index = phase.steps[0] if len(phase.steps) == 1 else None
        if not isinstance(index, int) or [type(part) for part in self._parts[index]] != [_Stretch]:
            return None
        staged = any(step.stage for step in self._source.steps)
        return index if (staged or phase.replicas > 1) and openmp() else None

    def _arranged(self, iterations: int) -> Lanes | None:
        source, index, threads = self._source, self._overlappable, torch.get_num_threads()
        if index is not None and self._arranged_for != (threads, iterations):
            begin, span = self._begins[index], source.spans[index]
            planner = Planner(source.program, index, source.steps[begin : span.end])
            arrangement = planner.choose(threads, iterations)
            common = source.lasting_bytes if begin == span.main else 0
            memory = self._tables[1], self._arena.data_ptr(), common
            self.lanes = (
                Lanes(arrangement, threads, source, begin, *memory) if arrangement else None
            )
            self.arena_bytes = source.arena_bytes + (self.lanes.arena_bytes if self.lanes else 0)
            self._arranged_for = threads, iterations
        return self.lanes

    def _run_lanes(self, lanes: Lanes, stop: int, phases: int) -> None:
        self._threads(lanes.threads)
        first = self._frame.finished.item()
        self._check(self._library.run_lanes(self._address, lanes.address, first, stop, phases))

    def _varies(self, begin: int, end: int) -> bool:
        slots = {slot for step in self._source.steps[begin:end] for slot, _ in step.arguments}
        return any(any(self._frame.slots[slot].steps) for slot in slots - {ARENA})

    def _stretch(self, begin: int, end: int) -> _Stretch:
        return _Stretch(begin, end, _useful_threads(self._source.steps[begin:end]))

    def _split(self, begin: int, end: int) -> list[_Stretch | int]:
        """Some steps as stretches, and the numbers of the steps between them that PyTorch runs."""
        parts: list[_Stretch | int] = []
        for number in [*(n for n in range(begin, end) if n in self._torch_calls), end]:
            if begin < number:
                parts.append(self._stretch(begin, number))
            parts.append(number)
            begin = number + 1
        return parts[:-1]

    def _make_tables(self) -> list[np.ndarray]:
        """Rows of the structures Step, Argument, Phase and Span of runtime.cpp."""
        source = self._source
        starts = accumulate((len(step.arguments) for step in source.steps), initial=0)
        steps = [
            (s.function, s.flags, n, len(s.arguments))
            for s, n in zip(source.steps, starts, strict=False)
        ]
        arguments = [argument for step in source.steps for argument in step.arguments]
        phases, spans, cuts = [], list[tuple[int, int]](), count()
        for phase in source.phases:
            phases.append((phase.micro_batches, phase.replicas, len(spans), len(phase.steps)))
            spans += [
                (self._begins[x], source.spans[x].end) if isinstance(x, int) else (-1, next(cuts))
                for x in phase.steps
            ]
        return [np.array(rows, dtype=np.int64) for rows in (steps, arguments, phases, spans)]

    def _threads(self, useful: int) -> int:
        threads = min(useful, torch.get_num_threads()) if useful > 1 and openmp() else 1
        if threads > self._most_threads:
            self._scratch = pages(threads * THREAD_SCRATCH * torch.float32.itemsize)
            self._program[_SCRATCH], self._most_threads = self._scratch.data_ptr(), threads
        return threads

    def _run_prologues(self) -> None:
        if self._version is None:
            return_freed_memory()
        version = self._frame.version
        for begin, span in zip(self._begins, self._source.spans, strict=True):
            if span.begin < begin:
                self._run_stretch(self._stretch(span.begin, begin), Place(0, 0, 0))
        self._version = version

    def _run_stretch(self, stretch: _Stretch, place: Place) -> None:
        threads = self._threads(stretch.threads)
        self._check(
            self._library.run_steps(self._address, threads, stretch.begin, stretch.end, *place)
        )

    def _run_torch(self, number: int, place: Place) -> None:
        start = time.perf_counter_ns()
        self._torch_calls[number](place)
        if self._program[_TIMINGS]:
            self._timings[number] += (time.perf_counter_ns() - start, 1)

    def _iterate_in_python(self, stop: int) -> None:
        finished, deadline = self._frame.finished, time.monotonic() + SLICE
        first, *rest = self._source.phases
        for iteration in range(int(finished[0]), stop):
            self._run_phase(first, iteration)
            if rest:
                with signals_deferred():
                    for phase in rest:
                        self._run_phase(phase, iteration)
            finished[0] = iteration + 1
            if time.monotonic() > deadline:
                break

    def _run_phase(self, phase: Phase, iteration: int) -> None:
        for micro_batch in range(phase.micro_batches):
            for index in (step for step in phase.steps if isinstance(step, int)):
                for replica in range(phase.replicas):
                    self.run_segment(index, Place(iteration, micro_batch, replica))

    def _check(self, failed: int) -> None:
        if failed >= 0 and isinstance(task := self._source.steps[failed].task, Check):
            raise Fault(task.message)


def _useful_threads(steps: Sequence[Step]) -> int:
    """The size of team at which one more thread would cost more at barriers than it saves."""
    load = sum(step.load for step in steps if step.flags & Flag.SHARED)
    barriers = sum(bool(step.flags & Flag.BARRIER) for step in steps)
    return max(2, round(sqrt(load / (max(barriers, 1) * _BARRIER_LOAD)))) if load else 1
