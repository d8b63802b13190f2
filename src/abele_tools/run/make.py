"""Skips a call of `make` that would build only Poplar code. `bin/make` calls `main`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from abele.base import system
from abele_tools import poplar
from abele_tools.run import COMMANDS

SKIPPED = "has only Poplar code for make to build"
_HOUSEKEEPING = ("mkdir", "echo", "make")


def stand_in(command: Any, options: dict[str, Any]) -> list[str] | None:
    """What to run instead, if anything, given the arguments of `subprocess.Popen`.

    It asks `make` for a dry run, and keeps only the making of folders.
    """
    words = _words(command, options.get("shell", False))
    if not words or os.path.basename(words[0]) != "make" or "--dry-run" in words:
        return None
    folder = Path(os.fsdecode(options.get("cwd") or "."))
    dry_run = [*words, "--dry-run", "--silent", "--no-print-directory"]
    try:
        plan = subprocess.run(
            dry_run,
            cwd=folder,
            env=options.get("env"),
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
    except OSError:
        return None
    steps = [step.split() for step in os.fsdecode(plan.stdout).replace("\\\n", " ").splitlines()]
    work = [step for step in steps if step and os.path.basename(step[0]) not in _HOUSEKEEPING]
    if plan.returncode or not work or not all(_is_poplar(step, folder) for step in work):
        return None
    moves = any(word.startswith(("-C", "--directory")) for step in [words, *steps] for word in step)
    made = [
        word for step in steps if step[:1] == ["mkdir"] for word in _words(" ".join(step), True)[1:]
    ]
    return ["mkdir", "-p", *made] if made and not moves else ["true"]


def main() -> None:
    """Become the real `make`, or what stands in for it."""
    paths = os.environ["PATH"].split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(path for path in paths if not _is_ours(path))
    command = ["make", *sys.argv[1:]]
    if instead := stand_in(command, {}):
        print(f"[abele] {os.getcwd()} {SKIPPED}: it is skipped.", file=sys.stderr)
        command = instead
    system.become(command, os.environ)


def _is_ours(folder: str) -> bool:
    return os.path.realpath(folder) == os.path.realpath(COMMANDS)


def _words(command: Any, shell: bool) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    if not isinstance(command, list | tuple) or not command:
        return []
    if not shell:
        return list(map(os.fsdecode, command))
    line = os.fsdecode(command[0])
    plain = all(shlex.quote(word) == word for word in line.split()) and "\n" not in line.strip()
    return line.split() if plain else []


def _is_poplar(step: list[str], folder: Path) -> bool:
    sources = (folder / word for word in step if word.endswith(poplar.SOURCE_SUFFIXES))
    return poplar.is_in_build(" ".join(step)) or any(map(poplar.include_line, sources))
