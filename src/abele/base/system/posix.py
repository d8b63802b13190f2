"""Linux and macOS."""

import _ctypes
import ctypes
import errno
import fcntl
import mmap
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

assert sys.platform != "win32"

NAME = "macos" if sys.platform == "darwin" else "linux"
LIBRARY_NAME = "lib{}.dylib" if sys.platform == "darwin" else "lib{}.so"
RENAMES_OPEN_FILES = True

# ---- The machine ---------------------------------------------------------------------------------


def cores() -> int:
    """How many cores this process, and so its children, may use."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(count, cpu_quota() or count)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that this process's control groups allow, if they set a limit."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kinds, group = line.split(":", 2)
            if kinds and "cpu" not in kinds.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("cpu" if kinds else "")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if kinds else ("cpu.max",)
            # A container may see its own group as the root, under the host's name for it.
            for place in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):
                    text = " ".join((mount / place / name).read_text() for name in names)
                    time, period = map(int, text.split())
                    limits += [max(1, round(time / period))] * (time > 0)
    return min(limits, default=None)


def architecture() -> str:
    """The processor that this Python was built for, by its name on Linux."""
    return platform.machine().replace("arm64", "aarch64")


def description() -> str:
    """What the system says of itself and the processor, as far as compiled code depends on it."""
    if sys.platform == "darwin":
        return platform.mac_ver()[0].partition(".")[0]
    features = ""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return " ".join([*sorted(features.split()), *platform.libc_ver()])


def installed_compiler() -> str | None:
    """The first usual C++ compiler on the path."""
    for path in filter(None, map(shutil.which, ("c++", "g++", "clang++"))):
        # Until Apple's tools are installed, these only offer to install them.
        is_stub = sys.platform == "darwin" and path.startswith("/usr/bin/")
        if not is_stub or _has_apple_tools():
            return path
    return None


def _has_apple_tools() -> bool:
    return not subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode


# ---- Processes and signals -----------------------------------------------------------------------

at_fork = os.register_at_fork

# A loader's worker that was forked while a process starts would hold the pipe on which `Popen`
# waits for the start to be over, and so stall it for as long as the worker lived.
_starting = threading.RLock()
at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


@contextmanager
def process_group() -> Iterator[Callable[..., subprocess.Popen]]:
    """Gives a `Popen` whose processes and their children die with the block, or with Python."""

    def start(command: Sequence[str | Path], **options: Any) -> subprocess.Popen:
        with _starting:
            started.append(subprocess.Popen(command, process_group=group, **options))
        return started[-1]

    started: list[subprocess.Popen] = []
    group = 0
    # The leader kills the group when its input closes, as it does however Python ends.
    with start(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE) as leader:
        group = leader.pid
        try:
            yield start
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
            for process in started:
                process.wait()


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Let `command` take this process's place, with its console and its exit status."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), variables)


give_way = os.sched_yield


def lower_priority() -> None:
    """Slow this thread and the processes that it starts, where a thread has its own priority."""
    if sys.platform == "linux":
        os.nice(10)


STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
"""Those that people, terminals and job schedulers send to stop a program or to make it save."""

_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_int64 * 32
"""More room than a `struct sigaction` takes on any system."""


def set_python_handler(number: int, handler: Callable[[int, Any], Any]) -> None:
    """Change only Python's handler. `signal.signal` also drops any that C code put in front."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def forget_children() -> None:
    """Take away any handler of the signal that says that a child has ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


# ---- Files ---------------------------------------------------------------------------------------


def is_private(folder: Path) -> bool:
    """Whether only this user, or the administrator, can have put files in `folder`."""
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def users_folder(name: str) -> Path:
    """A folder on this machine that all of the user's processes agree on, made if need be."""
    # Not TMPDIR or XDG_RUNTIME_DIR: they differ between one user's jobs.
    folder = Path(f"/tmp/{name}-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def create_file(path: Path, mode: int) -> int:
    """The descriptor of a file that did not exist, with `mode` whatever the umask."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    os.fchmod(descriptor, mode)
    return descriptor


def open_file(path: Path) -> int:
    """The descriptor of a file that is not a link, for reading and writing."""
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW)


read_at, write_at = os.pread, os.pwrite

# Record locks belong to a process. The kernel drops them when it dies, and a forked child does not
# inherit them, as it would `flock` locks. Closing any descriptor of the file drops them all.

# The layout of C's `struct flock`.
_FLOCK_FORMAT, _FLOCK_FIELDS = (
    ("hhqqi4x", ("type", "whence", "start", "length", "pid"))
    if sys.platform == "linux"
    else ("qqihh", ("start", "length", "pid", "type", "whence"))
)


def lock_record(descriptor: int, length: int, offset: int) -> bool:
    """Lock a part of a file, unless another process has. Others can still read it."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, offset)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def unlock_record(descriptor: int, length: int, offset: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, length, offset)


def is_record_locked(descriptor: int, length: int, offset: int) -> bool:
    """Whether another process has locked it. Asking does not make that process fail to."""
    query = {"type": fcntl.F_WRLCK, "start": offset, "length": length}
    packed = struct.pack(_FLOCK_FORMAT, *(query.get(field, 0) for field in _FLOCK_FIELDS))
    answer = struct.unpack(_FLOCK_FORMAT, fcntl.fcntl(descriptor, fcntl.F_GETLK, packed))
    return bool(answer[_FLOCK_FIELDS.index("type")] != fcntl.F_UNLCK)


# ---- Memory and libraries ------------------------------------------------------------------------


def fresh_memory(length: int, huge: bool) -> mmap.mmap:
    """Zeros that take no memory until they are touched, in huge pages if asked and possible."""
    region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and sys.platform == "linux":
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def return_freed_memory() -> None:
    """Give the system what the process has freed, which glibc would keep."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def unload_library(handle: int) -> None:
    _ctypes.dlclose(handle)
