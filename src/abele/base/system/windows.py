"""Windows. `posix.py` says what each function is for."""

import _ctypes
import ctypes
import mmap
import msvcrt
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

assert sys.platform == "win32"

NAME = "windows"
LIBRARY_NAME = "{}.dll"
RENAMES_OPEN_FILES = False

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = HANDLE


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


# ---- The machine ---------------------------------------------------------------------------------


def cores() -> int:
    return os.cpu_count() or 1


def cpu_quota() -> int | None:
    return None


def architecture() -> str:
    # `platform.machine` gives the hardware's, though an Arm laptop may be emulating x86.
    return "aarch64" if sysconfig.get_platform() == "win-arm64" else "x86_64"


def description() -> str:
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def installed_compiler() -> str | None:
    # MinGW's GCC misaligns vectors on the stack, and the usual Clang takes MSVC's options.
    return None


# ---- Processes and signals -----------------------------------------------------------------------


def at_fork(**hooks: Callable[[], object]) -> None:
    """Nothing forks here."""


class _JobLimits(ctypes.Structure):
    """A JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("rest", ctypes.c_int64 * 15))


_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101
_thread = threading.local()


@contextmanager
def process_group() -> Iterator[Callable[..., subprocess.Popen]]:
    def start(command: Sequence[str | Path], **options: Any) -> subprocess.Popen:
        flags = subprocess.CREATE_NO_WINDOW | getattr(_thread, "priority", 0)
        started.append(subprocess.Popen(command, creationflags=flags, **options))
        # The handle that `Popen` holds keeps the number from being given to another process.
        if handle := _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, started[-1].pid):
            _kernel.AssignProcessToJobObject(job, HANDLE(handle))
            _kernel.CloseHandle(HANDLE(handle))
        return started[-1]

    started: list[subprocess.Popen] = []
    # The system kills a job when its handle closes, as it does however Python ends.
    job = HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
    try:
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        size = ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size))
        yield start
    finally:
        _kernel.CloseHandle(job)
        for process in started:
            process.kill()
            process.wait()


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    # `os.execve` would return to the shell at once. Ctrl-C reaches the command by itself.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    sys.exit(subprocess.call(command, env=variables))


def give_way() -> None:
    time.sleep(0)


def lower_priority() -> None:
    _thread.priority = subprocess.BELOW_NORMAL_PRIORITY_CLASS


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)


def set_python_handler(number: int, handler: Callable[[int, Any], Any]) -> None:
    signal.signal(number, handler)


def forget_children() -> None:
    """No signal says that a child has ended."""


# ---- Files ---------------------------------------------------------------------------------------


def is_private(folder: Path) -> bool:
    """Modes mean nothing here, and access lists are not read. A user's own folders are private."""
    return folder.is_dir()


def users_folder(name: str) -> Path:
    return platformdirs.user_state_path(name, appauthor=False, ensure_exists=True)


def create_file(path: Path, mode: int) -> int:
    return os.open(path, os.O_RDWR | os.O_BINARY | os.O_CREAT | os.O_EXCL, mode)


def open_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_BINARY)


def _position(offset: int) -> Any:
    """An OVERLAPPED."""
    return (ctypes.c_uint64 * 4)(0, 0, offset, 0)


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))


def read_at(descriptor: int, length: int, offset: int) -> bytes:
    data, count = ctypes.create_string_buffer(length), DWORD()
    _kernel.ReadFile(_handle(descriptor), data, length, ctypes.byref(count), _position(offset))
    return data.raw[: count.value]


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    count, file = DWORD(), _handle(descriptor)
    _checked(_kernel.WriteFile(file, data, len(data), ctypes.byref(count), _position(offset)))
    return count.value


# Nobody can read what is locked, so a record's lock is on bytes far beyond the end of the file.
_BEYOND = 1 << 40
_SHARED, _EXCLUSIVE, _LOCK_VIOLATION = 1, 3, 33


def _lock(descriptor: int, kind: int, length: int, offset: int) -> bool:
    done = _kernel.LockFileEx(_handle(descriptor), kind, 0, length, 0, _position(_BEYOND + offset))
    _checked(done or ctypes.get_last_error() == _LOCK_VIOLATION)
    return bool(done)


def lock_record(descriptor: int, length: int, offset: int) -> bool:
    while not _lock(descriptor, _EXCLUSIVE, length, offset):
        if is_record_locked(descriptor, length, offset):
            return False
        time.sleep(0.001)  # Another process was only asking.
    return True


def unlock_record(descriptor: int, length: int, offset: int) -> None:
    _checked(_kernel.UnlockFileEx(_handle(descriptor), 0, length, 0, _position(_BEYOND + offset)))


def is_record_locked(descriptor: int, length: int, offset: int) -> bool:
    if free := _lock(descriptor, _SHARED, length, offset):
        unlock_record(descriptor, length, offset)
    return not free


# ---- Memory and libraries ------------------------------------------------------------------------


def fresh_memory(length: int, huge: bool) -> mmap.mmap:
    return mmap.mmap(-1, length)


def return_freed_memory() -> None:
    """The heap does so by itself."""


def unload_library(handle: int) -> None:
    _ctypes.FreeLibrary(handle)
