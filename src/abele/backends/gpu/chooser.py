"""What ABELE_BACKEND means on a GPU."""

import logging
import time

import torch

from abele.backends.auto import Chooser
from abele.backends.gpu.executable import GpuExecutable

logger = logging.getLogger("abele")

WORTH_FUSING = 20.0
"""Seconds in use after which `auto` spends about as many again on Inductor."""


class GpuChooser(Chooser):
    """`replay` launches each operator, and `native` a CUDA graph of Inductor's kernels.

    `auto` starts with a CUDA graph of the operators. It moves on to Inductor's kernels in a long
    run, unless the run must be reproducible or Inductor fails.
    """

    _gpu: GpuExecutable | None = None
    _since = 0.0
    _tried_fusing = False

    @property
    def backend(self) -> str:
        return "native" if self._gpu is not None and self._gpu.fused else "replay"

    def prepare(self) -> None:
        if self._gpu is None:
            fused, looping = self.mode == "native", self.mode != "replay"
            self._gpu = GpuExecutable(self._program, self._frame, fused, looping)
            self._since = time.monotonic()

    def executable(self) -> GpuExecutable:
        self.prepare()
        assert self._gpu is not None
        free = not (self.reproducible or torch.are_deterministic_algorithms_enabled())
        due = self.mode == "auto" and free and time.monotonic() - self._since > WORTH_FUSING
        if due and not self._tried_fusing:
            try:
                self._gpu = GpuExecutable(self._program, self._frame, fused=True, looping=True)
            except Exception as error:  # Nothing that only speed depends on may end a run.
                logger.warning("Running without Inductor's faster kernels: %r", error)
            self._tried_fusing = True
        return self._gpu
