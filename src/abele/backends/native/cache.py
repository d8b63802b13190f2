"""Compiled files on disk, by key. An entry that is damaged, or cannot be kept, is just absent.

An entry's name holds its key and the checksum of its contents, so it appears whole or not at all,
and processes that fill the cache at once need no lock.
"""

import atexit
import os
import re
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from abele.base import settings, system
from abele.errors import AbeleError

SIZE_LIMIT = 512 << 20
"""The bytes beyond which the entries that were used longest ago are removed."""

_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.(so|o|seen)|partial-\w+")
_IN_USE = 60
"""The seconds for which an entry that was just used is safe from removal."""


class Usage(NamedTuple):
    """What the cache holds."""

    folder: Path
    entries: int
    bytes: int


def folder() -> Path:
    return settings.cache_dir().absolute() / "native"


def checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def find(key: str) -> Path | None:
    """The intact file stored under `key`, if there is one."""
    for place in (folder(), *_stand_ins.values()):
        with suppress(OSError):
            for path in sorted(place.glob(f"{key}-*")) if system.is_private(place) else ():
                if path.stem == f"{key}-{checksum(path.read_bytes())}":
                    with suppress(OSError):
                        os.utime(path)
                    return path
                path.unlink()
    return None


def keep(key: str, built: Path) -> Path:
    """Store a copy of the file `built` under `key`, in the cache or else for this process."""
    data = built.read_bytes()
    name = f"{key}-{checksum(data)}{built.suffix}"
    try:
        settings.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        path = _write(folder(), name, data)
    except OSError:
        return _write(_stand_in(), name, data)
    _trim()
    return path


def usage() -> Usage:
    sizes = [status.st_size for _, status in _entries()]
    with suppress(OSError):
        sizes += [path.lstat().st_size for path in _gpu_folder().rglob("*") if path.is_file()]
    return Usage(folder().parent, len(sizes), sum(sizes))


def clear() -> None:
    """Remove every entry. Programs that are running go on, and on Windows their code stays."""
    try:
        with ExitStack() as removals:  # It tries them all, though one may fail.
            for path, _ in _entries():
                removals.callback(path.unlink, missing_ok=True)
        if _gpu_folder().exists():
            shutil.rmtree(_gpu_folder())
    except OSError as error:
        raise AbeleError(f"The cache could not be cleared: {error}") from error


def _gpu_folder() -> Path:
    """Where Inductor keeps what it compiles for GPUs."""
    return settings.cache_dir() / "inductor"


def _write(place: Path, name: str, data: bytes) -> Path:
    place.mkdir(mode=0o700, exist_ok=True)
    if not system.is_private(place):
        raise PermissionError(f"Other users can write to {place}.")
    descriptor, partial = tempfile.mkstemp(prefix="partial-", dir=place)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, place / name)
    finally:
        Path(partial).unlink(missing_ok=True)
    return place / name


_stand_ins: dict[int, Path] = {}


def _stand_in() -> Path:
    """A folder that lasts as long as this process."""
    owner = os.getpid()
    if owner not in _stand_ins:
        _stand_ins[owner] = Path(tempfile.mkdtemp(prefix="abele-"))
        atexit.register(_remove, _stand_ins[owner], owner)
    return _stand_ins[owner]


def _remove(place: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(place, ignore_errors=True)


def _entries() -> list[tuple[Path, os.stat_result]]:
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            with suppress(OSError):
                if _ENTRY.fullmatch(path.name):
                    found.append((path, path.stat()))
    return found


def _trim() -> None:
    total, now = 0, time.time()
    for path, status in sorted(_entries(), key=lambda entry: -entry[1].st_mtime):
        total += status.st_size
        if total > SIZE_LIMIT and now - status.st_mtime > _IN_USE:
            with suppress(OSError):
                path.unlink()
