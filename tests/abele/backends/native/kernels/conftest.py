import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from native_targets import ARM, EXHAUSTIVE, HOST, building_for, emulator, parameters

from abele.backends.native import toolchain
from abele.backends.native.kernels import library
from abele.ir import interface

_LARGEST_EMULATED = 600_000


class Call(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_void_p),
        ("tensors", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
    )


class Kernels:
    """The kernel library, built for `target` behind harness.cpp. CXX can add a sanitizer."""

    def __init__(self, folder, target):
        harness = Path(__file__).with_name("harness.cpp")
        names = re.findall(r"\nKERNEL\((\w+)", harness.read_text())
        names += [library.DEPTHWISE, library.SLIDING_DEPTHWISE, library.SLIDING_MIXING]
        sources = [harness, *library.sources(names)]
        objects = {source: folder / f"{source.stem}.o" for source in sources}
        self.path, self.emulated = folder / "kernels.so", target in ARM
        with building_for(target):
            flags = [*library.FLAGS, *toolchain.target_flags(), "-I", library.DIRECTORY]
            toolchain.run([[*flags, "-c", x, "-o", objects[x]] for x in sources], folder, None)
            toolchain.link(["-O2", *objects.values(), "-o", self.path], folder, None)
        self.library = None if self.emulated else ctypes.CDLL(self.path)

    def __call__(self, name, sizes, tensors, threads):
        size = sum(x.numel() for x in tensors if x is not None)
        if self.emulated and size > _LARGEST_EMULATED and not EXHAUSTIVE:
            pytest.skip("This is slow to emulate. Set TEST_TARGETS=all.")
        scratch = torch.full((threads, interface.THREAD_SCRATCH), torch.nan)
        pool = torch.full((threads * interface.THREAD_POOL if threads > 3 else 1,), torch.nan)
        self.scratch, self.pool = scratch, pool
        sizes = np.array(sizes, np.int64)
        pointers = np.array([0 if x is None else x.data_ptr() for x in tensors], np.uint64)
        call = Call(
            sizes.ctypes.data, pointers.ctypes.data, scratch.data_ptr(), pool.data_ptr(), threads
        )
        if self.emulated:
            memory = [call, sizes, pointers, scratch, pool, tensors]
            emulator().call(self.path, f"call_{name}", [ctypes.addressof(call)], memory)
        else:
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
    scope="session", params=parameters(HOST, "gcc-AVX2", "clang-SSE2", "clang-AVX-512", "gcc-NEON")
)
def kernels(request, tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"), request.param)
