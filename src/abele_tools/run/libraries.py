"""Puts custom ops written in Python in the place of the Poplar libraries that a program loads.

A program cannot be edited to ask for this, so the calls by which it finds, builds and loads a
library are wrapped, here and nowhere else. They act as usual on any other file.
"""

import ctypes
import functools
import genericpath
import importlib.util
import os
import re
import shlex
import site
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from abele_tools import poplar
from abele_tools.run import building, make
from abele_tools.run.imports import after_import


class Replacer:
    def __init__(self, files: Sequence[Path], names: Sequence[str]) -> None:
        self._files, self._names = files, {os.path.basename(name) for name in names}
        self._unloaded = list(enumerate(files))
        self._announced: set[str] = set()
        self._unbuilt: set[str] = set()
        """The libraries that cppimport was kept from building."""

    def install(self) -> None:
        for name in ("exists", "isfile"):
            wrapped = self._finding(getattr(os.path, name))
            setattr(os.path, name, wrapped)
            setattr(genericpath, name, wrapped)  # Where pickle looks for it.
        for name in ("exists", "is_file"):
            setattr(Path, name, self._finding(getattr(Path, name)))
        self._wrap_loading(ctypes.CDLL)
        self._wrap_make(subprocess.Popen)
        after_import(["poptorch", "popart"], lambda module: self._load_ops())
        wrap_cppimport = functools.partial(building.wrap_cppimport, self._leave_unbuilt)
        after_import(["cppimport.importer"], wrap_cppimport)
        after_import(["examples_utils.load_lib_utils.load_lib_utils"], building.wrap_load_lib)

    def _leave_unbuilt(self, library: str) -> None:
        self._unbuilt.add(os.path.abspath(library))
        self._announce(library, "needs Poplar")

    def _load_ops(self) -> None:
        while self._unloaded:
            number, file = self._unloaded.pop(0)
            loader = SourceFileLoader(f"abele_ops_{number}", str(file))
            spec = importlib.util.spec_from_loader(loader.name, loader)
            assert spec is not None
            module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
            sys.path.insert(0, str(file.parent))  # For the modules beside it.
            try:
                exec(loader.source_to_code(file.read_bytes(), file), vars(module))
            except Exception as error:
                # Programs catch ImportError and OSError here, to go on without an IPU.
                raise RuntimeError(f"The ops in {file} could not be loaded: {error}") from error
            finally:
                sys.path.remove(str(file.parent))

    def _is_missing_ops(self, name: Any) -> bool:
        """Whether `name` is a library of Poplar ops that was never built."""
        if not isinstance(name, str | bytes | os.PathLike):
            return False
        text = os.fsdecode(name)
        if not text.endswith(".so") or "\0" in text or os.path.lexists(text):
            return False
        path = Path(os.path.abspath(text))
        if path.name in self._names or str(path) in self._unbuilt:
            return True
        # Installed packages, such as torch's own, look for optional libraries too.
        if any(map(path.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
            return False
        if poplar.has_sources(path):
            return True
        # A name alone may be that of a library for Abele, which the program is about to build.
        stem = _letters(poplar.library_stem(path).removeprefix("lib"))
        return bool(self._files or self._names) and (
            stem in self._op_names or poplar.is_named_as_ops(path)
        )

    @functools.cached_property
    def _op_names(self) -> set[str]:
        """Read from the text, since running the files would import torch."""
        text = "".join(map(poplar.read, self._files))
        pattern = r"""(?:register\(\s*[^,()]+,\s*["']|["']\w+::)(\w+)"""
        return set(map(_letters, re.findall(pattern, text)))

    def _announce(self, library: Any, state: str) -> None:
        path = os.path.abspath(os.fsdecode(library))
        if path not in self._announced:
            self._announced.add(path)
            files = ", ".join(file.name for file in self._files)
            instead = f"{files} stands in for it" if files else "only Abele's own ops are used"
            print(f"[abele] {path} {state}: {instead}.", file=sys.stderr)

    def _finding(self, check: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(check)
        def find(path: Any, **options: Any) -> bool:
            if check(path, **options):
                return True
            if replaced := self._is_missing_ops(path):
                self._announce(path, "is missing")
            return replaced

        return find

    def _wrap_loading(self, library_class: Any) -> None:
        load, look_up = library_class.__init__, library_class.__getitem__

        @functools.wraps(load)
        def load_or_replace(library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
            try:
                load(library, name, *args, **kwargs)
                return
            except OSError as error:
                if self._is_missing_ops(name) and not _is_the_systems(os.fsdecode(name)):
                    self._announce(name, "is missing")
                elif poplar.is_cause_of(error) or Path(os.fsdecode(name)).name in self._names:
                    self._announce(name, "needs Poplar")
                else:
                    raise
            library._replaced = True
            self._load_ops()

        @functools.wraps(look_up)
        def look_up_or_refuse(library: Any, symbol: Any) -> Any:
            if vars(library).get("_replaced"):
                raise AttributeError(
                    f"{library._name} was replaced by Python ops, so it has no function {symbol!r}."
                )
            return look_up(library, symbol)

        library_class.__init__, library_class.__getitem__ = load_or_replace, look_up_or_refuse

    def _wrap_make(self, process_class: Any) -> None:
        start = process_class.__init__

        @functools.wraps(start)
        def start_unless_for_poplar(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            if instead := make.stand_in(args, options):
                self._announce(options.get("cwd") or ".", make.SKIPPED)
                args = [shlex.join(instead)] if options.get("shell") else instead
            start(process, args, *rest, **options)

        process_class.__init__ = start_unless_for_poplar


def _is_the_systems(name: str) -> bool:
    """Whether a name is of the kind that is looked up among the system's libraries."""
    return name.startswith("lib") and os.sep not in name and "custom" not in name


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
