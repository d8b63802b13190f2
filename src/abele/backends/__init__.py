"""The ways to run a program's segments. They give the same results, within rounding."""

from typing import Protocol

from abele.program import Place


class Executable(Protocol):
    """A program's segments, ready to run on one frame. Faults are raised as `Fault`."""

    def run_segment(self, index: int, place: Place) -> None:
        """Run one segment at one place."""
