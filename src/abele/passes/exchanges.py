"""The cuts that move tensors between replicas, in this process and in others."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from abele.distributed import job_of
from abele.errors import Fault
from abele.layout import Layout
from abele.passes.segments import CutTarget, Exchange, Planner
from abele.program import Cut, Place
from abele.runtime.frame import Frame

Combine = Callable[[list[Tensor]], list[Tensor]]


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
    """Sums one vector over `terms` places in each process of the job."""

    def __init__(self, terms: int, layout: Layout) -> None:
        super().__init__("job_sum")
        self.terms, self.layout = terms, layout

    def plan(self, planner: Planner, reads: Sequence[int], writes: Sequence[int]) -> Cut:
        def run(frame: Frame, places: Sequence[Place], _: Any) -> None:
            if len(places) != self.terms:
                raise _astray("this process's replicas", "all_reduce")
            first, *others = (frame.piece(writes[0], place) for place in places)
            own = reduce(torch.add, (frame.piece(reads[0], place) for place in places))
            job_of(self.layout).sum(own, first)
            for other in others:
                other.copy_(first)

        return Cut(self.__name__, run)
