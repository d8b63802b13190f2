"""Zig's Clang, which pip can install. Its code is linked without Zig's C and C++ libraries.

Zig would build those from source, which takes minutes. The process has all that the code calls.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from abele.base import system

_WINDOWS = Path(__file__).parent / "windows"
_SYSTEMS = {"linux": "linux-gnu", "macos": "macos", "windows": "windows-gnu"}


def installed() -> list[str] | None:
    """The command of the `ziglang` package, if that is installed."""
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    return [str(Path(spec.origin).with_name("zig")), "c++"]


def parts(command: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """What comes before and after `c++`, if `command` runs Zig."""
    for at, word in enumerate(command[1:], 1):
        if word == "c++" and Path(command[at - 1]).stem in ("zig", "ziglang", "python-zig"):
            return list(command[:at]), list(command[at + 1 :])
    return None


def completed(command: Sequence[str]) -> list[str]:
    """With no debugging information, and a target, so that Zig looks for no other compiler."""
    target = ["-target", f"{system.architecture()}-{_SYSTEMS[system.NAME]}"]
    return [*command, "-g0", *([] if "-target" in command else target)]


def variables(folder: Path) -> dict[str, str]:
    """Keeps Zig from storing every object that it makes in the user's home for good."""
    return dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(Path(folder, "zig")))


def linking(target: str, folder: Path) -> tuple[list[list[str | Path]], list[str | Path]]:
    """The jobs that Zig must run before it links for `target`, and what the link needs."""
    jobs: list[list[str | Path]] = []
    arguments: list[str | Path] = ["-nostdlib", "-s"]
    if "windows" in target:  # A DLL must name the library of each function that it calls.
        machine = "arm64" if target.startswith("aarch64") else "i386:x86-64"
        for names in sorted(_WINDOWS.glob("*.def")):
            arguments.append(folder / f"{names.stem}.lib")
            jobs.append(["dlltool", "-m", machine, "-d", names, "-l", arguments[-1]])
        arguments += ["-fno-builtin", "-fno-stack-protector", _WINDOWS / "start.c"]
    return jobs, arguments
