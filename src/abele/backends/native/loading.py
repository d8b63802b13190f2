"""What native code gets from the process: its library, memory, and PyTorch's threads."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from abele.backends.native.memory import aligned
from abele.base import system
from abele.errors import CompilerError
from abele.ir import interface

_HUGE_PAGE = 1 << 21
_POOL = threading.RLock()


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
        weakref.finalize(self, system.unload_library, handle._handle).atexit = False
        if describe().decode() != digest:
            raise CompilerError(f"{path} was built from another program. Compile this one again.")
        handle.abele_instruction_set.restype = ctypes.c_char_p
        self.instruction_set: str = handle.abele_instruction_set().decode()
        for name, parameters in interface.FUNCTIONS.items():
            function = getattr(handle, name)
            function.argtypes, function.restype = list(parameters.values()), interface.Long
            setattr(handle, name, _taking_turns(function))
        self.run_steps, self.run_iterations = handle.abele_run_steps, handle.abele_run_iterations
        self.run_lanes, self.run_moves = handle.abele_run_lanes, handle.abele_run_moves
        self.resume, self.team_size = handle.abele_resume, handle.abele_team_size


def _taking_turns(function: Callable[..., int]) -> Callable[..., int]:
    """Without OpenMP, callers share one pool, and two with a part of it each would wait forever."""
    if _has_openmp():
        return function

    def alone(*arguments: int) -> int:
        with _POOL:
            return function(*arguments)

    return alone


@cache
def _has_openmp() -> bool:
    return "backend: OpenMP" in torch.__config__.parallel_info()


def most_threads() -> int:
    """PyTorch's count, which ignores a container's quota. A team that waits would use that up."""
    threads = torch.get_num_threads()
    if threads > 1:
        _keep_forked_children_to_one_thread()
    return min(threads, system.cpu_quota() or threads)


@cache
def _keep_forked_children_to_one_thread() -> None:
    """Once OpenMP has started threads, a forked child that asks for them waits forever.

    Compiled code starts them for work that eager would have done on one thread.
    """
    system.at_fork(after_in_child=lambda: torch.set_num_threads(1))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def torch_threads() -> dict[str, int]:
    """The functions that start PyTorch's threads, as fields of `interface.Program`."""
    handle = ctypes.CDLL(
        str(Path(torch.__file__).parent / "lib" / system.LIBRARY_NAME.format("torch_cpu"))
    )
    # `torch_parallel_for` wakes all the threads, and those with no work spin, which spends a quota.
    # GNU's interface wakes only the team, but ends the others, for PyTorch to start again.
    if not (system.cpu_quota() and _has_openmp() and hasattr(handle, "GOMP_parallel")):
        return {"parallel_for": address_of(handle.torch_parallel_for)}
    if hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        handle = process  # PyTorch uses a preloaded runtime in place of its own.
    return {
        "parallel": address_of(handle.GOMP_parallel),
        "thread_number": address_of(handle.omp_get_thread_num),
        "thread_count": address_of(handle.omp_get_num_threads),
    }


def pages(size: int) -> Tensor:
    """`size` bytes that take no memory until they are touched, in huge pages if they fill one."""
    huge = size >= _HUGE_PAGE // 2
    length = aligned(size, _HUGE_PAGE) + _HUGE_PAGE if huge else max(size, 1)
    try:
        region = system.fresh_memory(length, huge)
    except OSError as error:
        raise MemoryError(f"The program needs {size:,} bytes. Use a smaller batch.") from error
    with torch.inference_mode(False):
        whole = torch.frombuffer(region, dtype=torch.uint8)
        start = -whole.data_ptr() % _HUGE_PAGE if huge else 0
        return whole[start : start + size]
