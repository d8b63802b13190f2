"""Print the rate of Abele's float32 matrix product beside those of PyTorch's BLAS and oneDNN.

The three forms are those of a linear layer: its result, and the gradients of its input and its
weight. PyTorch is called from Python, which adds a few microseconds to each of its products.
"""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from abele.backends.native.kernels import library
from abele.ir import interface

LAYERS = [(8, 64, 64), (16, 784, 256), (256, 128, 512), (333, 555, 777), (512, 512, 2048)]
"""Rows, input features and output features."""

ROUNDS = 7

Repeat = Callable[[int], object]


def build(folder: Path) -> ctypes.CDLL:
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    sources = [Path(__file__).with_suffix(".cpp"), *library.sources(["gemm"])]
    flags = [*library.FLAGS, target, "-fopenmp", "-shared", f"-I{library.DIRECTORY}"]
    output = folder / "products.so"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", output], check=True)
    return ctypes.CDLL(str(output))


def contenders(kernels: ctypes.CDLL, a: Tensor, b: Tensor) -> dict[str, Repeat]:
    """Each library's way to compute `a @ b` a number of times, with ours checked."""
    threads, c = torch.get_num_threads(), torch.empty(len(a), b.shape[1])
    scratch = torch.empty(threads, interface.THREAD_SCRATCH)
    sizes = torch.tensor([*c.shape, len(b), *a.stride(), *b.stride()])

    def ours(repeats: int) -> None:
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (sizes, a, b, c, scratch)]
        kernels.repeat_gemm(*pointers, threads, repeats)

    def repeated(function: Callable[[], object]) -> Repeat:
        def repeat(repeats: int) -> None:
            for _ in range(repeats):
                function()

        return repeat

    ours(1)
    torch.testing.assert_close(c, a @ b, rtol=1e-4, atol=1e-3)
    found = {"Abele": ours, "BLAS": repeated(lambda: torch.mm(a, b, out=c))}
    if torch.backends.mkldnn.is_available():
        # It would copy other layouts first, so it is given the one that it likes.
        x, weight = a.contiguous(), b.t().contiguous()
        linear = torch.ops.mkldnn._linear_pointwise.default
        found["oneDNN"] = repeated(lambda: linear(x, weight, None, "none", [], ""))
    return found


def rates(runs: dict[str, Repeat], operations: int) -> dict[str, float]:
    """The best GFLOP/s of each, over alternating rounds."""
    repeats = min(1000, max(1, 10**9 // operations))
    best = dict.fromkeys(runs, 0.0)
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run(repeats)
            best[name] = max(best[name], operations * repeats / (time.perf_counter() - start) / 1e9)
    return best


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kernels = build(Path(folder))
    blas = "MKL" if torch.backends.mkl.is_available() else "not MKL"
    print(f"GFLOP/s on {torch.get_num_threads()} threads. PyTorch's BLAS is {blas}.")
    for rows, inputs, outputs in LAYERS:
        x, dy = torch.randn(rows, inputs), torch.randn(rows, outputs)
        w = torch.randn(outputs, inputs)
        forms = {"x @ w.T": (x, w.t()), "dy @ w": (dy, w), "dy.T @ x": (dy.t(), x)}
        for form, (a, b) in forms.items():
            best = rates(contenders(kernels, a, b), 2 * rows * inputs * outputs)
            figures = "  ".join(f"{name} {rate:4.0f}" for name, rate in best.items())
            print(f"{rows:4} x {inputs:4} -> {outputs:4}  {form:9} {figures}")


if __name__ == "__main__":
    main()
