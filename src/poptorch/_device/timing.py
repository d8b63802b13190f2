"""What an executor measures of its latest call.

A call hands all its micro-batches to the engine at once, and gets all results back at once. So
the timestamps of one kind are equal, and each latency has one value.
"""

from collections.abc import Sequence
from typing import NamedTuple

Latency = tuple[float, float, float]
Counters = dict[str, list[list[float]]]


class Clock(NamedTuple):
    """`time.perf_counter_ns` at four moments of a call."""

    input: int
    input_complete: int
    output: int
    output_complete: int


def counters(clock: Clock | None, inputs: Sequence[int], outputs: Sequence[int]) -> Counters:
    """Timestamps in seconds, for tensors of which these many pieces were moved."""
    return {
        name: [
            [] if clock is None else [getattr(clock, name) / 1e9] * pieces
            for pieces in (inputs if name.startswith("input") else outputs)
        ]
        for name in Clock._fields
    }


def latency(clock: Clock | None, start: str, end: str) -> Latency:
    """The least, greatest and mean seconds between two moments."""
    seconds = 0.0 if clock is None else (getattr(clock, end) - getattr(clock, start)) / 1e9
    return seconds, seconds, seconds
