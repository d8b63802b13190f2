"""Groups tasks into kernels and puts those in order, in one pass.

Each loop joins a kernel that feeds it or reads what it reads, if the order allows. For that the
loop may run earlier than it was written, and the kernel later.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count as counting

from abele.backends.native.expressions import Buffer
from abele.backends.native.fusion import Kernel
from abele.backends.native.loops import Loop, count
from abele.backends.native.tasks import Check, Fallback, Task


@dataclass(eq=False)
class _Entry:
    kernel: Kernel
    position: tuple[int, ...]
    """Its place in the order. A position with a number added comes just after that position."""
    followers: set["_Entry"] = field(default_factory=set)


def schedule(tasks: Iterable[Task], atomic: bool = True) -> list[Kernel]:
    """Kernels that do `tasks`. If `atomic`, they update no slot until nothing more can fail."""
    scheduler = _Scheduler(atomic)
    for task in tasks:
        scheduler.add(task)
    return [entry.kernel for entry in sorted(scheduler.entries, key=_position)]


def _position(entry: _Entry) -> tuple[int, ...]:
    return entry.position


class _Scheduler:
    def __init__(self, atomic: bool) -> None:
        self._atomic = atomic
        self.entries: list[_Entry] = []
        self._numbers = counting(1)
        self._writer: dict[Buffer, _Entry] = {}
        self._readers: dict[Buffer, list[_Entry]] = {}
        self._fallible: list[_Entry] = []
        """The last entry that can fail, if there is one."""

    def add(self, task: Task) -> None:
        before = self._predecessors(task)
        entry = self._join(task, before) if isinstance(task, Loop) and not task.condition else None
        if entry is None:
            early = isinstance(task, Loop) and _belongs_early(task)
            entry = _Entry(Kernel(task), self._after(before) if early else (next(self._numbers),))
            self.entries.append(entry)
        for other in before - {entry}:
            other.followers.add(entry)
        for buffer in task.reads:
            self._readers.setdefault(buffer, []).append(entry)
        for buffer in task.writes:
            self._writer[buffer], self._readers[buffer] = entry, []
        if isinstance(task, Check | Fallback):
            self._fallible = [entry]

    def _predecessors(self, task: Task) -> set[_Entry]:
        before = {self._writer[b] for b in (*task.reads, *task.writes) if b in self._writer}
        for buffer in task.writes:
            before.update(self._readers.get(buffer, ()))
        held_back = self._atomic and any(buffer.updated for buffer in task.writes)
        if isinstance(task, Check | Fallback) or held_back:
            before.update(self._fallible)
        return before

    def _after(self, entries: Iterable[_Entry]) -> tuple[int, ...]:
        return (*max(map(_position, entries), default=(0,)), next(self._numbers))

    def _join(self, loop: Loop, before: set[_Entry]) -> _Entry | None:
        hosts = [(host, self._position_for(host, before)) for host in self._relatives(loop)]
        for join in (Kernel.merge, Kernel.append):
            for host, position in hosts:
                if position and join(host.kernel, loop):
                    host.position = position
                    return host
        return None

    def _relatives(self, loop: Loop) -> Sequence[_Entry]:
        """The kernels that `loop` would save memory traffic by joining, latest first."""
        size = count(loop.axes)
        found = {self._writer[b] for b in (*loop.reads, loop.target) if b in self._writer}
        for buffer in loop.reads:
            if size > 1 and 2 * buffer.size >= size:
                found.update(self._readers.get(buffer, [])[-2:])
        found = {entry for entry in found if not entry.kernel.condition}
        return sorted(found, key=_position, reverse=True)

    def _position_for(self, host: _Entry, before: set[_Entry]) -> tuple[int, ...] | None:
        """Where `host` could be if it had to follow `before` too."""
        if all(other.position <= host.position for other in before):
            return host.position
        later = self._after(before)
        return later if all(later < other.position for other in host.followers) else None


def _belongs_early(loop: Loop) -> bool:
    """Whether to run `loop` as soon as possible: a scalar, or an update that frees a gradient."""
    size = count(loop.axes)
    updates = loop.target.updated or any(b.updated and b.size == size for b in loop.reads)
    return size == 1 or (updates and any(b.slot is None and b.size >= size for b in loop.reads))
