"""Chooses a program's backend, and moves it from replay to native code when that pays."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from abele.backends import Executable, native
from abele.backends.replay import Replay
from abele.base import settings, system
from abele.errors import CompilerError
from abele.ir.frame import Frame
from abele.ir.graph import calls, tensors_of, value
from abele.ir.program import Program

aten = torch.ops.aten
logger = logging.getLogger("abele")

WORTH_COMPILING = 1.0
"""Seconds of replay after which compilation starts. Any sooner would slow short runs."""
WORTH_WAITING = 3.0
"""Estimated seconds of replay after which a reproducible run waits for native code."""
_CACHED_WAIT = 0.5
"""The most seconds to wait for cached code, so that a small model starts on it in every run."""
_FEW_CORES = 4
"""On so few, replay's spinning threads starve the compiler, so the two take turns instead."""
_BUILD_TURN, _LONGEST_TURN = 4.0, 2.0
"""The build's turn, as a multiple of the iteration before it, and in seconds at most."""

_builds: weakref.WeakSet[Build] = weakref.WeakSet()
_warned: set[str] = set()


class Build(threading.Thread):
    """Generates and compiles a program's native code. It holds no state of the model."""

    def __init__(
        self,
        program: Program,
        yielding: bool = False,
        also: Callable[[threading.Event], object] | None = None,
    ) -> None:
        """If `yielding`, the compiler runs at a low priority. `also` is built afterwards."""
        super().__init__(name="abele-build", daemon=True)
        self.cancel, self.generated = threading.Event(), threading.Event()
        self._yielding, self._also = yielding, also
        self.began, self.seconds = time.perf_counter(), 0.0
        self._program = program
        self._outcome: tuple[native.Source, Path] | Exception = CompilerError("not finished")
        _builds.add(self)
        self.start()

    def run(self) -> None:
        try:
            waited_for = not self._yielding
            with native.library_begun(self._program, self.cancel) if waited_for else nullcontext():
                source = native.generate(self._program)
                self.generated.set()
                if self._yielding:
                    system.lower_priority()
                self._outcome = source, native.cached(source) or native.build(source, self.cancel)
            if self._also:
                self._also(self.cancel)
        except Exception as error:
            self._outcome = error
        self.generated.set()
        self.seconds = time.perf_counter() - self.began
        settings.debug(settings.TIMINGS, f"native code took {self.seconds:.3f} s")

    def result(self, progress: bool) -> tuple[native.Source, Path]:
        """Wait for the code, showing a terminal how long it is taking."""
        shown = progress and sys.stderr is not None and sys.stderr.isatty()
        # Even a disabled bar would start a thread of tqdm's that never ends.
        self.join(0.3)
        while self.is_alive() and not shown:
            self.join(0.1)
        if self.is_alive():
            text = "Compiling the model to native code {desc} {elapsed}"
            with tqdm(bar_format=text, leave=False) as display:
                while self.is_alive():
                    display.set_description_str("|/-\\"[int(display.n) % 4])
                    display.update()
                    self.join(0.1)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


@atexit.register
def _stop_builds() -> None:
    for build in list(_builds):
        build.cancel.set()
        build.join(5)


class Chooser:
    """Holds the executable that should run the next iteration.

    A `reproducible` run changes backend at an iteration that depends on the program alone, so its
    bits do not depend on the clock or the cache.
    """

    def __init__(self, program: Program, frame: Frame, progress: bool) -> None:
        self.mode = settings.backend()
        self.reproducible = False
        self.native: native.NativeExecutable | None = None
        self.build: Build | None = None
        self._program, self._frame, self._progress = program, frame, progress
        self._replay: Replay | None = None
        self._arena: Tensor | None = None
        self._code: tuple[native.Source, Path] | None = None
        self._cost = _estimated_seconds(program) if self.mode == "auto" else 0.0
        self._estimated = self._measured = self._latest = 0.0
        self._familiar = self.mode == "auto" and native.probably_cached(program)

    @property
    def backend(self) -> str:
        return "replay" if self.native is None else "native"

    def succeeded_by(self, kind: type[Chooser], frame: Frame) -> Chooser:
        """A chooser with the same settings, for when the state has moved to another frame."""
        self.close()
        chooser = kind(self._program, frame, self._progress)
        chooser.mode, chooser.reproducible = self.mode, self.reproducible
        return chooser

    def prepare(self) -> None:
        """Do the compiling that must come before the first iteration."""
        if self.mode == "native" and self.native is None:
            self._load()

    def code(self) -> tuple[native.Source, Path]:
        """The native code, built now if need be."""
        try:
            self._code = self._code or self._started().result(self._progress)
        except Exception:
            self.build = None
            raise
        return self._code

    def offer(self, source: native.Source, library: Path, arena: Tensor | None = None) -> None:
        """Use code that was built earlier instead of building any, and `arena` to work in."""
        self._code, self._arena = (source, library), arena
        if arena is not None:
            self.native = None

    @property
    def replay_seconds(self) -> float:
        """The estimate that times a reproducible run's move to native code. Resuming sets it."""
        return self._estimated if self.native is None else WORTH_WAITING

    @replay_seconds.setter
    def replay_seconds(self, seconds: float) -> None:
        self._estimated = seconds

    def executable(self) -> Executable:
        self.prepare()
        if self.native is None and self.mode == "auto":
            self._consider_switching()
        if self.native is not None:
            return self.native
        if self._replay is None:
            self._replay = Replay(self._program, self._frame)
        return self._replay

    def replayed(self, seconds: float) -> None:
        """Note that one more iteration has been replayed."""
        self._estimated += self._cost
        if self._latest:  # The first is slow for reasons that compiling would not cure.
            self._measured += seconds
        self._latest = seconds

    def close(self) -> None:
        if self.build is not None:
            self.build.cancel.set()

    def _started(self) -> Build:
        if self.build is None:
            self.build = Build(self._program)
            weakref.finalize(self, self.build.cancel.set)
        return self.build

    def _consider_switching(self) -> None:
        counted = self.reproducible or torch.are_deterministic_algorithms_enabled()
        if self._code is None:
            spent = self._estimated if counted else self._measured
            if spent < WORTH_COMPILING and (counted or not self._familiar):
                return
            if self.build is None and self._familiar and not counted:
                self._started().join(_CACHED_WAIT)
            build = self._started()
            if build.is_alive() and native.cores() <= _FEW_CORES:
                build.join(min(_BUILD_TURN * self._latest, _LONGEST_TURN))
            if build.is_alive() and not counted:
                return
        if counted and self._estimated < WORTH_WAITING:
            return
        try:
            self._load()
        except Exception as error:  # Nothing that only speed depends on may end a run.
            self.mode = "replay"
            reason = str(error).partition("\n")[0]
            if reason not in _warned:
                _warned.add(reason)
                cause = error if isinstance(error, CompilerError) else repr(error)
                logger.warning("Running on the slower replay backend. %s", cause)

    def _load(self) -> None:
        self.native = native.NativeExecutable(*self.code(), self._frame, self._arena)
        self._replay = None
        logger.debug("Running native code")


def _estimated_seconds(program: Program) -> float:
    """Roughly what replaying one iteration takes, from its shapes alone."""
    costs = [sum(map(_node_seconds, calls(segment.graph))) for segment in program.segments]
    repeats = [1] * len(costs)
    for phase in program.phases:
        for step in phase.steps:
            if isinstance(step, int):
                repeats[step] = phase.micro_batches * phase.replicas
    return sum(cost * count for cost, count in zip(costs, repeats, strict=True))


def _node_seconds(node: Any) -> float:
    elements = sum(tensor.numel() for tensor in tensors_of(value(node)))
    products = 0
    if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        products = elements * value(node.args[-1]).shape[-2]
    elif node.target is aten.convolution.default:
        products = 3 * elements * prod(value(node.args[1]).shape[1:])
    if getattr(node.target, "is_view", False):
        elements = 0
    return 2e-6 + elements * 2e-10 + products * 2e-11
