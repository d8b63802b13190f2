"""How much of the team runs each kernel, and how much of it meets at each barrier.

A share is the first threads of the team, or all of it if it has no more. Shares are powers of two,
so that work divides well and each size can have a barrier of its own.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import log2, sqrt

from abele.backends.native.fusion import Kernel
from abele.backends.native.tasks import Call, Check
from abele.ir.interface import LARGEST_SHARE

WHOLE_TEAM = 1 << 20

_BARRIER_LOAD = 0.05
"""An estimate of what each thread adds to a barrier, in the units of `Kernel.load`."""
_BYTE_LOAD = 2e-5
"""The same of what it takes to fetch a byte, which is what a thin product waits for."""


def share_of(kernel: Kernel) -> int:
    """The threads for a kernel: about as many as save more than they cost at its barrier."""
    head = kernel.head
    if isinstance(head, Check):  # Every thread must see a fault, to stop at the same step.
        return WHOLE_TEAM
    if not kernel.shared:
        return 1
    fetched = sum(buffer.bytes for buffer in head.reads) if isinstance(head, Call) else 0
    load = max(kernel.load, fetched * _BYTE_LOAD)
    threads = 1 << round(log2(min(2 * load, sqrt(load / _BARRIER_LOAD))))
    return threads if threads <= LARGEST_SHARE else WHOLE_TEAM


def meetings(shares: Sequence[int], barriers: Sequence[bool]) -> list[int]:
    """For each step, the threads that meet before it, or zero. The first step has a barrier.

    They are those that work between the barrier before and the barrier after. The others go on to
    the next barrier that needs them. The first thread is at every one, and brings them up to date.
    """
    starts = [number for number, barrier in enumerate(barriers) if barrier]
    widths = [max(shares[begin:end]) for begin, end in pairwise([*starts, len(shares)])]
    found = dict(zip(starts, map(max, pairwise([WHOLE_TEAM, *widths])), strict=True))
    return [found.get(number, 0) for number in range(len(shares))]
