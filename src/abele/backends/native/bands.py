"""Chains of kernels that run on one band of their rows after another, while it is in cache.

A band is run as the share of one thread in a team with a thread for each band. So kernels need no
other code for it, give the same bits, and can still run one by one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from typing import NamedTuple

from abele.backends.native.emit import Function
from abele.backends.native.expressions import Buffer
from abele.backends.native.fusion import Kernel, divisors
from abele.backends.native.memory import Use
from abele.backends.native.tasks import Call, Check, Fallback

_LEAST_BYTES = 3 << 19
"""Kernels that touch less find it in the second-level caches anyway."""
_BAND_BYTES, _LARGEST_BAND = 1 << 18, 1 << 20
"""What a kernel should touch in a band, and the most that is still worth a chain."""
_MOST_COMMON = 5 << 17
"""The bytes that every band needs, such as weights."""
_MOST_PASSED = 12


class Bands(NamedTuple):
    """As in abele/ir/interface.py."""

    steps: int = 0
    finest: int = 0
    fewest: int = 0
    images: int = 0
    lag: int = 0


class _Rows(NamedTuple):
    """How a kernel divides among a team whose size divides `total`, and is at most `most`."""

    total: int
    most: int
    alignments: dict[Buffer, int]
    """For the buffers that it goes through in order, as `Loop.alignment` has it."""
    near: Buffer | None = None
    """One of those, of which a band also reads the bands on each side, within its image."""
    images: int = 0

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.alignments)


class _Member(NamedTuple):
    number: int
    rows: _Rows
    use: Use
    lag: int = 0


def arrange(
    kernels: Sequence[Kernel], functions: Sequence[Function], uses: Sequence[Use]
) -> Iterator[tuple[int, Use, Bands]]:
    """The kernels' numbers in a new order, in which chains are together."""
    rows = list(map(_rows, kernels, functions, uses))
    last_use = {b: number for number, use in enumerate(uses) for b in (*use.reads, *use.writes)}
    pending = list(reversed(range(len(kernels))))
    while pending:
        first = pending.pop()
        if not (own := rows[first]):
            yield first, uses[first], Bands()
            continue
        chain, passed = _Chain([_Member(first, own, uses[first])], own.total, last_use), list[int]()
        while (
            pending
            and len(passed) < _MOST_PASSED
            and _may_pass(kernels[pending[-1]], kernels[first])
        ):
            number = pending.pop()
            own, use = rows[number], uses[number]
            if any(_hazards(use, uses[other]) for other in passed):
                passed.append(number)
            elif _packs(kernels[number]) and chain.lets_ahead(use):
                yield number, use, Bands()
            elif not (own and chain.take(_Member(number, own, use))):
                passed.append(number)
        pending += reversed(passed)
        yield from chain.steps()


def _may_pass(kernel: Kernel, first: Kernel) -> bool:
    same_stage = kernel.tasks[0].origin.stage in (None, first.tasks[0].origin.stage)
    return same_stage and not isinstance(kernel.head, Check | Fallback)


def _packs(kernel: Kernel) -> bool:
    return isinstance(kernel.head, Call) and kernel.head.function.endswith("_pack")


def _hazards(first: Use, second: Use) -> set[Buffer]:
    return {*first.writes} & {*second.reads, *second.writes} | {*first.reads} & {*second.writes}


def _rows(kernel: Kernel, function: Function, use: Use) -> _Rows | None:
    head, found = kernel.head, _Rows(function.rows, function.rows, {})
    if isinstance(head, Call) and (rows := head.rows):
        given = [*head.reads, *head.writes]
        alignments = {
            b: rows.total if b in rows.buffers and given.count(b) == 1 else 1 for b in given
        }
        found = _Rows(rows.total, rows.most, alignments, rows.near, rows.images)
    if found.total < 2 or not kernel.shared or kernel.condition:
        return None
    for loop in kernel.loops:
        for buffer in (*loop.reads, loop.target):
            so_far = found.alignments.get(buffer, found.total)
            found.alignments[buffer] = gcd(so_far, loop.alignment(buffer))
    touched = (*use.reads, *use.writes)
    kept = {buffer: n for buffer in touched if (n := found.alignments.get(buffer, 1)) > 1}
    return found._replace(alignments=kept)


@dataclass
class _Chain:
    members: list[_Member]
    count: int
    """Any number of bands divides this."""
    last_use: dict[Buffer, int]
    finest: int = field(default=0, init=False)

    def lets_ahead(self, use: Use) -> bool:
        """Whether a later kernel that would be in its way can run before it."""
        is_large = 4 * self.members[-1].rows.bytes >= _LEAST_BYTES
        return is_large and not any(_hazards(use, member.use) for member in self.members)

    def take(self, new: _Member) -> bool:
        """Add a kernel at the end, if it can run there and would find something in cache."""
        count, lag = gcd(self.count, new.rows.total), self.members[-1].lag
        for old in self.members:
            for buffer in _hazards(old.use, new.use):
                count = gcd(count, *(each.rows.alignments.get(buffer, 1) for each in (old, new)))
                lag = max(lag, old.lag + (buffer in (old.rows.near, new.rows.near)))
            if (near := old.rows.near) and self.last_use[near] == old.number:
                # So that a result can take its place.
                lag = max(lag, old.lag + any(b.bytes == near.bytes for b in new.use.writes))
        members = [*self.members, new._replace(lag=lag)]
        most = min(member.rows.most for member in members)
        # A team can share a few bands only if their number is even.
        finest = max(n for n in divisors(count) if n == 1 or (n <= most and (n > 16 or n % 2 == 0)))
        common = {
            buffer
            for member in members
            for buffer in (*member.use.reads, *member.use.writes)
            if buffer not in member.rows.alignments
        }
        if (
            finest == 1
            or not any(_gains(old.rows, new.rows) for old in self.members)
            or max(member.rows.bytes for member in members) > finest * _LARGEST_BAND
            or sum(buffer.bytes for buffer in common) > _MOST_COMMON
        ):
            return False
        self.members, self.count, self.finest = members, count, finest
        return True

    def steps(self) -> Iterator[tuple[int, Use, Bands]]:
        if len(self.members) == 1:
            yield self.members[0].number, self.members[0].use, Bands()
            return
        fewest = -(-max(member.rows.bytes for member in self.members) // _BAND_BYTES)
        images = gcd(*(member.rows.images for member in self.members))
        for place, (number, _, use, lag) in enumerate(self.members):
            spent = [b for member in reversed(self.members[:place]) for b in member.rows.alignments]
            in_place = {
                target: [
                    source
                    for source in (*use.in_place.get(target, ()), *spent)
                    if source.bytes == target.bytes
                    and self._is_finished(source, place)
                    and (
                        source in use.in_place.get(target, ())
                        or source not in (*use.reads, *use.writes)
                    )
                ]
                for target in use.writes
                if self._is_finished(target, place)
            }
            left = len(self.members) - place
            use = replace(use, in_place=in_place, interleaved=left > 1)
            yield number, use, Bands(0 if place else left, self.finest, fewest, images, lag)

    def _is_finished(self, buffer: Buffer, place: int) -> bool:
        """Whether no kernel up to `place` touches a band of `buffer` once that one has had it."""
        return all(
            rows.alignments.get(buffer, 1) % self.finest == 0
            and (buffer is not rows.near or lag < self.members[place].lag)
            for _, rows, use, lag in self.members[: place + 1]
            if buffer in use.reads or buffer in use.writes
        )


def _gains(old: _Rows, new: _Rows) -> bool:
    """Whether two kernels have much in common, and too much in all to stay in cache."""
    both = sum(buffer.bytes for buffer in old.alignments.keys() & new.alignments.keys())
    either = old.bytes + new.bytes - both
    return either >= _LEAST_BYTES and 16 * both >= either
