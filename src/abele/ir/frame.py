"""The memory behind a program's slots."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from abele.ir import interface
from abele.ir.slots import Place, Slot

_NOTHING = torch.empty(0)


class Frame:
    """One stack of pieces for each slot, with its address in a table that native code reads."""

    device = torch.device("cpu")
    is_host = True
    """Whether a caller's own tensor can be put behind a slot."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.stacks: list[Tensor] = [_NOTHING] * len(slots)
        """Contiguous tensors, of any shape that has the right number of elements."""
        self.table = np.zeros(len(slots), dtype=interface.Slot)
        """Each slot's address, then its bytes between iterations, micro-batches and replicas."""
        self.finished = np.zeros(1, dtype=np.int64)
        """How many iterations of this call are over. Whoever runs the loop advances it."""
        self.version = 0
        """Grows whenever anything but the program itself changes a slot of state."""
        self._addresses = self.table["address"]
        for axis, field in enumerate(("by_iteration", "by_micro_batch", "by_replica")):
            self.table[field] = [s.steps[axis] * prod(s.shape) * s.dtype.itemsize for s in slots]

    def bind(self, index: int, stack: Tensor) -> None:
        """Put `stack` behind a slot."""
        self.stacks[index] = stack
        self._addresses[index] = stack.data_ptr()

    def feed(self, index: int, tensor: Tensor) -> None:
        """Give an input slot the caller's tensor for one call."""
        self.bind(index, tensor)

    def open(self, index: int, shape: Sequence[int], zeroed: bool) -> None:
        """Give an output slot a stack of `shape` for one call."""
        make = torch.zeros if zeroed else torch.empty
        self.bind(index, make(*shape, dtype=self.slots[index].dtype, device=self.device))

    def take(self, index: int, shape: Sequence[int]) -> Tensor:
        """The stack that `open` made, on the CPU, for the caller to keep."""
        return self.stacks[index]

    def release(self, indices: Sequence[int]) -> None:
        """End a call's use of these input and output slots."""
        for index in indices:
            self.stacks[index] = _NOTHING

    def piece(self, index: int, place: Place) -> Tensor:
        """A view of what a slot holds for `place`."""
        slot, stack = self.slots[index], self.stacks[index]
        if stack.shape == slot.shape:
            return stack
        by_iteration, by_micro_batch, by_replica = slot.steps
        number = place[0] * by_iteration + place[1] * by_micro_batch + place[2] * by_replica
        size = prod(slot.shape)
        return stack.view(-1)[number * size : (number + 1) * size].view(slot.shape)
