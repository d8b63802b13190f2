"""The ways to run a program's segments. They give the same results, within rounding."""

from typing import NamedTuple, Protocol

from abele.ir.slots import Place


class Timing(NamedTuple):
    """The time spent in one kernel. Its name lists the operators whose results it stores."""

    name: str
    scope: str
    seconds: float
    calls: int


class Turn(NamedTuple):
    """What one share of the threads did for a micro-batch, in the seconds of `time.monotonic`."""

    lane: str
    name: str
    start: float
    seconds: float


class Executable(Protocol):
    """A program's segments, ready to run on one frame. Faults are raised as `Fault`."""

    def run_segment(self, index: int, place: Place) -> None:
        """Run one segment at one place."""

    def set_profiling(self, enabled: bool) -> None:
        """Start timing each kernel from zero, or stop."""

    def profile(self) -> list[Timing]:
        """Each kernel that ran while profiling was on, in the program's order."""


class Looping(Protocol):
    """An executable that can run whole iterations of a program without cuts."""

    def run_iterations(self, stop: int) -> None:
        """Advance the frame's `finished` towards `stop`, returning often enough to see signals."""
