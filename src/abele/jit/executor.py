"""Runs a routine on memory that is given by address, and gets its native code ready."""

import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from abele.backends import native
from abele.backends.auto import Build
from abele.backends.native.loading import pages
from abele.backends.native.tasks import Fallback
from abele.base import torch_private
from abele.errors import Fault
from abele.ir.graph import calls
from abele.jit.plan import Reason, Routine
from abele.jit.recycling import Recycler
from abele.report import Profiler, Span, Subject, memory
from abele.runtime.runner import Runner

_SECONDS_A_NODE = 1e-3
"""Roughly what generating code takes, during which no other Python can run."""


class Workspace:
    """The working memory that all of a function's routines share, and the lock on it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.arena = pages(0)
        self.recycler = Recycler()
        self.user: object = None
        """A token for the routine that has left its constants there."""

    def reserve(self, size: int) -> None:
        if size > len(self.arena):
            self.arena, self.user = pages(size + size // 2), None


class Executor:
    def __init__(self, routine: Routine, workspace: Workspace, mode: str) -> None:
        program, count = routine.program, routine.addressed
        self._workspace, self._token, self._count = workspace, object(), count
        slots = program.slots[count : count + routine.numbers]
        self._memory = bytearray(8 * len(slots) + 8)
        with torch.inference_mode(False):
            words = torch.frombuffer(self._memory, dtype=torch.int64)
            numbers = {count + n: words[n].view(slot.dtype) for n, slot in enumerate(slots)}
        self._runner = Runner(program, routine.fixed | numbers)
        self._runner.chooser.mode = "replay" if mode == "replay" else "native"
        self._frame = self._runner.frame
        formats = ("d" if slot.dtype.is_floating_point else "q" for slot in slots)
        self._put_numbers = struct.Struct("".join(formats)).pack_into
        self._put_addresses = struct.Struct(f"P{self._frame.table.itemsize - 8}x" * count).pack_into
        self._table, self.finished = self._frame.table.data.cast("B"), self._frame.finished.data
        self._viewed = [-1] * count
        self._code: tuple[native.Source, Path] | None = None
        self._arena: Tensor | None = None
        self._build: Build | None = None
        self.native: native.NativeExecutable | None = None
        self._iterate: Callable[[int], object] = bool
        self.ready = mode == "replay"
        self.has_collectives = program.phases[0].has_cuts
        self.unaided = False
        """Whether native code runs all of it."""
        self.profiler: Profiler | None = None
        self._compilation: list[Span] = []

    def __del__(self) -> None:
        if (build := getattr(self, "_build", None)) is not None:
            build.cancel.set()

    @property
    def building(self) -> bool:
        return self._build is not None

    @property
    def backend(self) -> str:
        return "native" if self.native else "replay"

    def refusal_for(self, error: Exception) -> Reason | None:
        """Why no more calls should be tried, after one has ended in `error`."""
        return None

    def prepare(self, seconds: float | None, also: Callable[..., object] | None = None) -> None:
        """Work towards native code, keeping the caller for at most about `seconds` if given.

        `also` is more to build, and is given the event that cancels it.
        """
        program = self._runner.program
        if self._build is None:
            nodes = sum(len(calls(segment.graph)) for segment in program.segments)
            if seconds is not None and seconds < nodes * _SECONDS_A_NODE:
                return
            self._build = Build(program, seconds is not None, also)
            self._build.generated.wait()
        elif seconds is not None and seconds > 0.02:
            self._build.join(seconds)
        if seconds is None or not self._build.is_alive():
            build, self._build = self._build, None
            self._code = build.result(progress=True)
            self._compilation.append(Span("Native code", build.began, build.seconds))
            self._workspace.reserve(self._code[0].arena_bytes)
            self._take_workspace()
            self.ready = True

    def run(self, addresses: Sequence[int], numbers: Sequence[float]) -> None:
        self._put_addresses(self._table, 0, *addresses)
        if numbers:
            self._put_numbers(self._memory, 0, *numbers)
        if self._workspace.user is not self._token:
            self._take_workspace()
        if self.unaided and self.profiler is None:
            self.finished[0] = 0
            self._iterate(1)
            return
        for index, (address, slot) in enumerate(zip(addresses, self._frame.slots, strict=False)):
            if address != self._viewed[index]:
                self._frame.stacks[index] = torch_private.tensor_at(address, slot.shape, slot.dtype)
                self._viewed[index] = address
        self._runner.run(timer=self.profiler)

    def run_many(
        self, count: int, addresses: Sequence[int], steps: Sequence[int], numbers: Sequence[float]
    ) -> int:
        """Run up to `count` times, each `steps` bytes further on. Say how many did not fail."""
        self._put_addresses(self._table, 0, *addresses)
        self._put_numbers(self._memory, 0, *numbers)
        self._frame.table["by_iteration"][: self._count] = steps
        if self._workspace.user is not self._token:
            self._take_workspace()
        with suppress(Fault):
            self._runner.run(count, timer=self.profiler)
        return int(self.finished[0])

    def left_to_pytorch(self) -> list[str]:
        """The operators that native code does not cover, each with the user's line."""
        steps = self._code[0].steps if self._code else ()
        origins = [step.task.origin for step in steps if isinstance(step.task, Fallback)]
        return [f"{x.operator} at {x.source}" if x.source else x.operator for x in origins]

    def profile_into(
        self, folder: Path, facts: list[str], captured: Span, names: Sequence[tuple[str, str]]
    ) -> None:
        """Keep a profile of all further runs. `names` has a name and a kind for the first slots."""
        program = self._runner.program
        blocks = [
            memory.block(*name, slot) for name, slot in zip(names, program.slots, strict=False)
        ]
        blocks += map(memory.unnamed, program.slots[len(names) :])
        self._compilation.insert(0, captured)
        between = "your own code, Abele's checks and random draws"
        subject = Subject(program, facts, self._compilation, blocks, between)
        self.profiler = Profiler(folder, subject, self._frame, self._runner.chooser)
        weakref.finalize(self, self.profiler.write)

    @contextmanager
    def profiled(self, seconds: dict[str, float]) -> Iterator[None]:
        """Add the time that each kernel takes in the block to `seconds`, by its name."""
        executable = self._runner.chooser.executable()
        executable.set_profiling(True)
        try:
            yield
        finally:
            for timing in executable.profile():
                seconds[timing.name] = seconds.get(timing.name, 0) + timing.seconds
            if self.profiler is None:
                executable.set_profiling(False)

    def _take_workspace(self) -> None:
        workspace, chooser = self._workspace, self._runner.chooser
        if self._code is not None and self._arena is not workspace.arena:
            chooser.offer(*self._code, workspace.arena)
            chooser.prepare()
            self._arena, self.native = workspace.arena, chooser.native
            self._iterate = bool if self.native is None else self.native.iterate
            self.unaided = not (
                self.native is None or self.native.calls_python or self.has_collectives
            )
        self._frame.version += 1
        workspace.user = self._token
