"""Finds and runs the C++ compiler, and says what kind of processor its output needs."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from hashlib import sha256
from itertools import dropwhile
from pathlib import Path
from typing import IO, NamedTuple

from abele.backends.native import zig
from abele.base import settings, system
from abele.errors import CompilerError

TIME_LIMIT = 600.0
"""The seconds that compiling may take."""

_CURE = "Install g++ or clang++, or name one in CXX, or set ABELE_BACKEND=replay to run without."
_NONE_FOUND = (
    'No C++ compiler was found. Get one with pip install ".[compiler]" in a clone of Abele, or '
    "install g++ or clang++, or name one in CXX."
)
_WITHOUT = "To run without one, set ABELE_BACKEND=replay."
_POLL = 0.01

Arguments = Sequence[str | Path]


@cache
def host_fingerprint() -> str:
    """Equal on machines that can run each other's compiled programs."""
    import torch

    features = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
    digest = sha256(f"{sorted(features)} {system.description()}".encode()).hexdigest()
    return f"{system.NAME}-{system.architecture()}-{digest[:16]}"


def target_flags() -> tuple[str, ...]:
    """They ask for all of this processor's instructions, unless CXX names a processor."""
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in chosen_flags()):
        return ()
    if system.architecture() == "x86_64":
        return ("-march=native",)
    # Apple's compiler assumes an M1 already, and its older versions refuse `native`.
    return () if system.NAME == "macos" else ("-mcpu=native",)


def chosen_flags() -> list[str]:
    """The options in CXX, whether or not the compiler that it names exists."""
    return list(dropwhile(lambda word: not word.startswith("-"), settings.compiler_words()))


def compiler() -> list[str]:
    """The command in CXX, or else the system's compiler, or else the one that pip installed."""
    try:
        command = settings.compiler() or zig.installed()
    except CompilerError as error:
        raise CompilerError(f"{error} {_WITHOUT}") from None
    if command is None:
        raise CompilerError(f"{_NONE_FOUND} {_WITHOUT}")
    return zig.completed(command) if zig.parts(command) else command


def version() -> str:
    """The first line of what the compiler says it is, or nothing if it fails to."""
    with tempfile.TemporaryDirectory(prefix="abele-") as folder:
        command, variables = [*compiler(), "--version"], _variables(Path(folder))
        done = subprocess.run(command, env=variables, capture_output=True)
    lines = [] if done.returncode else done.stdout.decode(errors="replace").splitlines()
    return lines[0] if lines else ""


def _variables(folder: Path) -> dict[str, str]:
    """Those with which the compiler leaves files nowhere but in `folder`."""
    return os.environ | {"TMPDIR": str(folder)} | zig.variables(folder)


def link(arguments: Arguments, folder: Path, cancel: threading.Event | None) -> None:
    """Make a shared library, without its names, from the objects and options in `arguments`."""
    command = compiler()
    if parts := zig.parts(command):
        program, flags = parts
        jobs, needs = zig.linking(flags[flags.index("-target") + 1], folder)
        run(jobs, folder, cancel, command=program)
        run([["cc", *flags, "-shared", *arguments, *needs]], folder, cancel, command=program)
    else:
        run([["-shared", "-Wl,-x" if system.NAME == "macos" else "-s", *arguments]], folder, cancel)


def run(
    jobs: Sequence[Arguments],
    folder: Path,
    cancel: threading.Event | None,
    done: Callable[[int], object] = lambda _: None,
    command: Sequence[str] = (),
) -> None:
    """Run the compiler with each list of arguments at once, calling `done` as each succeeds.

    No process outlives the call.
    """
    command, deadline = command or compiler(), time.monotonic() + TIME_LIMIT
    with ExitStack() as logs, system.process_group() as start:
        running = {}
        for number, job in enumerate(jobs):
            log = logs.enter_context(tempfile.TemporaryFile(dir=folder))
            try:
                process = start(
                    [*command, *job],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=_variables(folder),
                )
            except OSError as error:
                raise _error(command[0], f"could not be started ({error})") from error
            running[number] = _Job(command[0], process, log)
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


def _error(name: str, what: str, output: str = "") -> CompilerError:
    return CompilerError(f"The C++ compiler {name!r} {what}. {_CURE}\n{output}".rstrip())
