"""A frame on a GPU. Its streams stay in place, as CUDA graphs need, and are copied in and out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from abele.ir.frame import Frame
from abele.ir.slots import Slot


class GpuFrame(Frame):
    """Every slot, streams included, must be bound to a stack on `device` before it is used."""

    is_host = False

    def __init__(self, slots: Sequence[Slot], device: torch.device) -> None:
        super().__init__(slots)
        self.device = device
        self._pinned: dict[int, Tensor] = {}

    def feed(self, index: int, tensor: Tensor) -> None:
        # The last call ended by waiting for the device, so the staging buffer is free.
        stack = self.stacks[index].view(-1)
        if index not in self._pinned:
            with torch.inference_mode(False):
                self._pinned[index] = torch.empty_like(stack, device="cpu", pin_memory=True)
        staged = self._pinned[index][: tensor.numel()].copy_(tensor.view(-1))
        stack[: len(staged)].copy_(staged, non_blocking=True)

    def open(self, index: int, shape: Sequence[int], zeroed: bool) -> None:
        if zeroed:
            self.stacks[index].zero_()

    def take(self, index: int, shape: Sequence[int]) -> Tensor:
        return self.stacks[index].view(-1)[: torch.Size(shape).numel()].view(*shape).cpu()

    def release(self, indices: Sequence[int]) -> None:
        torch.cuda.current_stream(self.device).synchronize()
