"""The memory behind a program's slots."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from abele.program import Place, Slot


class Frame:
    """One stack of pieces for each slot, with its address in a table that native code reads."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.stacks: list[Tensor] = [torch.empty(0)] * len(slots)
        """Contiguous tensors, of any shape that has the right number of elements."""
        self.table = np.zeros((len(slots), 4), dtype=np.int64)
        """Each slot's address, then its bytes between iterations, micro-batches and replicas."""
        self.finished = np.zeros(1, dtype=np.int64)
        """How many iterations of this call are over. Whoever runs the loop advances it."""
        self.version = 0
        """Grows whenever anything but the program itself changes a slot of state."""
        for row, slot in zip(self.table, slots, strict=True):
            row[1:] = [step * prod(slot.shape) * slot.dtype.itemsize for step in slot.steps]

    def bind(self, index: int, stack: Tensor) -> None:
        """Put `stack` behind a slot."""
        self.stacks[index] = stack
        self.table[index, 0] = stack.data_ptr()

    def piece(self, index: int, place: Place) -> Tensor:
        """A view of what a slot holds for `place`."""
        slot, stack = self.slots[index], self.stacks[index]
        if stack.shape == slot.shape:
            return stack
        by_iteration, by_micro_batch, by_replica = slot.steps
        number = place[0] * by_iteration + place[1] * by_micro_batch + place[2] * by_replica
        size = prod(slot.shape)
        return stack.view(-1)[number * size : (number + 1) * size].view(slot.shape)
