"""Recognises what was written for Poplar: C++ sources, build commands and shared libraries."""

import os
import re
from pathlib import Path

SOURCE_SUFFIXES = (".cpp", ".cc", ".cxx", ".hpp", ".h")

_PARTS = "popart|poplar|poplin|popnn|popops|poprand|popsparse|poputil|poplibs|popxl|poprithms|gcl"
_INCLUDE = re.compile(rf'^[ \t]*#[ \t]*include[ \t]*[<"](?:{_PARTS})/', re.MULTILINE)
_OWN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)
_BUILD = re.compile(rf"(?<!\S)(?:-l(?:{_PARTS})|popc)(?!\S)")
_LOAD_FAILURE = re.compile(
    rf"(?<![\w/])lib(?:{_PARTS})(?:_\w+)?\.so|undefined symbol: _Z\w*?\d(?:{_PARTS})\d"
)
_OPS_NAME = re.compile(r"(?:^|[_-])(?:lib)?(?:custom)?ops?(?:$|[_-])", re.IGNORECASE)


def read(path: Path) -> str:
    """The text of a source file in any encoding that extends ASCII, or none if there is no file."""
    try:
        return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def include_line(source: Path) -> int | None:
    """The line at which a C++ file includes Poplar, itself or through a header of its own."""
    text = read(source)
    own = (m for m in _OWN_INCLUDE.finditer(text) if _INCLUDE.search(read(source.parent / m[1])))
    found = _INCLUDE.search(text) or next(own, None)
    return None if found is None else text.count("\n", 0, found.start()) + 1


def is_in_build(commands: str) -> bool:
    """Whether a makefile or a command links with Poplar or runs its compiler."""
    return _BUILD.search(commands) is not None


def is_cause_of(error: OSError) -> bool:
    """Whether a library did not load for want of Poplar."""
    return _LOAD_FAILURE.search(str(error)) is not None


def is_linked(library: Path) -> bool:
    """Whether a shared library names one of Poplar's as a dependency."""
    return _LOAD_FAILURE.search(read(library)) is not None


def library_stem(library: Path) -> str:
    return library.name.partition(".")[0]


def is_named_as_ops(library: Path) -> bool:
    return _OPS_NAME.search(library_stem(library)) is not None


def has_sources(library: Path) -> bool:
    """Whether a library, which need not exist, would be built from Poplar code near it."""
    stem = library_stem(library)
    folders = Path(os.path.abspath(library)).parents[:4]
    stems = {stem, stem.removeprefix("lib")}
    sources = (folder / f"{name}.cpp" for folder in folders for name in stems)
    makefiles = (read(folder / "Makefile") for folder in folders)
    return any(map(include_line, sources)) or any(
        library.name in text and is_in_build(text) for text in makefiles
    )
