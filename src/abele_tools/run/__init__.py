"""Runs a program that expects the rest of Graphcore's SDK: Horovod, and libraries of Poplar ops.

A launcher adds `environment()` to the program's variables. Every Python process that inherits them
calls `install()` as it starts, so nothing here imports torch before the program does.
"""

import functools
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_OPS, _LIBRARIES, _PYTHON = "ABELE_RUN_OPS", "ABELE_RUN_LIBRARIES", "ABELE_RUN_PYTHON"
_STARTUP = str(Path(__file__).with_name("startup"))
COMMANDS = str(Path(__file__).with_name("bin"))
"""The folder of the stand-in for `make`."""


def environment(
    ops: Sequence[Path], libraries: Sequence[str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """The variables that make a Python process, and those that it starts, call `install`."""
    variables = {"PYTHONPATH": _with_first(_STARTUP, inherited.get("PYTHONPATH", ""))}
    if shutil.which("make", path=inherited.get("PATH", "")):
        variables |= {"PATH": _with_first(COMMANDS, inherited["PATH"]), _PYTHON: sys.executable}
    for name, added in ((_OPS, map(os.path.abspath, ops)), (_LIBRARIES, libraries)):
        variables[name] = "\n".join(dict.fromkeys([*_entries(name, inherited), *added]))
    return variables


def install() -> None:
    """Stand in for Horovod, for Poplar libraries, and for what Python had when they were made."""
    from abele_tools.run import imports
    from abele_tools.run.libraries import Replacer

    imports.supply_horovod()
    imports.after_import(["subprocess"], _pass_on)
    imports.after_import(["sysconfig"], _restore_suffix)
    ops, names = _entries(_OPS, os.environ), _entries(_LIBRARIES, os.environ)
    Replacer(list(map(Path, ops)), names).install()


def _restore_suffix(sysconfig: ModuleType) -> None:
    """`SO` is the name that `EXT_SUFFIX` also had before Python 3.11."""
    variables = sysconfig.get_config_vars()
    variables.setdefault("SO", variables["EXT_SUFFIX"])


def _pass_on(subprocess: ModuleType) -> None:
    """Reach children that inherit this process's variables, but are given another PYTHONPATH."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_startup(process: Any, *args: Any, **options: Any) -> None:
        variables = os.environ if options.get("env") is None else options["env"]
        if _OPS in set(variables):
            paths = _with_first(_STARTUP, os.fsdecode(variables.get("PYTHONPATH", "")))
            if paths != variables.get("PYTHONPATH"):
                options["env"] = {**variables, "PYTHONPATH": paths}
        start(process, *args, **options)

    subprocess.Popen.__init__ = start_with_startup


def _with_first(folder: str, paths: str) -> str:
    others = [path for path in paths.split(os.pathsep) if path != folder] if paths else []
    return os.pathsep.join([folder, *others])


def _entries(name: str, variables: Mapping[str, str]) -> list[str]:
    return [entry for entry in variables.get(name, "").split("\n") if entry]
