"""Compiles C++ custom ops into a library that registers them as it loads."""

import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from abele.base import settings, system
from abele.errors import CompilerError

_INCLUDE = Path(__file__).parent / "include"


def build(sources: Sequence[Path], library: Path, flags: Sequence[str] = ()) -> str:
    """Write `library`, or leave it as it was on failure. Returns the compiler's warnings."""
    if any(library.resolve() == source.resolve() for source in sources):
        raise CompilerError(f"The library would overwrite the source {library}. Rename it.")
    library.parent.mkdir(parents=True, exist_ok=True)
    # A process that has the old library loaded would crash if it were written over.
    with tempfile.TemporaryDirectory(dir=library.absolute().parent) as folder:
        fresh = Path(folder) / library.name
        command = _command(sources, fresh, flags)
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CompilerError(
                f"The C++ compiler {command[0]!r} cannot be run ({error.strerror}). "
                "Install g++ or clang++, or name one in CXX."
            ) from None
        if done.returncode:
            raise CompilerError(f"The op did not compile.{_advice(done.stderr)}\n{done.stderr}")
        fresh.replace(library)
    return done.stderr


def _command(sources: Sequence[Path], library: Path, flags: Sequence[str]) -> list[str]:
    spec = find_spec("torch")  # Importing torch would take as long as compiling.
    assert spec is not None and spec.origin is not None
    torch = Path(spec.origin).parent
    return [
        *_compiler(),
        *("-std=c++20", "-O2", "-fPIC", "-shared", "-o", str(library)),
        *("-I", str(_INCLUDE), "-isystem", str(torch / "include")),
        *(str(source.absolute()) for source in sources),
        *("-L", str(torch / "lib"), "-Xlinker", "-rpath", "-Xlinker", str(torch / "lib")),
        *("-ltorch_cpu", "-lc10", *flags),
    ]


def _compiler() -> list[str]:
    """An op uses the standard C++ library, which Zig would spend minutes building."""
    if system.NAME == "windows":
        raise CompilerError("Ops in C++ cannot be built on Windows. Use Python for them, or WSL.")
    if command := settings.compiler():
        return command
    raise CompilerError(
        "No C++ compiler for ops was found: the one in Abele's extra has no ready C++ library. "
        "Install g++ or clang++, or name one in CXX, or write the op in Python."
    )


def _advice(output: str) -> str:
    if not any(f"<{name}/" in output for name in ("popart", "poplar", "popops")):
        return ""
    return " Code for Poplar runs only on an IPU: rewrite it with <abele/op.h>, or in Python."
