"""Tells whether a call of `make` would build nothing but Poplar code."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from abele_tools import poplar

_HOUSEKEEPING = ("mkdir", "echo", "make")


def builds_only_poplar(command: Any, options: dict[str, Any]) -> bool:
    """For a command and keyword arguments of `subprocess.Popen`. It asks `make` for a dry run."""
    words = _words(command, options.get("shell", False))
    if not words or os.path.basename(words[0]) != "make" or "--dry-run" in words:
        return False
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
        return False
    steps = [step.split() for step in os.fsdecode(plan.stdout).replace("\\\n", " ").splitlines()]
    work = [step for step in steps if step and os.path.basename(step[0]) not in _HOUSEKEEPING]
    return not plan.returncode and bool(work) and all(_is_poplar(step, folder) for step in work)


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
