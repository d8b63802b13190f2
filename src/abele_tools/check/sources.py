"""Finds a program's files, and parses its scripts and notebooks."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from abele_tools import poplar
from abele_tools.check.findings import Finding, Place, Verdict

_SUFFIXES = (".py", ".ipynb", *poplar.SOURCE_SUFFIXES)
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+=[ \t]*)?[%!?](?:.*\\\n)*.*|^[\w.]+\?+$", re.MULTILINE)
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun")


class Script(NamedTuple):
    """A Python file, or a notebook's cells in order."""

    file: Path
    tree: ast.Module
    cells: dict[ast.AST, int]
    faults: list[Finding]

    def place(self, node: Any) -> Place:
        # In a chain of calls over several lines, a name is on the last line of its node.
        line = node.end_lineno if isinstance(node, ast.Attribute) else node.lineno
        return Place(self.file, line or node.lineno, self.cells.get(node, 0))


def files_under(folder: Path) -> Iterator[Path]:
    """The sources in a folder, apart from hidden folders and installed packages."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_own(Path(parent, name)))
        paths = (Path(parent, name) for name in sorted(names) if name.endswith(_SUFFIXES))
        yield from filter(os.path.isfile, paths)


def _is_own(folder: Path) -> bool:
    installed = any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))
    return not (installed or folder.name.startswith(".") or folder.name in _SKIPPED)


def local_files(folder: Path, module: str) -> list[Path]:
    """The files in `folder` that importing `module` from there would run."""
    parts = module.split(".")
    stems = [folder.joinpath(*parts[: end + 1]) for end in range(len(parts)) if parts[end]]
    files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
    return list(filter(os.path.isfile, files))


def imported_files(script: Script, root: Path) -> Iterator[Path]:
    """The program's own modules that a script imports, when the program starts in `root`."""
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            up = Path(os.path.normpath(script.file.parent.joinpath(*[".."] * (level - 1))))
            for alias in node.names:
                name = f"{module}.{alias.name}" if module else alias.name
                yield from local_files(up if level else root, name)


def parse(file: Path) -> Script:
    script = Script(file, ast.Module([], []), {}, [])
    try:
        data = file.read_bytes()
        pieces = list(_cells(data)) if file.suffix == ".ipynb" else [(0, data)]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not a Jupyter notebook"
        script.faults.append(Finding(Place(file), Verdict.PORT, f"Cannot be read: {reason}."))
        return script
    for cell, source in pieces:
        try:
            tree = _parsed(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            place = Place(file, getattr(error, "lineno", None) or 1, cell)
            text = f"Python cannot parse this: {getattr(error, 'msg', error)}."
            script.faults.append(Finding(place, Verdict.PORT, text))
        else:
            script.tree.body.extend(tree.body)
            script.cells.update(dict.fromkeys(ast.walk(tree) if cell else (), cell))
    return script


def _parsed(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)  # Given bytes, it honours a BOM and a declared encoding.
        except SyntaxError:
            if isinstance(source, bytes):
                raise
            return ast.parse(_MAGIC.sub(_passed_over, source))


def _passed_over(magic: re.Match[str]) -> str:
    return f"{magic[1] or ''}pass" + "\n" * magic[0].count("\n")


def _cells(notebook: bytes) -> Iterator[tuple[int, str | bytes]]:
    for number, cell in enumerate(json.loads(notebook)["cells"], 1):
        source = "".join(cell["source"]).replace("\r\n", "\n")
        other_language = source.lstrip().startswith("%%")
        if cell["cell_type"] == "code" and (
            not other_language or source.lstrip().startswith(_PYTHON_CELLS)
        ):
            yield number, source
