"""Runs a program on the tensors that are bound to its frame."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Protocol

import torch
from torch import Tensor

from abele.backends import Executable
from abele.backends.auto import Chooser
from abele.backends.gpu import GpuChooser, GpuFrame
from abele.base import torch_private
from abele.devices import device_names
from abele.ir.frame import Frame
from abele.ir.program import Program
from abele.ir.slots import Role
from abele.runtime.loop import run_in_python

_OWNED = (Role.STATE, Role.SCRATCH)


class Timer(Protocol):
    """Times a call, and each run of iterations within it."""

    def call(self) -> AbstractContextManager[None]: ...

    def stint(self, executable: Executable) -> AbstractContextManager[None]: ...


class Runner:
    """A program with its frame and its backend. It takes no lock, and checks no tensor.

    The slots in `fixed` are bound to those tensors, and all other state and scratch to zeros. The
    caller binds inputs and outputs. Whoever changes or rebinds state must advance `frame.version`.
    `progress` lets a terminal show a wait for the compiler, and `iterations` is the most in a run.
    """

    def __init__(
        self,
        program: Program,
        fixed: Mapping[int, Tensor],
        progress: bool = True,
        iterations: int = 1,
    ) -> None:
        self.program, self._iterations = program, iterations
        self.frame = Frame(program.slots)
        self.chooser = Chooser(program, self.frame, progress)
        with torch.inference_mode(False):
            for index, slot in enumerate(program.slots):
                if index in fixed:
                    self.frame.bind(index, fixed[index])
                elif slot.role in _OWNED:
                    self.frame.bind(index, self._zeros(index, self.frame.device))

    def prepare(self) -> None:
        """Compile now whatever the first run would wait for, unless a GPU is yet to be leased."""
        if self.frame.device.type != "cpu" or "cpu" in (device_names() or ["cpu"]):
            self.chooser.prepare()

    def move_to(self, device: torch.device) -> None:
        """Keep the state on `device` and run there, with a new frame and chooser.

        Every runner starts on the CPU. On a GPU, inputs and outputs have stacks of their own.
        """
        old, slots = self.frame, self.program.slots
        if device == old.device:
            return
        on_gpu = device.type != "cpu"
        frame = GpuFrame(slots, device) if on_gpu else Frame(slots)
        with torch.inference_mode(False):
            for index, slot in enumerate(slots):
                if slot.role in _OWNED:
                    frame.bind(index, old.stacks[index].to(device))
                elif on_gpu:
                    frame.bind(index, self._zeros(index, device))
        chooser = self.chooser.succeeded_by(GpuChooser if on_gpu else Chooser, frame)
        self.frame, self.chooser = frame, chooser

    def close(self) -> None:
        """Stop any compilation that is going on in the background."""
        self.chooser.close()

    def run(
        self,
        iterations: int = 1,
        on_progress: Callable[[], None] | None = None,
        timer: Timer | None = None,
    ) -> None:
        """Run iterations, calling `on_progress` whenever some are over and more are to come.

        After a failure, `frame.finished` says how many were over.
        """
        if torch_private.is_autocasting():  # The program's dtypes were fixed when it was captured.
            with torch_private.without_autocast():
                self.run(iterations, on_progress, timer)
            return
        finished = self.frame.finished
        finished[0] = 0
        if timer is None:
            while (done := finished.item()) < iterations:
                if done and on_progress:
                    on_progress()
                self._advance(self.chooser.executable(), iterations)
            return
        with timer.call():
            while (done := finished.item()) < iterations:
                if done and on_progress:
                    on_progress()
                executable = self.chooser.executable()
                with timer.stint(executable):
                    self._advance(executable, iterations)

    def _advance(self, executable: Executable, stop: int) -> None:
        """Run at least one iteration."""
        if not executable.run_iterations(stop):
            start = perf_counter()
            run_in_python(self.program, self.frame, executable, stop)
            self.chooser.replayed(perf_counter() - start)

    def _zeros(self, index: int, device: torch.device) -> Tensor:
        slot, pieces = self.program.slots[index], self.program.pieces(index, self._iterations)
        shape = slot.shape if pieces == 1 else (pieces, *slot.shape)
        return torch.zeros(shape, dtype=slot.dtype, device=device)
