import ctypes
import os
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from abele.backends.native.kernels import library
from abele.ir import interface

TARGETS = {"native": ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]}
if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "AVX512":
    TARGETS["avx2"] = ["-march=haswell"]


class Call(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("tensors", ctypes.POINTER(ctypes.c_void_p)),
        ("scratch", ctypes.c_void_p),
        ("threads", ctypes.c_int),
        ("repeats", ctypes.c_int),
    )


class Kernels:
    """The kernel library, built with `flags` behind harness.cpp."""

    def __init__(self, folder, flags):
        # CXXFLAGS can add a sanitizer, or name another processor.
        flags = [*library.FLAGS, *flags, *os.environ.get("CXXFLAGS", "").split(), "-fopenmp"]
        command = [os.environ.get("CXX", "c++"), *flags, "-I", library.DIRECTORY]

        def build(source):
            target = folder / f"{source.stem}.o"
            subprocess.run([*command, "-Wall", "-c", source, "-o", target], check=True)
            return target

        harness = Path(__file__).with_name("harness.cpp")
        names = re.findall(r"\nKERNEL\((\w+)", harness.read_text())
        sources = [harness, *library.sources([*names, library.DEPTHWISE])]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(build, sources))
        subprocess.run([*command, "-shared", *objects, "-o", folder / "kernels.so"], check=True)
        self.library = ctypes.CDLL(folder / "kernels.so")

    def __call__(self, name, sizes, tensors, threads):
        scratch = torch.full((threads, interface.THREAD_SCRATCH), torch.nan)
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        call = Call(
            (ctypes.c_int64 * len(sizes))(*sizes),
            (ctypes.c_void_p * len(pointers))(*pointers),
            scratch.data_ptr(),
            threads,
            1,
        )
        getattr(self.library, f"call_{name}")(ctypes.byref(call))

    def agreed(self, name, sizes, tensors, outputs, threads):
        """Call a kernel, checking that one thread and `threads` put the same bits in `outputs`."""
        outputs = [output for output in outputs if output is not None]
        before = [output.clone() for output in outputs]
        self(name, sizes, tensors, 1)
        alone = [output.clone() for output in outputs]
        for output, contents in zip(outputs, before, strict=True):
            output.copy_(contents)
        self(name, sizes, tensors, threads)
        torch.testing.assert_close(outputs, alone, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.long] * (name != "native")) for name in TARGETS],
)
def kernels(request, tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"), TARGETS[request.param])
