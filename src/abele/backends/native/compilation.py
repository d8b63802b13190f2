"""Builds a program's source and the parts of the library that it calls into one shared library."""

import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache as remembered
from pathlib import Path

from abele.backends.native import cache, toolchain
from abele.backends.native.kernels import library
from abele.backends.native.source import Source
from abele.base import system
from abele.errors import CompilerError
from abele.ir import interface
from abele.ir.program import Program

_INCLUDE = Path(__file__).parent / "include"

_PROGRAM_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-fno-math-errno", "-w"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-tree-vectorize"),
    # These passes take a quarter of GCC's time, and do nothing for loops of explicit vectors.
    *("-fno-schedule-insns2", "-fno-gcse", "-fno-tree-vrp", "-fno-expensive-optimizations"),
    # A value that two kernels each compute must be the same in both.
    "-ffp-contract=off",
)
_COMMON_FLAGS = ("-pipe", "-fvisibility=hidden", "-fno-stack-protector")
_EXACT_FLAGS = ("-O2", "-fno-fast-math", "-fno-unsafe-math-optimizations")
"""These undo any fast-math in CXX, which in linking would also change how the process rounds."""
_MOST_FILES = 8
_MANY_NODES = 1000
"""A program with fewer is generated too soon for the compiler to get much done meanwhile."""

_begun: ContextVar[dict[Path, threading.Thread]] = ContextVar("begun")


def cached(source: Source) -> Path | None:
    """The library for `source`, if it has been built. This needs no compiler."""
    return cache.find(program_key(source))


def probably_cached(program: Program) -> bool:
    """Whether a program with the same outline has been built. This generates no code."""
    return cache.find(_outline_key(program)) is not None


def build(source: Source, cancel: threading.Event | None = None) -> Path:
    """The library for `source`, compiled now unless it is cached. It needs only the C library."""
    if path := cached(source):
        return path
    with _workplace() as folder:
        path = cache.keep(program_key(source), _compile(source, folder, cancel))
        (mark := folder / "outline.seen").touch()
        cache.keep(_outline_key(source.program), mark)
        return path


@contextmanager
def library_begun(program: Program, cancel: threading.Event) -> Iterator[None]:
    """Compile the parts that nearly every program needs, while the block generates and builds."""
    nodes = sum(len(segment.graph.nodes) for segment in program.segments)
    if nodes < _MANY_NODES or probably_cached(program):
        yield
        return

    def compile_parts() -> None:
        with suppress(CompilerError), _workplace() as folder:  # A build reports it, if it matters.
            _make_objects(parts, [], folder, cancel)

    parts, thread = _parts(["gemm"]), threading.Thread(target=compile_parts, daemon=True)
    token = _begun.set(dict.fromkeys(parts, thread))
    thread.start()
    try:
        yield
    finally:
        _begun.reset(token)
        thread.join()


def build_file(file: Path, cancel: threading.Event | None = None) -> Path:
    """The library for one C++ file, which may use the headers in `include`. It is cached too."""
    key = _key(_read(file))
    if path := cache.find(key):
        return path
    with _workplace() as folder:
        target = folder / "file.o"
        toolchain.run([_compiling(file, target, _PROGRAM_FLAGS)], folder, cancel)
        return cache.keep(key, _link([target], folder, cancel))


@contextmanager
def _workplace() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="abele-", ignore_cleanup_errors=True) as name:
            yield Path(name)
    except OSError as error:
        raise CompilerError(
            f"The compiled program could not be written: {error}. "
            "Make room in the folder for temporary files, or set TMPDIR to another."
        ) from error


def _compile(source: Source, folder: Path, cancel: threading.Event | None) -> Path:
    objects, jobs = [], []
    for number, text in enumerate(source.files(min(system.cores(), _MOST_FILES))):
        file = folder / f"program{number}.cpp"
        file.write_text(text, encoding="utf-8")
        objects.append(file.with_suffix(".o"))
        jobs.append(_compiling(file, objects[-1], _PROGRAM_FLAGS))
    parts, begun = _parts(source.library_calls), _begun.get({})
    _make_objects([part for part in parts if part not in begun], jobs, folder, cancel)
    if awaited := [part for part in parts if part in begun]:
        begun[awaited[0]].join()
        _make_objects(awaited, [], folder, cancel)
    return _link([*objects, *(folder / f"{part.stem}.o" for part in parts)], folder, cancel)


def _make_objects(
    parts: Sequence[Path],
    jobs: list[list[str | Path]],
    folder: Path,
    cancel: threading.Event | None,
) -> None:
    """Put the library's `parts` in `folder`, compiling any that the cache lacks beside `jobs`."""
    (folder / "interface.h").write_text(interface.header(), encoding="utf-8")
    missing: dict[int, tuple[str, Path]] = {}
    for part in parts:
        key, target = _key(_read(part), *toolchain.compiler()), folder / f"{part.stem}.o"
        if found := cache.find(key):
            target.write_bytes(found.read_bytes())
        else:
            missing[len(jobs)] = key, target
            jobs.append(_compiling(part, target, library.FLAGS))

    def keep(job: int) -> None:
        # At once, so that runs too short to finish a build still bring the next one nearer.
        if job in missing and missing[job][1].exists():
            cache.keep(*missing[job])

    if jobs:
        toolchain.run(jobs, folder, cancel, keep)


def _link(objects: Sequence[Path], folder: Path, cancel: threading.Event | None) -> Path:
    result = folder / "program.so"
    toolchain.link([*_EXACT_FLAGS, *objects, "-o", result], folder, cancel)
    if not result.exists():
        raise CompilerError("The C++ compiler wrote no library. Check that CXX names a compiler.")
    return result


def _compiling(file: Path, target: Path, flags: Sequence[str]) -> list[str | Path]:
    includes = [f"-I{folder}" for folder in (_INCLUDE, library.DIRECTORY, target.parent)]
    flags = (*_EXACT_FLAGS, *flags, *_COMMON_FLAGS, *toolchain.target_flags())
    return [*flags, *includes, "-c", file, "-o", target]


def _parts(calls: Iterable[str]) -> list[Path]:
    return [_INCLUDE / "runtime.cpp", *library.sources(calls)]


def program_key(source: Source) -> str:
    """Equal wherever `source` would be built into an equivalent library."""
    return _key(source.code, *map(_read, _parts(source.library_calls)))


def _outline_key(program: Program) -> str:
    return _key(repr(program.slots), *(str(len(each.graph.nodes)) for each in program.segments))


def _key(*texts: str) -> str:
    """Covers `texts` and all else that compiled code depends on."""
    flags: tuple[str, ...] = (
        *_PROGRAM_FLAGS,
        *library.FLAGS,
        *_COMMON_FLAGS,
        *toolchain.target_flags(),
    )
    flags += (*_EXACT_FLAGS, *toolchain.chosen_flags())
    return cache.checksum(
        "\0".join((*texts, *flags, _headers(), toolchain.host_fingerprint())).encode()
    )


@remembered
def _headers() -> str:
    paths = [
        path for folder in (_INCLUDE, library.DIRECTORY) for path in sorted(folder.rglob("*.h"))
    ]
    return "\0".join([interface.header(), *map(_read, paths)])


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
