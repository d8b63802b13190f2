"""Runs a program's phases in Python, with its replicas in lockstep."""

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter

from abele.backends import Executable
from abele.base.signals import signals_deferred
from abele.ir.frame import Frame
from abele.ir.program import Cut, Phase, Program, Steps
from abele.ir.slots import Place


def run_in_python(program: Program, frame: Frame, executable: Executable, stop: int) -> None:
    """Advance `frame.finished` towards `stop` by one iteration, or by the executable's `slice`.

    Only the first phase can be undone, so signals wait for the others.
    """
    first, *rest = program.phases
    deadline = perf_counter() + (0 if first.has_cuts else executable.slice)
    # Deferring signals takes as long as a small update, so it is done once for many if it can be.
    once = not (first.has_cuts or executable.calls_python)
    with signals_deferred() if once else _NOTHING:
        for iteration in range(frame.finished.item(), stop):
            if not executable.run_first_phase():
                _run_phase(executable, frame, first, iteration, False)
            with signals_deferred() if rest and not once else _NOTHING:
                for phase in rest:
                    _run_phase(executable, frame, phase, iteration, True)
                frame.finished[0] = iteration + 1
            if perf_counter() >= deadline:
                break


def _run_phase(
    executable: Executable, frame: Frame, phase: Phase, iteration: int, together: bool
) -> None:
    for micro_batch in range(phase.micro_batches):
        places = [Place(iteration, micro_batch, replica) for replica in range(phase.replicas)]
        _run_steps(executable, frame, phase.steps, places, together)


def _run_steps(
    executable: Executable, frame: Frame, steps: Steps, places: Sequence[Place], together: bool
) -> None:
    for step in steps:
        if isinstance(step, Cut):
            if executable.run_cut(step, places):
                continue
            step.run(
                frame, places, lambda inner, at: _run_steps(executable, frame, inner, at, False)
            )
        elif together:
            executable.run_together(step, places)
        else:
            for place in places:
                executable.run_segment(step, place)


_NOTHING = nullcontext()
