"""Keeps the earlier paths of moved modules working, for imports and for pickles."""

import sys
from collections.abc import Mapping
from importlib import import_module


def keep_paths(moved: Mapping[str, str]) -> None:
    """Make each earlier path name the module that is now at the path given for it."""
    for earlier, now in moved.items():
        package, _, name = earlier.rpartition(".")
        module = sys.modules[earlier] = import_module(now)
        setattr(sys.modules[package], name, module)
