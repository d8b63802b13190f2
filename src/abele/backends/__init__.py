"""The ways to run a program's segments. They give the same results, within rounding."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from abele.ir.program import Cut
from abele.ir.slots import Place


class Timing(NamedTuple):
    """The time spent in one kernel. Its name lists the operators whose results it stores."""

    name: str
    scope: str
    seconds: float
    calls: int


class Turn(NamedTuple):
    """What one share of the threads did for a micro-batch, by `time.perf_counter`."""

    lane: str
    name: str
    start: float
    seconds: float


class Executable(Protocol):
    """A program's segments, ready to run on one frame. Faults are raised as `Fault`."""

    calls_python: bool = True
    """Whether a segment runs any Python, which a signal must be able to interrupt."""
    slice: float = 0.0
    """The seconds for which Python may run its iterations without asking the chooser again."""

    def run_iterations(self, stop: int) -> bool:
        """Advance the frame's `finished` towards `stop` unaided, if it can. Say whether so.

        It returns often enough for Python to see signals.
        """
        return False

    def run_first_phase(self) -> bool:
        """Run the next iteration's first phase, if it has a faster way to. Say whether so."""
        return False

    def run_segment(self, index: int, place: Place) -> None:
        """Run one segment at one place."""

    def run_cut(self, cut: Cut, places: Sequence[Place]) -> bool:
        """Run a loop or a branch at some places unaided, if it can. Say whether so."""
        return False

    def run_together(self, index: int, places: Sequence[Place]) -> None:
        """Run a segment at places that share nothing that it writes.

        Running out of memory must not leave it done at only some of them.
        """
        for place in places:
            self.run_segment(index, place)

    def set_profiling(self, enabled: bool) -> None:
        """Start timing each kernel from zero, or stop."""

    def profile(self) -> list[Timing]:
        """Each kernel that ran while profiling was on, in the program's order."""
