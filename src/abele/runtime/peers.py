"""What a session does because other processes run the same step."""

import logging
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from abele.distributed import job_of
from abele.step import Step, names
from abele.step.names import Name

logger = logging.getLogger("abele")


class Peers:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._compared = step.optimizer is None
        self._changing = sorted(
            slot
            for slot in step.grouped
            if any(step.index[slot] in segment.writes for segment in step.program.segments)
        )
        self.everyones: dict[Name, Tensor] = {}
        """The pieces of all the job's replicas, for each slot that differs between groups."""

    def own_pieces(self, name: Name, value: Tensor) -> Tensor:
        """This process's part of what is being written to a slot."""
        layout, slot = self._step.layout, self._step.program.slots[self._step.index[name]]
        whole = (layout.all_replicas, *slot.shape)
        if name in self._step.grouped:
            self.everyones[name] = value.expand(whole).to("cpu", slot.dtype, copy=True)
        if value.shape == whole:
            return value.narrow(0, layout.first_replica, layout.replicas)
        return value

    def before_call(self, stack_of: Callable[[Name], Tensor]) -> None:
        """The first time, warn if the processes' weights differ."""
        if not self._compared:
            self._compare_weights(stack_of)
            self._compared = True

    def after_call(self, stack_of: Callable[[Name], Tensor]) -> None:
        """Fetch the other groups' values, so that any one process can save them all."""
        for name in self._changing:
            self.everyones[name] = (
                job_of(self._step.layout).gather(stack_of(name).cpu()).flatten(0, 1)
            )

    def _compare_weights(self, stack_of: Callable[[Name], Tensor]) -> None:
        job, checksum = job_of(self._step.layout), 0
        for slot in map(names.variable, self._step.trained):
            if slot not in self._step.grouped:
                data = stack_of(slot)[0].cpu().reshape(-1).view(torch.uint8)
                checksum = zlib.crc32(data.numpy().data, checksum)
        if (job.gather(torch.tensor(checksum)) != checksum).any() and job.rank == 0:
            logger.warning(
                "The instances start from different weights, and will not come together. Seed them "
                "alike before the model is made, with Options.randomSeed or torch.manual_seed."
            )
