"""Finds and runs the C++ compiler, and says what kind of processor its output needs."""

import os
import platform
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from abele.base import settings
from abele.errors import CompilerError

TIME_LIMIT = 600.0
"""The seconds that compiling may take."""

_CURE = "Install g++ or clang++, or name one in CXX, or set ABELE_BACKEND=replay to run without."
_POLL = 0.01

# A loader's worker that was forked while a process starts would hold the pipe on which `Popen`
# waits for the start to be over, and so stall the build for as long as it lived.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


@cache
def host_fingerprint() -> str:
    """Equal on machines that can run each other's compiled programs."""
    features = platform.processor()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        listed = (line for line in lines if line.startswith(("flags", "Features")))
        features = " ".join(sorted(next(listed, features).split()))
    digest = sha256(f"{features} {platform.libc_ver()}".encode()).hexdigest()
    return f"{platform.system()}-{platform.machine()}-{digest[:16]}".lower()


def cores() -> int:
    """How many cores this process, and so the compiler, may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def target_flags() -> tuple[str, ...]:
    return ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ("-mcpu=native",)


def chosen_flags() -> list[str]:
    """The options in CXX, whether or not the compiler that it names exists."""
    return list(dropwhile(lambda word: word[0] != "-", os.environ.get("CXX", "").split()))


def compiler() -> list[str]:
    try:
        return settings.compiler()
    except CompilerError as error:
        raise CompilerError(f"{error} To run without one, set ABELE_BACKEND=replay.") from None


def run(
    jobs: Sequence[Sequence[str | Path]],
    folder: Path,
    cancel: threading.Event | None,
    done: Callable[[int], object] = lambda _: None,
) -> None:
    """Run the compiler with each list of arguments at once, calling `done` as each succeeds.

    No process outlives the call.
    """
    command, deadline = compiler(), time.monotonic() + TIME_LIMIT
    with _process_group(folder) as start:
        running = dict(enumerate(start([*command, *job]) for job in jobs))
        while running:
            time.sleep(_POLL)
            if cancel is not None and cancel.is_set():
                raise CompilerError("Compilation was cancelled.")
            for number in [number for number, job in running.items() if job.has_succeeded()]:
                del running[number]
                done(number)
            if running and time.monotonic() > deadline:
                raise _error(command[0], f"did not finish in {TIME_LIMIT:g} s")


class _Job(NamedTuple):
    name: str
    process: subprocess.Popen
    log: IO[bytes]

    def has_succeeded(self) -> bool:
        """False while it runs, and an error if it has failed."""
        if status := self.process.poll():
            self.log.seek(0)
            what = (
                f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
            )
            raise _error(self.name, what, self.log.read(4000).decode(errors="replace"))
        return status == 0


@contextmanager
def _process_group(folder: Path) -> Iterator[Callable[[Sequence[str | Path]], _Job]]:
    """Gives a function that starts commands, which are killed on leaving, with their children."""
    with ExitStack() as stack:
        # The leader kills the group when its input closes, as it does however Python ends.
        watch = ["/bin/sh", "-c", "read _; kill -KILL 0"]
        leader = stack.enter_context(_spawn(watch, stdin=subprocess.PIPE, process_group=0))

        def start(command: Sequence[str | Path]) -> _Job:
            log = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            try:
                process = _spawn(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"TMPDIR": str(folder)},
                    process_group=leader.pid,
                )
            except OSError as error:
                raise _error(str(command[0]), f"could not be started ({error})") from error
            return _Job(str(command[0]), stack.enter_context(process), log)

        try:
            yield start
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)


def _spawn(command: Sequence[str | Path], **options: Any) -> subprocess.Popen:
    with _starting:
        return subprocess.Popen(command, **options)


def _error(name: str, what: str, output: str = "") -> CompilerError:
    return CompilerError(f"The C++ compiler {name!r} {what}. {_CURE}\n{output}".rstrip())
