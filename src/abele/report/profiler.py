"""Times a program as it runs, and keeps the files of its profile up to date."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from abele.backends import Executable
from abele.backends.auto import Chooser
from abele.base.atomic import replacing
from abele.errors import AbeleError
from abele.ir.frame import Frame
from abele.report import memory, page, trace
from abele.report.profile import Profile, Span, Subject

logger = logging.getLogger("abele")

MOST_SPANS = 20_000
"""How many calls, and how many stints, the timeline holds. Kernels are timed for the whole run."""
_REFRESH = 10.0
"""The least seconds between two updates of the files, while calls go on."""


class Profiler:
    """Kernel times are those of the latest backend, less its first stint if it has had others."""

    def __init__(self, folder: Path, subject: Subject, frame: Frame, chooser: Chooser) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise AbeleError(
                f"Cannot make the folder '{folder}' for a profile: {error.strerror}. Name another."
            ) from None
        self.folder = folder
        self._subject, self._frame, self._chooser = subject, frame, chooser
        self._process = os.getpid()
        self._executable: Executable | None = None
        self._warm = False
        self._timed = Span("timed", 0.0, 0.0)
        self._calls: list[Span] = []
        self._stints: list[Span] = []
        self._call_count = 0
        self._due = 0.0
        self._written: int | None = None

    def follow(self, frame: Frame, chooser: Chooser) -> None:
        """Go on with a program that has moved to another device."""
        if self._call_count:
            self.write()
        self._frame, self._chooser = frame, chooser

    @contextmanager
    def call(self) -> Iterator[None]:
        """Time one call of the program."""
        start = time.perf_counter()
        try:
            yield
        finally:
            end = time.perf_counter()
            self._call_count += 1
            span = Span(f"Call {self._call_count}", start, end - start, self._finished())
            _keep(self._calls, span)
        if end > self._due:
            self.write()
            self._due = time.perf_counter() + _REFRESH

    @contextmanager
    def stint(self, executable: Executable) -> Iterator[None]:
        """Time the iterations that `executable` runs before the loop next looks up."""
        fresh = executable is not self._executable
        if fresh or not self._warm:
            executable.set_profiling(True)
            self._executable, self._warm = executable, not fresh
            self._timed = self._timed._replace(seconds=0.0, iterations=0)
        before, start = self._finished(), time.perf_counter()
        try:
            yield
        finally:
            seconds, count = time.perf_counter() - start, self._finished() - before
            _keep(self._stints, Span(self._chooser.backend, start, seconds, count))
            self._timed = self._timed._replace(
                seconds=self._timed.seconds + seconds, iterations=self._timed.iterations + count
            )

    def profile(self) -> Profile:
        """What has been measured so far."""
        subject, build, native = self._subject, self._chooser.build, self._chooser.native
        compilation = list(subject.compilation)
        if build is not None and native is not None:
            compilation.append(Span("Native code", build.began, build.seconds))
        working = memory.working_memory(subject.program, native.arena_bytes if native else None)
        return Profile(
            name=self.folder.name,
            subject=subject,
            backend=self._chooser.backend,
            device=str(self._frame.device),
            threads=torch.get_num_threads(),
            compilation=compilation,
            calls=tuple(self._calls),
            stints=tuple(self._stints),
            call_count=self._call_count,
            timed=self._timed,
            kernels=self._executable.profile() if self._executable else (),
            memory=[*subject.slots, working],
            turns=native.turns() if native else (),
        )

    def write(self) -> None:
        """Bring the files up to date. A failure is a warning, since the run itself is sound."""
        if self._written == self._call_count or os.getpid() != self._process:
            return
        profile = self.profile()
        files = {"trace.json": trace.render(profile), "profile.html": page.render(profile)}
        try:
            for name, text in files.items():
                with replacing(self.folder / name) as file:
                    file.write(text.encode(errors="replace"))
        except OSError as error:
            logger.warning("Cannot write the profile in '%s': %s", self.folder, error.strerror)
        else:
            logger.info("Wrote the profile %s", self.folder / "profile.html")
        self._written = self._call_count

    def _finished(self) -> int:
        return int(self._frame.finished[0])


def _keep(spans: list[Span], span: Span) -> None:
    if len(spans) < MOST_SPANS:
        spans.append(span)
