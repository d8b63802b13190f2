"""Runs a program's iterations, with its replicas in lockstep."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from abele.backends import Executable
from abele.backends.auto import Chooser
from abele.program import Cut, Phase, Place, Program, Steps
from abele.report import Profiler
from abele.runtime.frame import Frame


def run_iterations(
    program: Program, frame: Frame, chooser: Chooser, count: int, profiler: Profiler | None = None
) -> None:
    """Run `count` iterations."""
    frame.finished[0] = 0
    if profiler is None:
        while frame.finished.item() < count:
            _advance(program, frame, chooser, chooser.executable(), count)
        return
    with profiler.call():
        while frame.finished.item() < count:
            executable = chooser.executable()
            with profiler.stint(executable):
                _advance(program, frame, chooser, executable, count)


def _advance(
    program: Program, frame: Frame, chooser: Chooser, executable: Executable, count: int
) -> None:
    """Run at least one iteration. Native code loops by itself unless the program has cuts."""
    if not program.has_cuts and (looping := chooser.looping()) is not None:
        looping.run_iterations(count)
        return
    iteration, start = frame.finished.item(), time.perf_counter()
    first, *rest = program.phases
    if not (chooser.native and chooser.native.overlap_first_phase()):
        _run_phase(executable, frame, first, iteration)
    if rest:
        with _signals_deferred():
            for phase in rest:
                _run_phase(executable, frame, phase, iteration)
    frame.finished[0] += 1
    chooser.replayed(time.perf_counter() - start)


def _run_phase(executable: Executable, frame: Frame, phase: Phase, iteration: int) -> None:
    for micro_batch in range(phase.micro_batches):
        places = [Place(iteration, micro_batch, replica) for replica in range(phase.replicas)]
        _run_steps(executable, frame, phase.steps, places)


def _run_steps(executable: Executable, frame: Frame, steps: Steps, places: Sequence[Place]) -> None:
    for step in steps:
        if isinstance(step, Cut):
            step.run(frame, places, lambda inner, at: _run_steps(executable, frame, inner, at))
        else:
            for place in places:
                executable.run_segment(step, place)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Python's handlers for Ctrl-C and SIGTERM, so that an update is all or nothing."""
    arrived: list[tuple[int, Any]] = []
    handlers: dict[int, Any] = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        for code, handler in handlers.items():
            signal.signal(code, handler)
        for code, frame in arrived:
            handlers[code](code, frame)
