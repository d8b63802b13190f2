"""The cuts that move tensors between replicas, in this process and in others."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from abele.base.torch_private import copy_each
from abele.distributed import Job, current_job, job_of
from abele.distributed.links import Terms
from abele.distributed.native_sum import NativeSum
from abele.errors import Fault
from abele.ir.frame import Frame
from abele.ir.layout import Layout
from abele.ir.program import Cut
from abele.ir.slots import Place
from abele.passes.segments import CutTarget, Exchange, Planner

Combine = Callable[[list[Tensor]], list[Tensor]]

_ALIGNMENT = 16
"""In elements, so that each tensor of a vector starts a cache line."""


def _astray(replicas: str, name: str) -> Fault:
    return Fault(
        f"Only some of {replicas} reached {name}. "
        "All of a group must take the same branch around a collective."
    )


class Collective(Exchange):
    """Applies `combine` to each group's values of each argument, giving one result a member."""

    on_host = False

    def __init__(
        self, name: str, groups: Sequence[Sequence[int]], combine: Combine, layout: Layout
    ) -> None:
        super().__init__(name)
        self.groups, self.combine, self.layout = groups, combine, layout
        homes = [{replica // layout.replicas for replica in group} for group in groups]
        self.crosses_processes = any(len(processes) > 1 for processes in homes)

    def exchange(self, values: list[list[Tensor]], places: Sequence[Place]) -> list[list[Tensor]]:
        own = [self.layout.first_replica + place.replica for place in places]
        by_replica = dict(zip(own, values, strict=True))
        if self.crosses_processes:
            if len(places) < self.layout.replicas:
                raise _astray("this process's replicas", self.__name__)
            columns = map(torch.stack, zip(*values, strict=True))
            stacks = [job_of(self.layout).gather(column).flatten(0, 1) for column in columns]
            by_replica = dict(enumerate(map(list, zip(*stacks, strict=True))))
        results: dict[int, list[Tensor]] = {replica: [] for replica in by_replica}
        for group in self.groups:
            if set(group).isdisjoint(own):
                continue
            if not by_replica.keys() >= set(group):
                raise _astray(f"the replicas {list(group)}", self.__name__)
            for parts in zip(*(by_replica[replica] for replica in group), strict=True):
                for replica, result in zip(group, self.combine(list(parts)), strict=True):
                    results[replica].append(result)
        return [results[replica] for replica in own]


class JobSum(CutTarget):
    """Sums tensors of one dtype over the replicas of the job. They travel as one vector."""

    def __init__(self, layout: Layout) -> None:
        super().__init__("job_sum")
        self.layout = layout

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        def run(frame: Frame, places: Sequence[Place], _: Any) -> None:
            if len(places) != self.layout.replicas:
                raise _astray("this process's replicas", "all_reduce")
            _sum_copies(job_of(self.layout), frame, places, reads, writes)

        return Cut(self.__name__, run)


class GradientSum(JobSum):
    """The same for accumulators, which hold a process's sum already.

    Where processes can share memory, the slots move there, so that nothing needs copying.
    """

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        moved: WeakKeyDictionary[Frame, Terms | None] = WeakKeyDictionary()
        sums: WeakKeyDictionary[Frame, NativeSum | None] = WeakKeyDictionary()

        def run(frame: Frame, places: Sequence[Place], _: Any) -> None:
            job = current_job() if frame in moved else job_of(self.layout)
            if frame not in moved:
                on_host = frame.device.type == "cpu"
                moved[frame] = (
                    _move_slots(job, frame, places[0], reads, writes) if on_host else None
                )
            if terms := moved[frame]:
                job.add_up(terms)
            else:
                _sum_copies(job, frame, places, reads, writes)

        def natively(frame: Frame) -> NativeSum | None:
            terms = moved.get(frame)
            if terms is None or current_job().has_failed:
                return None
            if frame not in sums:
                sums[frame] = current_job().native_sum(terms)
            return sums[frame]

        return Cut(self.__name__, run, natively)


def _sum_copies(
    job: Job, frame: Frame, places: Sequence[Place], reads: Sequence[int], writes: Sequence[int]
) -> None:
    vectors = (torch.cat([frame.piece(slot, at).view(-1) for slot in reads]) for at in places)
    total = reduce(torch.add, vectors)
    job.sum(total, total)
    for place in places:
        results = [frame.piece(slot, place).view(-1) for slot in writes]
        copy_each(results, total.split([len(result) for result in results]))


def _move_slots(
    job: Job, frame: Frame, place: Place, reads: Sequence[int], writes: Sequence[int]
) -> Terms | None:
    pieces = [frame.piece(slot, place) for slot in reads]
    sizes = (_ALIGNMENT * (1 + (piece.numel() - 1) // _ALIGNMENT) for piece in pieces)
    *starts, length = accumulate(sizes, initial=0)
    with torch.inference_mode(False):
        if terms := job.new_terms(max(length, 1), pieces[0].dtype):
            for read, write, piece, start in zip(reads, writes, pieces, starts, strict=True):
                part = slice(start, start + piece.numel())
                frame.bind(read, terms.own[part].view(piece.shape).copy_(piece))
                frame.bind(write, terms.total[part].view(piece.shape))
    return terms
