"""The locks behind leases: one file for each torch device, one record in it for each share.

They are the system's record locks, which belong to a process and end with it. They do not keep
threads apart, and closing any descriptor of a file may drop them all: so this module keeps a table
of what the process holds, opens each file once and never closes it.
"""

import contextlib
import os
import shlex
import stat
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from abele.base import system
from abele.errors import AbeleError

_RECORD_BYTES = 512

_descriptors: dict[tuple[int, int], int] = {}
_taken_by: dict["Slot", threading.Thread] = {}
# Reentrant, because garbage collection can release a lease at any moment.
_mutex = threading.RLock()


class Holder(NamedTuple):
    """The process that holds a device."""

    pid: int
    command: str


class Slot(NamedTuple):
    """The lock of one device."""

    descriptor: int
    offset: int

    def take(self) -> bool:
        """Lock the device for this process, unless it has a holder."""
        with _mutex:
            if self in _taken_by or not system.lock_record(*self._record):
                return False
            _taken_by[self] = threading.current_thread()
            self._write(f"{os.getpid()} {shlex.join(sys.orig_argv)}")
            return True

    def give_back(self) -> None:
        """Unlock a device that `take` locked."""
        with _mutex:
            self._write("")
            system.unlock_record(*self._record)
            del _taken_by[self]

    def own_thread(self) -> threading.Thread | None:
        """The thread that took the device, if this process holds it."""
        return _taken_by.get(self)

    def is_free(self) -> bool:
        """Whether the device has no holder. Asking does not disturb other processes."""
        return self not in _taken_by and not system.is_record_locked(*self._record)

    def holder(self) -> Holder | None:
        """Who holds the device. The pid is 0 if the holder has not written its name yet."""
        if self.is_free():
            return None
        record = system.read_at(*self._record).rstrip(b"\0")
        pid, _, command = record.decode(errors="replace").partition(" ")
        # Another user's command line must not be able to steer this user's terminal.
        command = "".join(char if char.isprintable() else " " for char in command)
        return Holder(int(pid) if pid.isdecimal() else 0, command)

    @property
    def _record(self) -> tuple[int, int, int]:
        return self.descriptor, _RECORD_BYTES, self.offset

    def _write(self, text: str) -> None:
        record = text.encode(errors="replace")[:_RECORD_BYTES].ljust(_RECORD_BYTES, b"\0")
        # The name is a courtesy to other processes: a full disk must not cost the lease.
        with contextlib.suppress(OSError):
            system.write_at(self.descriptor, record, self.offset)


def slots_of(file_names: list[str]) -> list[Slot]:
    """A slot for each name. Repeats of a name are successive records of that file."""
    try:
        folder = _pool_folder()
        files = {name: _descriptor(folder / f"{name}.lock") for name in set(file_names)}
    except OSError as error:
        raise AbeleError(
            f"The device pool's lock files cannot be opened ({error}). "
            "Set ABELE_POOL_DIR to a local folder that you can write to."
        ) from None
    used = dict.fromkeys(files, 0)
    slots = []
    for name in file_names:
        slots.append(Slot(files[name], used[name] * _RECORD_BYTES))
        used[name] += 1
    return slots


def _pool_folder() -> Path:
    chosen = os.environ.get("ABELE_POOL_DIR")
    if not chosen:
        return system.users_folder("abele-pool")
    folder = Path(chosen).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _descriptor(path: Path) -> int:
    with _mutex:
        try:
            # Whoever may write to the folder may lease its devices.
            mode = stat.S_IMODE(path.parent.stat().st_mode) & 0o666
            descriptor = system.create_file(path, mode)
        except FileExistsError:
            found = path.lstat()
            if (found.st_dev, found.st_ino) in _descriptors:
                return _descriptors[found.st_dev, found.st_ino]
            descriptor = system.open_file(path)
        opened = os.fstat(descriptor)
        return _descriptors.setdefault((opened.st_dev, opened.st_ino), descriptor)


def _start_afresh() -> None:
    global _mutex
    _mutex = threading.RLock()
    _taken_by.clear()


system.at_fork(after_in_child=_start_afresh)
