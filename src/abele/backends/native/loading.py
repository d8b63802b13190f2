"""What native code gets from the process: its library, memory, and PyTorch's threads."""

import ctypes
import mmap
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from abele.backends.native.memory import aligned
from abele.errors import CompilerError
from abele.ir import interface

_HUGE_PAGE = 1 << 21


class Library:
    """A built program, which is unloaded when this object is dropped."""

    def __init__(self, path: Path, digest: str) -> None:
        try:
            handle = ctypes.CDLL(str(Path(path).absolute()))
            describe = handle.abele_digest
        except (OSError, AttributeError) as error:
            raise CompilerError(
                f"The compiled program could not be loaded: {error}. "
                "Set ABELE_CACHE_DIR to a folder that allows running code, or compile it again."
            ) from error
        describe.restype = ctypes.c_char_p
        weakref.finalize(self, _unload, handle._handle).atexit = False
        if describe().decode() != digest:
            raise CompilerError(f"{path} was built from another program. Compile this one again.")
        self.run_steps, self.run_iterations = handle.abele_run_steps, handle.abele_run_iterations
        self.run_lanes = handle.abele_run_lanes
        for name, parameters in interface.FUNCTIONS.items():
            function = getattr(handle, name)
            function.argtypes, function.restype = list(parameters.values()), interface.Long


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _unload(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))


@cache
def openmp() -> dict[str, int]:
    """PyTorch's OpenMP functions, if it has any, as fields of `interface.Program`."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with suppress(OSError, AttributeError):
            handle = ctypes.CDLL(str(path))
            return {
                "parallel": address_of(handle.GOMP_parallel),
                "thread_number": address_of(handle.omp_get_thread_num),
                "thread_count": address_of(handle.omp_get_num_threads),
            }
    return {}


def return_freed_memory() -> None:
    """Give the system what capture and replay freed. Glibc keeps it, and no arena can reuse it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def pages(size: int) -> Tensor:
    """`size` bytes that take no memory until they are touched, in huge pages if they fill one."""
    huge = size >= _HUGE_PAGE // 2
    length = aligned(size, _HUGE_PAGE) + _HUGE_PAGE if huge else max(size, 1)
    try:
        region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"The program needs {size:,} bytes. Use a smaller batch.") from error
    with suppress(OSError, AttributeError):
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NORMAL)
    with torch.inference_mode(False):
        whole = torch.frombuffer(region, dtype=torch.uint8)
        start = -whole.data_ptr() % _HUGE_PAGE if huge else 0
        return whole[start : start + size]
