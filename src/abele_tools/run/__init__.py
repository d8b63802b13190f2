"""Runs a program that expects the rest of Graphcore's SDK: Horovod, and libraries of Poplar ops.

A launcher adds `environment()` to the program's variables. Every Python process that inherits them
calls `install()` as it starts, so nothing here imports torch before the program does.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

_OPS, _LIBRARIES = "ABELE_OPS", "ABELE_OPS_LIBRARIES"


def environment(
    ops: Sequence[Path], libraries: Sequence[str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """The variables that make a Python process, and those that it starts, call `install`."""
    startup = str(Path(__file__).with_name("startup"))
    paths = inherited.get("PYTHONPATH")
    others = [path for path in paths.split(os.pathsep) if path != startup] if paths else []
    variables = {"PYTHONPATH": os.pathsep.join([startup, *others])}
    for name, added in ((_OPS, map(os.path.abspath, ops)), (_LIBRARIES, libraries)):
        if entries := dict.fromkeys([*_entries(name, inherited), *added]):
            variables[name] = "\n".join(entries)
    return variables


def install() -> None:
    """Stand in for Horovod, and for Poplar libraries if the launcher was given ops."""
    from abele_tools.run import imports

    imports.supply_horovod()
    ops, names = _entries(_OPS), _entries(_LIBRARIES)
    if ops or names:
        from abele_tools.run.libraries import Replacer

        Replacer(list(map(Path, ops)), names).install()


def _entries(variable: str, variables: Mapping[str, str] = os.environ) -> list[str]:
    return [entry for entry in variables.get(variable, "").split("\n") if entry]
