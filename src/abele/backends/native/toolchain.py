"""Finds and runs the C++ compiler, and says what kind of processor its output needs."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import IO

from abele.errors import CompilerError

TIME_LIMIT = 600.0
"""The seconds that compiling may take."""

_CURE = "Install g++ or clang++, or name one in CXX, or set ABELE_BACKEND=replay to run without."
_POLL = 0.01

# The shell kills its whole group when its input closes, as it does however Python ends.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'


@cache
def host_fingerprint() -> str:
    """Equal on machines that can run each other's compiled programs."""
    features = platform.processor()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        listed = (line for line in lines if line.startswith(("flags", "Features")))
        features = " ".join(sorted(next(listed, features).split()))
    digest = sha256(f"{features} {platform.libc_ver()}".encode()).hexdigest()
    return f"{platform.system()}-{platform.machine()}-{digest[:16]}".lower()


def target_flags() -> tuple[str, ...]:
    return ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ("-mcpu=native",)


def compiler() -> list[str]:
    """The command in CXX, or else the first usual compiler on the path."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return [path]
        raise CompilerError(f"No C++ compiler was found. {_CURE}")
    command = [chosen]
    if not shutil.which(chosen):
        with suppress(ValueError):
            command = shlex.split(chosen)
    if not shutil.which(command[0]):
        raise CompilerError(f"The C++ compiler {chosen!r}, which CXX names, was not found. {_CURE}")
    return command


def run(jobs: Sequence[Sequence[str | Path]], folder: Path, cancel: threading.Event | None) -> None:
    """Run the compiler with each list of arguments, all at once. No process outlives the call."""
    command, deadline = compiler(), time.monotonic() + TIME_LIMIT
    with ExitStack() as stack:
        running = [stack.enter_context(_started([*command, *job], folder)) for job in jobs]
        for process, log in running:
            while process.poll() is None:
                if cancel is not None and cancel.is_set():
                    raise CompilerError("Compilation was cancelled.")
                if time.monotonic() > deadline:
                    raise CompilerError(
                        f"The C++ compiler {command[0]!r} did not finish in {TIME_LIMIT:g} s. {_CURE}"
                    )
                time.sleep(_POLL)
            if process.returncode:
                raise CompilerError(_failure(command[0], process.returncode, log))


@contextmanager
def _started(
    command: Sequence[str | Path], folder: Path
) -> Iterator[tuple[subprocess.Popen, IO[bytes]]]:
    with tempfile.TemporaryFile(dir=folder) as log:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"TMPDIR": str(folder)},
            process_group=0,
        )
        with process:
            try:
                yield process, log
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def _failure(name: str, status: int, log: IO[bytes]) -> str:
    log.seek(0)
    output = log.read(4000).decode(errors="replace").strip()
    what = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
    return f"The C++ compiler {name!r} {what}. {_CURE}\n{output}".rstrip()
