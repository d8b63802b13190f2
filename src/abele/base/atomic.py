"""Writes files so that a reader, or a crash, finds either the old one or all of the new."""

import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from abele.base import system
from abele.base.signals import signals_deferred


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, if the block succeeds."""
    with replacing_together() as new_file:
        yield new_file(path)


@contextmanager
def replacing_together() -> Iterator[Callable[[Path], BinaryIO]]:
    """A function that makes such files. None takes its place until all are on the disk."""
    begun: list[tuple[BinaryIO, Path, Path]] = []

    def new_file(path: Path) -> BinaryIO:
        if path.exists() and not path.is_file():  # A pipe or a device must stay one.
            return cleanup.enter_context(path.open("wb"))
        path = path.resolve()
        prefix = f".{zlib.crc32(os.fsencode(path.name)):08x}"
        _remove_abandoned(path.parent, prefix)
        partial = path.with_name(f"{prefix}.{uuid.uuid4().hex}.partial")
        cleanup.callback(partial.unlink, missing_ok=True)
        file = cleanup.enter_context(partial.open("xb"))
        with suppress(OSError):
            filelock.lock_descriptor(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
        begun.append((file, partial, path))
        return file

    with ExitStack() as cleanup:
        yield new_file
        for file, _, _ in begun:
            file.flush()
            os.fsync(file.fileno())
        with signals_deferred():
            for file, partial, path in begun:
                if not system.RENAMES_OPEN_FILES:
                    file.close()
                partial.replace(path)
        for folder in {path.parent for _, _, path in begun}:
            _sync_names(folder)


def _sync_names(folder: Path) -> None:
    """Make renames outlast a power cut, as the caller may now delete an older checkpoint."""
    with suppress(OSError):  # Not every file system can, and the files are in place.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed writers of one file left. A live writer locks its own before it writes."""
    for partial in folder.glob(f"{prefix}.*.partial"):
        with suppress(OSError):
            with partial.open("r+b") as file:
                begun = partial.stat().st_size
                abandoned = begun and filelock.lock_descriptor(file.fileno(), blocking=False)
            if abandoned:
                partial.unlink()
