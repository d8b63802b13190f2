"""Stands in for `cppimport`, and for Graphcore's wrapper of it, where the source is Poplar's."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from abele_tools import poplar
from abele_tools.run import imports

_ModuleData = dict[str, Any]


def wrap_cppimport(replace: Callable[[str], None], importer: ModuleType) -> None:
    """Take a Poplar source as built, and tell `replace` of the library that it would have made."""

    def instead_of(name: str, action: Callable[[_ModuleData], Any]) -> None:
        if (usual := getattr(importer, name, None)) is None:  # An older cppimport.
            return

        @functools.wraps(usual)
        def act(*args: Any, **kwargs: Any) -> Any:
            data = kwargs.get("module_data") or args[-1]
            if not poplar.include_line(Path(data["filepath"])):
                return usual(*args, **kwargs)
            replace(data["ext_path"])
            return action(data)

        setattr(importer, name, act)

    instead_of("is_build_needed", lambda data: False)
    instead_of("build_safely", lambda data: None)
    instead_of("load_module", _load_extension)


def _load_extension(data: _ModuleData) -> None:
    """An extension module with no functions, but for the one that Graphcore's loaders need."""
    module = data["module"] = ModuleType(data["fullname"])

    def refuse(name: str) -> Any:
        raise AttributeError(f"{data['filepath']} needs Poplar, so there is no {name!r} in it.")

    vars(module)["__getattr__"] = refuse
    if '"sdk_version_hash"' in poplar.read(Path(data["filepath"])):
        vars(module)["sdk_version_hash"] = lambda: "abele"  # Part of the key of a cache.
    imports.supply(module)


def wrap_load_lib(utilities: ModuleType) -> None:
    """Graphcore's `load_lib` compiles against Poplar before it gets as far as cppimport."""
    build_and_load = utilities.load_lib

    @functools.wraps(build_and_load)
    def load_lib(filepath: str, *args: Any, **kwargs: Any) -> Any:
        if poplar.include_line(Path(filepath)):
            return ctypes.CDLL(str(Path(filepath).absolute().with_suffix(".so")))
        return build_and_load(filepath, *args, **kwargs)

    vars(utilities)["load_lib"] = load_lib
