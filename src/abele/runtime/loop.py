"""Runs a program's iterations, with its replicas in lockstep."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from abele.backends import Executable
from abele.backends.auto import Chooser
from abele.backends.native.executable import SLICE
from abele.backends.replay import Replay
from abele.base import torch_private
from abele.base.signals import signals_deferred
from abele.ir.frame import Frame
from abele.ir.program import Cut, Phase, Program, Steps
from abele.ir.slots import Place
from abele.report import Profiler


def run_iterations(
    program: Program,
    frame: Frame,
    chooser: Chooser,
    count: int,
    profiler: Profiler | None = None,
    on_progress: Callable[[], None] | None = None,
) -> None:
    """Run `count` iterations, calling `on_progress` whenever some are over and more are to come."""
    if torch_private.is_autocasting():  # The program's dtypes were fixed when it was captured.
        with torch_private.without_autocast():
            run_iterations(program, frame, chooser, count, profiler, on_progress)
        return
    frame.finished[0] = 0
    if profiler is None:
        while (finished := frame.finished.item()) < count:
            if finished and on_progress:
                on_progress()
            _advance(program, frame, chooser, chooser.executable(), count)
        return
    with profiler.call():
        while (finished := frame.finished.item()) < count:
            if finished and on_progress:
                on_progress()
            executable = chooser.executable()
            with profiler.stint(executable):
                _advance(program, frame, chooser, executable, count)


def _advance(
    program: Program, frame: Frame, chooser: Chooser, executable: Executable, count: int
) -> None:
    """Run at least one iteration. Native code loops by itself unless a cut needs Python."""
    if not program.has_cuts and (looping := chooser.looping()) is not None:
        looping.run_iterations(count)
        return
    if chooser.native is not None and chooser.native.run_through_cuts(count):
        return
    start, (first, *rest) = time.perf_counter(), program.phases
    if _is_all_native(first, chooser):
        # Deferring signals takes as long as a small update, so it is done once for many.
        with signals_deferred():
            while frame.finished.item() < count and time.perf_counter() < start + SLICE:
                _begin_iteration(executable, frame, first, chooser)
                _end_iteration(executable, frame, rest)
        return
    _begin_iteration(executable, frame, first, chooser)
    with signals_deferred() if rest else nullcontext():
        _end_iteration(executable, frame, rest)
    chooser.replayed(time.perf_counter() - start)


def _is_all_native(phase: Phase, chooser: Chooser) -> bool:
    uncut = not any(isinstance(step, Cut) for step in phase.steps)
    return uncut and chooser.native is not None and not chooser.native.calls_python


def _begin_iteration(executable: Executable, frame: Frame, phase: Phase, chooser: Chooser) -> None:
    if not (chooser.native and chooser.native.overlap_first_phase()):
        _run_phase(executable, frame, phase, frame.finished.item())


def _end_iteration(executable: Executable, frame: Frame, phases: Sequence[Phase]) -> None:
    for phase in phases:
        _finish_phase(executable, frame, phase, frame.finished.item())
    frame.finished[0] += 1


def _run_phase(executable: Executable, frame: Frame, phase: Phase, iteration: int) -> None:
    for micro_batch in range(phase.micro_batches):
        places = [Place(iteration, micro_batch, replica) for replica in range(phase.replicas)]
        _run_steps(executable, frame, phase.steps, places)


def _finish_phase(executable: Executable, frame: Frame, phase: Phase, iteration: int) -> None:
    """Run a phase that nothing can undo. Replay allocates, so it stores for all places at once."""
    places = [Place(iteration, 0, replica) for replica in range(phase.replicas)]
    for step in phase.steps:
        if isinstance(step, int) and isinstance(executable, Replay):
            executable.run_together(step, places)
        else:
            _run_steps(executable, frame, (step,), places)


def _run_steps(executable: Executable, frame: Frame, steps: Steps, places: Sequence[Place]) -> None:
    for step in steps:
        if isinstance(step, Cut):
            step.run(frame, places, lambda inner, at: _run_steps(executable, frame, inner, at))
        else:
            for place in places:
                executable.run_segment(step, place)
