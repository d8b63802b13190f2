"""The two ways in which a job's processes reach each other: Gloo, and memory that they share."""

import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import count
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abele.base import system
from abele.errors import JobError

Made = TypeVar("Made")

FOREVER = timedelta(days=30)
"""A slow peer is never a failure. A dead one is noticed without a clock."""

_BUCKET = 4 << 20
_LINE = 128
STRIDE = _LINE // 8
"""The counters from one process's line to the next."""
_SPINS = 20_000


class GlooLink:
    """Works between any processes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def meet(self, tag: int, patience: timedelta = FOREVER) -> dict[int, int]:
        """Tell the others `tag`, and return that of at least one of them, by rank."""
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        ours, theirs = torch.tensor([tag]), torch.tensor([0])
        sent = dist.isend(ours, after, self.group)
        for peer, work in ((before, dist.irecv(theirs, before, self.group)), (after, sent)):
            try:
                assert work is not None
                work.wait(patience)
            except RuntimeError as error:
                raise JobError(f"Instance {peer} has ended or cannot be reached.") from error
        return {before: int(theirs)}

    def sum(self, flat: Tensor, out: Tensor) -> None:
        dist.all_reduce(out.copy_(flat), group=self.group)


class Terms:
    """A sum in shared memory: a row for each process's term, then a row for the total."""

    def __init__(self, rows: Tensor, rank: int) -> None:
        self.rows, self.own, self.total = rows, rows[rank], rows[-1]
        *self._terms, self.share = rows.tensor_split(len(rows) - 1, 1)[rank]

    @classmethod
    def over(cls, link: GlooLink, length: int, dtype: torch.dtype) -> "Terms | None":
        """New rows for the processes of `link`, if they have the memory to share."""
        size = (link.size + 1) * length * dtype.itemsize

        def make(descriptor: int) -> Terms:
            with open(descriptor, "rb"):
                memory = mmap.mmap(descriptor, size)
            return cls(torch.frombuffer(memory, dtype=dtype).view(-1, length), link.rank)

        return _shared(link, size, make)

    def add_share(self) -> None:
        """Fill in this process's part of the total, always adding in the order of the ranks."""
        first, second, *rest = self._terms
        torch.add(first, second, out=self.share)
        for term in rest:
            self.share += term


class SharedLink:
    """Between processes on one x86 Linux machine, where it is far quicker than loopback sockets.

    Each process has a line of counters, a bucket for its terms and a lock that shows it is alive.
    Plain stores can serve as signals because x86 keeps them in order.
    """

    def __init__(self, rank: int, size: int, descriptor: int) -> None:
        self.rank, self.size, self._descriptor = rank, size, descriptor
        system.lock_record(descriptor, 1, rank)
        memory = mmap.mmap(descriptor, self.bytes_for(size))
        self.counters = memoryview(memory)[: size * _LINE].cast("q")
        buckets = torch.frombuffer(memory, dtype=torch.uint8, offset=size * _LINE)
        self._buckets = buckets.view(size + 1, _BUCKET)
        self._views: dict[tuple[int, torch.dtype], Terms] = {}

    @staticmethod
    def bytes_for(size: int) -> int:
        return size * _LINE + (size + 1) * _BUCKET

    @classmethod
    def over(cls, link: GlooLink) -> "SharedLink | None":
        """Share memory among the processes of `link`, if they all can."""
        return _shared(link, cls.bytes_for(link.size), partial(cls, link.rank, link.size))

    def meet(self, tag: int, patience: timedelta = FOREVER) -> dict[int, int]:
        """Wait for all the others, and return their tags by rank."""
        counters, own = self.counters, self.rank * STRIDE
        # A peer can be one meeting ahead, so tags alternate between two places.
        counters[own + 1 + (counters[own] + 1) % 2] = tag
        counters[own] += 1
        return self.hear(patience)

    def hear(self, patience: timedelta = FOREVER) -> dict[int, int]:
        """The rest of a meeting at which this process has arrived."""
        counters, meetings = self.counters, self.counters[self.rank * STRIDE]
        for peer in range(self.size):
            if counters[peer * STRIDE] < meetings:
                self._wait(peer, meetings, time.monotonic() + patience.total_seconds())
        return {peer: counters[peer * STRIDE + 1 + meetings % 2] for peer in range(self.size)}

    def sum(self, flat: Tensor, out: Tensor, patience: timedelta = FOREVER) -> None:
        """Sum through the buckets, one bucketful at a time."""
        step = _BUCKET // flat.itemsize
        for start in range(0, flat.numel(), step):
            part = flat[start : start + step]
            terms = self._split(part.numel(), part.dtype)
            terms.own.copy_(part)
            self.meet(0, patience)
            terms.add_share()
            self.meet(0, patience)
            out[start : start + step] = terms.total

    def _split(self, size: int, dtype: torch.dtype) -> Terms:
        if (size, dtype) not in self._views:
            self._views[size, dtype] = Terms(self._buckets.view(dtype)[:, :size], self.rank)
        return self._views[size, dtype]

    def _wait(self, peer: int, meetings: int, deadline: float) -> None:
        for turn in count():
            if self.counters[peer * STRIDE] >= meetings:
                return
            if turn < _SPINS:
                if turn % 64 == 63:
                    system.give_way()
                continue
            time.sleep(0.0005)
            late = time.monotonic() > deadline
            if (late or not self._is_alive(peer)) and self.counters[peer * STRIDE] < meetings:
                raise JobError(
                    f"Instance {peer} has {'not answered in time' if late else 'ended'}."
                )

    def _is_alive(self, peer: int) -> bool:
        return system.is_record_locked(self._descriptor, 1, peer)


def _shared(link: GlooLink, size: int, make: Callable[[int], Made]) -> Made | None:
    """What `make` makes of the descriptor of one new file, if every process can open that."""
    path: list[str | None] = [_new_file(size) if link.rank == 0 else None]
    try:
        dist.broadcast_object_list(path, group=link.group, group_src=0)
        try:
            made = make(os.open(path[0] or "", os.O_RDWR))
        except OSError:
            made = None
        failures = torch.tensor([int(made is None)])
        link.sum(failures, failures)
    finally:
        if link.rank == 0 and path[0]:
            os.unlink(path[0])
    return None if failures else made


def _new_file(size: int) -> str | None:
    """A private file in memory, with its pages reserved so that using them cannot fail."""
    if sys.platform != "linux" or system.architecture() != "x86_64":
        return None
    try:
        descriptor, path = tempfile.mkstemp(prefix="abele-job-", dir="/dev/shm")
    except OSError:
        return None
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.unlink(path)
        return None
    finally:
        os.close(descriptor)
    return path
