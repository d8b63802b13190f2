"""Builds native code with each compiler for each instruction set, and runs Arm's under QEMU.

Each test takes a few of the targets, or all of them with TEST_TARGETS=all. TEST_GCC and TEST_CLANG
name other compilers for x86 than `g++` and Zig's Clang.

`abele.compile` cannot be emulated, since it gives native code addresses without their tensors.
"""

import atexit
import ctypes
import mmap
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch

from abele.backends import native
from abele.backends.native import executable, zig
from abele.ir.frame import Frame

HOST = "host"
X86 = [f"{name}-{kind}" for name in ("gcc", "clang") for kind in ("SSE2", "AVX2", "AVX-512")]
ARM = ["gcc-NEON", "clang-NEON"]
EXHAUSTIVE = os.environ.get("TEST_TARGETS") == "all"

_CROSS, _QEMU, _ARM_ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
_PROCESSORS = {
    "SSE2": ("x86-64", []),
    "AVX2": ("haswell", ["avx2", "fma3", "f16c"]),
    "AVX-512": ("skylake-avx512", ["avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"]),
}
_SHARED_BYTES = 1 << 28


def parameters(*names):
    """The targets of a test, of which all but the host are long."""
    if EXHAUSTIVE:
        names = [HOST] * (HOST in names) + X86 + ARM
    return [pytest.param(name, marks=[pytest.mark.long] * (name != HOST)) for name in names]


def _needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed.")


def _zig():
    return zig.installed() or pytest.skip("The ziglang package is not installed.")


def _command_for(target):
    """A compiler and its options, or else the test is skipped."""
    compiler, kind = target.split("-", 1)
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("Code for other processors is built and run on x86-64 Linux.")
    if kind == "NEON":
        if compiler == "gcc":
            return [_needs(_CROSS), "-mcpu=neoverse-n1"]
        return [*_zig(), "-target", "aarch64-linux-gnu", "-mcpu=neoverse_n1"]
    processor = _PROCESSORS[kind][0]
    if named := os.environ.get(f"TEST_{compiler.upper()}"):
        return [*shlex.split(named), f"-march={processor}"]
    if compiler == "gcc":
        return [_needs("g++"), f"-march={processor}"]
    return [*_zig(), f"-march={processor.replace('-', '_')}"]


@contextmanager
def building_for(target):
    """Inside, native code is built for `target`, and executables that are made there run it."""
    with pytest.MonkeyPatch.context() as patch:
        if target != HOST:
            # The cache tells options apart, but not compilers.
            patch.setenv("CXX", shlex.join([*_command_for(target), f"-DTEST_TARGET={target}"]))
        if target in ARM:
            run_in(patch, emulator())
        elif target != HOST:
            features = _PROCESSORS[target.split("-", 1)[1]][1]
            if missing := [x for x in features if not torch.cpu.get_capabilities()[x]]:
                pytest.skip(f"This processor lacks {missing[0]}.")
        yield


def run_in(patch, guest):
    """Have the executables that are made under `patch` run their code in an emulator."""
    patch.setattr(executable, "torch_threads", lambda: {"parallel_for": guest.parallel_for})
    patch.setattr(executable, "Library", partial(_EmulatedLibrary, guest))
    patch.setattr(native, "NativeExecutable", _EmulatedExecutable)


@cache
def emulator():
    return _Emulator(_needs(_CROSS), _needs(_QEMU))


class _Emulator:
    """An Arm process that calls the functions of libraries, on copies of this one's memory."""

    def __init__(self, compiler, qemu):
        with tempfile.TemporaryDirectory() as folder:
            guest, shared = Path(folder, "guest"), Path(folder, "memory")
            source = Path(__file__).with_suffix(".cpp")
            linking = ["-pthread", "-Wl,--no-as-needed", "-lm", "-ldl"]
            subprocess.run([compiler, source, "-o", guest, *linking], check=True)
            with shared.open("w+b") as file:
                file.truncate(_SHARED_BYTES)
                self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            command = [qemu, "-cpu", "neoverse-n1", "-L", _ARM_ROOT, guest, shared]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            atexit.register(self._process.kill)
            self._base, self.parallel_for = map(int, self._process.stdout.readline().split())

    def call(self, path, name, arguments, memory):
        """The first argument is an address. `memory` holds all that the function can reach."""
        regions = dict(_regions(memory))
        places, top = {}, 0
        for start, array in regions.items():
            places[start] = top = -(-top // 128) * 128 + start % 128
            top += array.nbytes

        def moved(address):
            within = (s for s, array in regions.items() if s <= address < s + array.nbytes)
            start = next(within, None)
            return address if start is None else self._base + places[start] + address - start

        copies = {
            s: np.ndarray(x.shape, x.dtype, self._memory, places[s]) for s, x in regions.items()
        }
        for start, copy in copies.items():
            copy[...] = regions[start]
            for column in filter(_holds_addresses, _columns(copy)):
                column[:] = [moved(address) for address in column.tolist()]
        numbers = [moved(arguments[0]), *arguments[1:], *[0] * 8][:8]
        print(name, *numbers, path, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            emulator.cache_clear()
            raise RuntimeError(f"{name} ended the emulator with status {self._process.wait()}.")
        for start, copy in copies.items():
            for ours, theirs in zip(_columns(regions[start]), _columns(copy), strict=True):
                if not _holds_addresses(ours):
                    ours[:] = theirs
        return int(answer)


def _regions(thing):
    """The address of each tensor and table in `thing`, and an array over it."""
    if isinstance(thing, torch.Tensor):
        thing = torch.empty(0, dtype=torch.uint8).set_(thing.untyped_storage()).numpy()
    elif isinstance(thing, ctypes.Structure | ctypes.Array):
        thing = np.frombuffer(thing, np.dtype(getattr(thing, "_type_", type(thing))))
    if isinstance(thing, np.ndarray):
        if thing.size and thing.flags.c_contiguous:
            yield thing.ctypes.data, thing.reshape(-1)
    elif isinstance(thing, Frame):
        yield from _regions([thing.stacks, thing.table, thing.finished])
    elif isinstance(thing, list | tuple):
        for part in thing:
            yield from _regions(part)


def _columns(array):
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _holds_addresses(column):
    return column.dtype == np.uint64


class _EmulatedLibrary:
    def __init__(self, guest, path, digest):
        self.guest, self.path, self.memory = guest, path, {}

    def __getattr__(self, name):
        return lambda *arguments: self.guest.call(
            self.path, f"abele_{name}", arguments, list(self.memory.values())
        )


class _EmulatedExecutable(native.NativeExecutable):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._library.memory = vars(self)
