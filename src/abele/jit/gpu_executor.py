"""Runs a routine on a GPU, through the executable that Graphcore's front ends use there.

A CUDA graph holds addresses. So a tensor on the GPU is used where it lies until it is found
somewhere else, and from then on is copied to and from memory of the executor's own, as results
always are. Tensors on the CPU and numbers travel together, in one copy each way.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from abele.backends.gpu import GpuChooser, GpuFrame
from abele.backends.native.memory import aligned
from abele.base import settings, torch_private
from abele.base.signals import signals_deferred
from abele.errors import AbeleError, Fault
from abele.ir.slots import Role
from abele.jit.executor import Executor, Workspace
from abele.jit.plan import Reason, Routine
from abele.runtime.loop import run_in_python

_ALIGNMENT = 16
"""What Inductor's kernels assume of an address."""


class GpuExecutor(Executor):
    def __init__(self, routine: Routine, workspace: Workspace, mode: settings.Backend) -> None:
        super().__init__(routine, workspace, "replay")
        assert routine.gpu is not None
        self._routine, self._device, self.ready = routine, routine.gpu, False
        program = routine.program
        self._views = self._frame.stacks
        """The caller's memory behind each slot that has an address, and then the numbers."""
        self._gpu_frame = GpuFrame(program.slots, routine.gpu)
        self.finished = self._gpu_frame.finished.data
        self._chooser = GpuChooser(program, self._gpu_frame, progress=False)
        self._chooser.mode = mode
        self._reads = {slot for segment in program.segments for slot in segment.reads}
        self._writes = {slot for segment in program.segments for slot in segment.writes}
        self._copied: dict[int, Tensor] = {}
        """For each slot that is not used in place, what the caller's memory is copied through."""

    @property
    def backend(self) -> str:
        return self._chooser.backend

    def prepare(self, seconds: float | None, also: Callable[..., object] | None = None) -> None:
        with torch.inference_mode(False), torch_private.without_autocast():
            for index, constant in self._routine.fixed.items():
                self._gpu_frame.bind(index, constant.to(self._device))
            self._lay_out_parcel()
            self._chooser.prepare()
        self.ready = True

    def profile_into(self, *_: Any, **__: Any) -> None:
        """Kernels on a GPU are not timed one by one: torch.profiler does that."""

    def refusal_for(self, error: Exception) -> Reason | None:
        if isinstance(error, Fault):
            return None
        if self.backend == "native":  # Inductor's kernels update tensors as they go.
            raise AbeleError(
                "The compiled step failed on the GPU, and may have made a part of its updates."
            ) from error
        return Reason(f"It fails on the GPU with {error!r}. Remove the decorator.")

    def run(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        self.finished[0] = 0
        self._put_numbers(self._memory, 0, *numbers)
        with torch.inference_mode(False), torch_private.without_autocast():
            executable = self._chooser.executable()
            with signals_deferred():
                if self._follow(addresses):
                    executable.rebind()
                self._copy(self._reads, inwards=True)
                if not self._reads.isdisjoint(self._on_host):
                    self._parcel.copy_(self._host_parcel)
                if not executable.run_iterations(1):
                    run_in_python(self._routine.program, self._gpu_frame, executable, 1)
                if len(written := self._parcel[self._written_from :]):
                    self._host_parcel[self._written_from :].copy_(written)
                self._copy(self._writes, inwards=False)

    def _lay_out_parcel(self) -> None:
        """Place the CPU's slots in one stretch of bytes, with those that are written last."""
        routine = self._routine
        indices = [index for index, device in enumerate(routine.devices) if device.type == "cpu"]
        indices += range(routine.addressed, routine.addressed + routine.numbers)
        self._on_host = sorted(indices, key=self._writes.__contains__)
        slots = [routine.program.slots[index] for index in self._on_host]
        sizes = [prod(slot.shape) * slot.dtype.itemsize for slot in slots]
        starts = list(accumulate(map(aligned, sizes), initial=0))
        self._written_from = starts[len(set(indices) - self._writes)]
        self._host_parcel = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        self._parcel = self._host_parcel.to(self._device)
        for index, slot, start, size in zip(self._on_host, slots, starts, sizes, strict=False):
            here, there = (
                parcel[start : start + size].view(slot.dtype).view(slot.shape)
                for parcel in (self._host_parcel, self._parcel)
            )
            self._copied[index] = here
            self._gpu_frame.bind(index, there)

    def _follow(self, addresses: Sequence[int]) -> bool:
        """Find the caller's memory. Say whether a slot of the program has had to move."""
        moved = False
        for index, address in enumerate(addresses):
            if address == self._viewed[index]:
                continue
            slot, device = self._gpu_frame.slots[index], self._routine.devices[index]
            view = torch_private.tensor_at(address, slot.shape, slot.dtype, device)
            first, self._viewed[index], self._views[index] = self._viewed[index] < 0, address, view
            if index in self._copied:
                continue
            if not (first and slot.role is Role.BORROWED and address and not address % _ALIGNMENT):
                view = self._copied[index] = torch.empty_like(view)
            self._gpu_frame.bind(index, view)
            moved = True
        return moved

    def _copy(self, slots: set[int], inwards: bool) -> None:
        for on_cpu in (True, False):
            chosen = [i for i, x in self._copied.items() if i in slots and x.is_cpu == on_cpu]
            own, theirs = [self._copied[i] for i in chosen], [self._views[i] for i in chosen]
            if chosen:
                torch_private.copy_each(*((own, theirs) if inwards else (theirs, own)))
