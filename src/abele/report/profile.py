"""What has been measured of one program."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from abele.backends import Timing, Turn
from abele.ir.program import Program
from abele.report.memory import Block

NO_LAYER = "(no layer)"


class Span(NamedTuple):
    """A stretch of time, in the seconds of `time.perf_counter`."""

    name: str
    start: float
    seconds: float
    iterations: int = 0


class Subject(NamedTuple):
    """What a front end knows of the program that is profiled."""

    program: Program
    facts: Sequence[str]
    """Short phrases for the top of the page."""
    compilation: Sequence[Span]
    """The capture, and any build that the program's own chooser did not make."""
    slots: Sequence[Block]
    between_calls: str
    """What runs then."""


class Total(NamedTuple):
    name: str
    seconds: float
    kernels: int


@dataclass(frozen=True)
class Profile:
    name: str
    subject: Subject
    backend: str
    device: str
    threads: int
    compilation: Sequence[Span]
    calls: Sequence[Span]
    stints: Sequence[Span]
    """The iterations that ran without a break, each named after its backend."""
    call_count: int
    """How many calls there were. The spans above are only the first of a long run's."""
    timed: Span
    """The sum of the stints during which `kernels` were timed."""
    kernels: Sequence[Timing]
    memory: Sequence[Block]
    turns: Sequence[Turn] = ()
    """What ran on each share of the threads in the latest iteration, if micro-batches overlap."""

    def each(self, seconds: float) -> float:
        """One iteration's share of a time that was spent during `timed`."""
        return seconds / max(self.timed.iterations, 1)

    def totals(self, name_of: Callable[[Timing], str]) -> list[Total]:
        """The kernels' time an iteration, by name, largest first."""
        groups: defaultdict[str, list[float]] = defaultdict(list)
        for kernel in self.kernels:
            groups[name_of(kernel)].append(self.each(kernel.seconds))
        totals = (Total(name, sum(times), len(times)) for name, times in groups.items())
        return sorted(totals, key=lambda total: -total.seconds)


def layer_of(kernel: Timing) -> str:
    return kernel.scope or NO_LAYER
