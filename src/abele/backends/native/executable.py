"""A built program, bound to a frame."""

import ctypes
import time
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abele.backends import Executable, Timing, Turn
from abele.backends.native.fallback import TorchCall
from abele.backends.native.lanes import Lanes
from abele.backends.native.loading import Library, most_threads, pages, torch_threads
from abele.backends.native.moves import Moves, segments_within
from abele.backends.native.overlap import Planner
from abele.backends.native.source import Source, Step
from abele.backends.native.tasks import Check, Fallback
from abele.base import system
from abele.base.signals import signals_deferred
from abele.errors import Fault
from abele.ir import interface
from abele.ir.frame import Frame
from abele.ir.interface import ARENA
from abele.ir.program import Cut
from abele.ir.slots import Place


class _Stretch(NamedTuple):
    """Steps that native code runs in one call."""

    begin: int
    end: int
    threads: int


class _Flow(NamedTuple):
    """A loop or a branch that native code runs."""

    first_move: int
    threads: int


class NativeExecutable(Executable):
    """Runs `source`, as built into the library at `library_path`, on `frame`."""

    slice = interface.SLICE

    def __init__(
        self, source: Source, library_path: Path, frame: Frame, arena: Tensor | None = None
    ) -> None:
        self._source, self._frame = source, frame
        self._library = Library(library_path, source.digest)
        self.arena_bytes = source.arena_bytes
        self._arena = pages(source.arena_bytes) if arena is None else arena
        self._scratch = self._pool = pages(0)
        self._timings = np.zeros(len(source.steps), dtype=interface.Timing)
        self._profiling = False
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
        self._spans = [(x, span.end) for x, span in zip(self._begins, source.spans, strict=True)]
        self._parts = [self._split(*span) for span in self._spans]
        self._moves, self._pause = Moves(frame.slots, self._spans), interface.Pause()
        cuts = [x for phase in source.phases for x in phase.steps if isinstance(x, Cut)]
        self._flows = {id(cut): flow for cut in cuts if (flow := self._flow(cut))}
        self._cuts = [cut for cut in cuts if id(cut) not in self._flows]
        self._sums = np.zeros(len(self._cuts), dtype=np.uint64)
        self._arguments = np.array(
            [argument for step in source.steps for argument in step.arguments], interface.Argument
        )
        steps, phases, spans, moves = self._tables = self._make_tables()
        self._program = interface.Program(
            steps=ctypes.addressof(steps),
            arguments=self._arguments.ctypes.data,
            slots=frame.table.ctypes.data,
            phases=ctypes.addressof(phases),
            spans=ctypes.addressof(spans),
            moves=ctypes.addressof(moves),
            pause=ctypes.addressof(self._pause),
            phase_count=len(phases),
            finished=frame.finished.ctypes.data,
            arena=self._arena.data_ptr(),
            sums=self._sums.ctypes.data,
            **torch_threads(),
        )
        self._address = ctypes.addressof(self._program)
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

    def run_cut(self, cut: Cut, places: Sequence[Place]) -> bool:
        """Run a loop or a branch at some places, unless a part of it needs Python."""
        if (flow := self._flows.get(id(cut))) is None:
            return False
        if self._version != self._frame.version:
            self._run_prologues()
        run = partial(self._library.run_moves, self._address, self._threads(flow.threads))
        for place in places:
            status = run(flow.first_move, *place)
            while status == interface.PAUSED:
                status = run(self._pause.move, *place)
            self._raise_fault(status)
        return True

    def run_iterations(self, stop: int) -> bool:
        """Run iterations towards `stop` for about a `slice`, unless a step or cut needs Python."""
        if self.calls_python:
            return False
        if not self._cuts:
            self.iterate(stop)
            return True
        if self._flows:  # A signal must be able to end a loop.
            return False
        sums = [found for cut in self._cuts if (found := cut.natively(self._frame))]
        if len(sums) < len(self._cuts):
            return False
        self._sums[:] = [each.address for each in sums]
        with signals_deferred():  # Python runs in the middle of an update when a peer is late.
            self.iterate(stop)
            for each in sums:
                each.raise_any_error()
        return True

    def _raise_fault(self, status: int) -> None:
        """Raise the `Fault` that a status from native code stands for, if any."""
        if status >= 0 and isinstance(task := self._source.steps[status].task, Check):
            raise Fault(task.message)

    def run_first_phase(self) -> bool:
        """Run the next iteration's first phase, if its micro-batches overlap. Say whether so."""
        if self._overlappable is None:
            return False
        lanes = self._arranged(1)
        if lanes is not None:
            if self._version != self._frame.version:
                self._run_prologues()
            self._run_lanes(lanes, self._frame.finished.item() + 1, 1)
        return lanes is not None

    def resources(self) -> tuple[str, int, int]:
        """The code's instruction set, the most threads that it asks for, and those that come."""
        asked = self._threads(torch.get_num_threads())
        return self._library.instruction_set, asked, self._library.team_size(self._address, asked)

    def turns(self) -> list[Turn]:
        """A timeline of the latest micro-batches that overlapped while profiling was on."""
        return self.lanes.turns() if self.lanes else []

    def set_profiling(self, enabled: bool) -> None:
        """Start timing each kernel from zero, or stop. While it is on, threads meet after each."""
        if enabled:
            self._timings[:] = 0
        self._program.timings = self._timings.ctypes.data if enabled else None
        self._profiling = enabled

    def profile(self) -> list[Timing]:
        """Each kernel that ran while profiling was on, in the program's order."""
        return [
            Timing(step.name, step.scope, nanoseconds / 1e9, calls)
            for step, (nanoseconds, calls) in zip(
                self._source.steps, self._timings.tolist(), strict=True
            )
            if calls
        ]

    def iterate(self, stop: int) -> None:
        """`run_iterations`, for a caller who knows that no step or cut needs Python."""
        if self._version != self._frame.version:
            self._run_prologues()
        if self._overlappable is not None and (lanes := self._arranged(stop)):
            self._run_lanes(lanes, stop, len(self._source.phases))
            return
        threads = self._threads(self._useful)
        status = self._library.run_iterations(self._address, threads, stop)
        while status == interface.PAUSED:
            status = self._library.resume(self._address, threads)
        if status >= 0:
            self._raise_fault(status)

    def _flow(self, cut: Cut) -> _Flow | None:
        segments = segments_within(cut)
        if segments is None:
            return None
        numbers = [number for index in segments for number in range(*self._spans[index])]
        if not self._torch_calls.keys().isdisjoint(numbers):
            return None
        steps = [self._source.steps[number] for number in numbers]
        return _Flow(self._moves.add(cut), _useful_threads(steps))

    def _overlappable_segment(self) -> int | None:
        """The first phase's segment, if that is all of it, needs no Python, and has parts."""
        phase = self._source.phases[0]
        index = phase.steps[0] if len(phase.steps) == 1 else None
        if not isinstance(index, int) or [type(part) for part in self._parts[index]] != [_Stretch]:
            return None
        staged = any(step.stage for step in self._source.steps)
        return index if staged or phase.replicas > 1 else None

    def _arranged(self, iterations: int) -> Lanes | None:
        source, index, threads = self._source, self._overlappable, most_threads()
        if index is not None and self._arranged_for != (threads, iterations):
            begin, span = self._begins[index], source.spans[index]
            planner = Planner(source.program, index, source.steps[begin : span.end])
            arrangement = planner.choose(threads, iterations)
            common = source.lasting_bytes if begin == span.main else 0
            memory = self._arguments, self._arena.data_ptr(), common
            self.lanes = (
                Lanes(arrangement, threads, source, begin, *memory) if arrangement else None
            )
            self.arena_bytes = source.arena_bytes + (self.lanes.arena_bytes if self.lanes else 0)
            self._arranged_for = threads, iterations
        return self.lanes

    def _run_lanes(self, lanes: Lanes, stop: int, phases: int) -> None:
        self._threads(lanes.threads)
        first = self._frame.finished.item()
        self._raise_fault(
            self._library.run_lanes(self._address, lanes.address, first, stop, phases)
        )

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

    def _make_tables(self) -> list[Any]:
        """The arrays of steps, phases, spans and moves that `interface.Program` points to."""
        source = self._source
        starts = accumulate((len(step.arguments) for step in source.steps), initial=0)
        steps = [
            interface.Step(
                function=s.function,
                flags=s.flags,
                threads=s.threads,
                meeting=s.meeting,
                first_argument=n,
                argument_count=len(s.arguments),
                bands=interface.Bands(**s.bands._asdict()),
            )
            for s, n in zip(source.steps, starts, strict=False)
        ]
        phases, spans, cuts = [], list[tuple[int, int]](), count()
        for phase in source.phases:
            phases.append(
                interface.Phase(
                    micro_batches=phase.micro_batches,
                    replicas=phase.replicas,
                    first_span=len(spans),
                    span_count=len(phase.steps),
                )
            )
            for step in phase.steps:
                if isinstance(step, int):
                    spans.append(self._spans[step])
                elif flow := self._flows.get(id(step)):
                    spans.append((interface.MOVES, flow.first_move))
                else:
                    spans.append((interface.SUM, next(cuts)))
        structures = interface.Step, interface.Phase, interface.Span, interface.Move
        tables: Any = zip(structures, (steps, phases, spans, self._moves.table), strict=True)
        return [(structure * len(rows))(*rows) for structure, rows in tables]

    def _threads(self, useful: int) -> int:
        threads = min(useful, most_threads()) if useful > 1 else 1
        if threads > self._most_threads:
            self._scratch = pages(threads * interface.THREAD_SCRATCH * torch.float32.itemsize)
            self._pool = pages(threads * interface.THREAD_POOL * torch.float32.itemsize)
            self._program.pool = self._pool.data_ptr()
            self._program.scratch, self._most_threads = self._scratch.data_ptr(), threads
        return threads

    def _run_prologues(self) -> None:
        if self._version is None:
            system.return_freed_memory()  # No arena can reuse what capture and replay freed.
        version = self._frame.version
        for begin, span in zip(self._begins, self._source.spans, strict=True):
            if span.begin < begin:
                self._run_stretch(self._stretch(span.begin, begin), Place(0, 0, 0))
        self._version = version

    def _run_stretch(self, stretch: _Stretch, place: Place) -> None:
        threads = self._threads(stretch.threads)
        self._raise_fault(
            self._library.run_steps(self._address, threads, stretch.begin, stretch.end, *place)
        )

    def _run_torch(self, number: int, place: Place) -> None:
        start = time.perf_counter_ns()
        self._torch_calls[number](place)
        if self._profiling:
            self._timings["nanoseconds"][number] += time.perf_counter_ns() - start
            self._timings["calls"][number] += 1


def _useful_threads(steps: Sequence[Step]) -> int:
    """The largest share of the team that any of the steps can use."""
    return max((step.threads for step in steps if step.task is None), default=1)
