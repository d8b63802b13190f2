"""The environment variables that steer the engine, each read when it is needed."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast, get_args

import platformdirs

from abele.base import system
from abele.errors import AbeleError, CompilerError

Backend = Literal["auto", "native", "replay"]

TIMINGS, GRAPHS, CODE = 1, 2, 3


def backend() -> Backend:
    """The value of ABELE_BACKEND."""
    name = os.environ.get("ABELE_BACKEND", "").strip().lower() or "auto"
    if name not in get_args(Backend):
        raise AbeleError(f"ABELE_BACKEND is {name!r}. Set it to auto, native or replay.")
    return cast(Backend, name)


def products() -> str:
    """The value of ABELE_PRODUCTS: the type in which float32 matrices are multiplied."""
    name = os.environ.get("ABELE_PRODUCTS", "").strip().lower() or "float32"
    if name not in ("float32", "bfloat16"):
        raise AbeleError(f"ABELE_PRODUCTS is {name!r}. Set it to float32 or bfloat16.")
    return name


def cache_dir() -> Path:
    """Where compiled code is kept: ABELE_CACHE_DIR, or the user's own cache folder."""
    chosen = os.environ.get("ABELE_CACHE_DIR")
    try:
        return Path(chosen or platformdirs.user_cache_dir("abele", appauthor=False)).expanduser()
    except RuntimeError:  # A container may run as a user who has neither a name nor a HOME.
        return system.users_folder("abele-cache")


def compiler_words() -> list[str]:
    """CXX as a shell would split it, unless all of it names a program."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        return []
    if not shutil.which(chosen):
        with suppress(ValueError):
            return shlex.split(chosen.replace(os.sep, "/"))
    return [chosen]


def compiler() -> list[str] | None:
    """The command in CXX, or else the system's usual compiler, if it has one."""
    if not (command := compiler_words()):
        path = system.installed_compiler()
        return [path] if path else None
    if not shutil.which(command[0]):
        raise CompilerError(
            f"The C++ compiler {os.environ['CXX']!r}, which CXX names, was not found. "
            "Install it, or correct or unset CXX."
        )
    return command


def profile_dir() -> str:
    """The value of ABELE_PROFILE: the folder for profiles, or nothing if none is wanted."""
    return os.environ.get("ABELE_PROFILE", "")


def debugging(level: int) -> bool:
    """Whether ABELE_DEBUG asks for `level`: TIMINGS, GRAPHS or CODE."""
    text = os.environ.get("ABELE_DEBUG", "").strip() or "0"
    if not text.isdecimal():
        raise AbeleError(f"ABELE_DEBUG is {text!r}. Set it to 1 (timings), 2 (graphs) or 3 (code).")
    return int(text) >= level


def debug(level: int, text: object) -> None:
    """Print `text` to stderr if ABELE_DEBUG asks for `level`."""
    if debugging(level):
        print(f"[abele] {text}", file=sys.stderr)
