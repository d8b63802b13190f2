"""Torch's own random draws on the CPU, bit for bit, from a faster Mersenne Twister.

Until `prepare` has loaded it, and wherever it does not apply, torch draws.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_bool, c_float, c_int64, c_void_p
from functools import partial
from itertools import compress, tee
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from abele.backends import native
from abele.base import torch_private
from abele.errors import CompilerError

LEAST = 2048
"""The elements that repay reading and writing a generator's state."""
_STATE_BYTES = 5056
_LARGEST_BOUND = 1e38
_PARAMETERS = {
    "bernoulli": [c_void_p, c_void_p, c_int64, c_int64],
    "uniform": [c_void_p, c_void_p, c_int64, c_float, c_float],
    "equal": [c_void_p, c_void_p, c_int64],
}

Kernels = dict[str, Callable[..., bool]]
_kernels: Kernels = {}
"""Those that are loaded and agree with torch."""


def prepare(cancel: threading.Event | None = None) -> bool:
    """Build and load the fast draws. Say whether masks now use them, which needs a compiler."""
    if not _kernels:
        with suppress(CompilerError, OSError):
            _kernels.update(_agreeing(_load(cancel)))
    return "bernoulli" in _kernels


def bernoulli_(mask: Tensor, p: float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """`mask.bernoulli_`, which is fast for a dense tensor of bool."""
    if _suits(mask, torch.bool, p) and _bernoulli(_kernels, mask, p, generator=generator):
        return mask
    return mask.bernoulli_(p, generator=generator)


def uniform_(
    x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """`x.uniform_`, which is fast for a dense tensor of float32."""
    if _suits(x, torch.float32, low, high) and _uniform(
        _kernels, x, low, high, generator=generator
    ):
        return x
    return x.uniform_(low, high, generator=generator)


def fast(operator: Any) -> Any:
    """What fills a tensor as `operator` does, only faster. Even its method is the quicker call."""
    aten, method = torch.ops.aten, getattr(Tensor, torch_private.operator_name(operator))
    return {aten.bernoulli_.float: bernoulli_, aten.uniform_.default: uniform_}.get(
        operator, method
    )


def _suits(x: Tensor, dtype: torch.dtype, *numbers: Any) -> bool:
    return (
        x.numel() >= LEAST
        and type(x) is Tensor
        and x.dtype is dtype
        and x.is_cpu
        and not x.requires_grad
        and all(isinstance(number, int | float) for number in numbers)
        # Torch fills a dense tensor in the order of its memory.
        and (
            x.is_contiguous()
            or x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
        )
    )


def _bernoulli(kernels: Kernels, mask: Tensor, p: float, *, generator: Generator | None) -> bool:
    return 0 <= p <= 1 and _fill(kernels, "bernoulli", mask, generator, math.ceil(p * 2**53))


def _uniform(
    kernels: Kernels, x: Tensor, low: float, high: float, *, generator: Generator | None
) -> bool:
    valid = -_LARGEST_BOUND < low <= high < _LARGEST_BOUND
    return valid and _fill(kernels, "uniform", x, generator, low, high)


def _fill(
    kernels: Kernels, name: str, x: Tensor, generator: Generator | None, *numbers: float
) -> bool:
    """Fill `x` and advance the generator, or return False and leave the generator alone."""
    if name not in kernels:
        return False
    generator = generator or torch.default_generator
    before = generator.get_state()
    if before.numel() != _STATE_BYTES:
        return False
    after = before.clone()
    if not kernels[name](after.data_ptr(), x.data_ptr(), x.numel(), *numbers):
        return False
    # Another thread may have drawn meanwhile. Iterators compare and set the state with no bytecode
    # between, and so with the GIL held. `tee` keeps the tensor, since freeing one releases the GIL.
    now, _kept = tee(map(Generator.get_state, [generator]))
    same = map(
        partial(kernels["equal"], before.data_ptr()), map(Tensor.data_ptr, now), [_STATE_BYTES]
    )
    return bool(list(map(generator.set_state, compress([after], same))))


def _load(cancel: threading.Event | None) -> Kernels:
    library = ctypes.PyDLL(str(native.build_file(Path(__file__).with_suffix(".cpp"), cancel)))
    kernels: dict[str, Any] = {name: library[f"abele_{name}"] for name in _PARAMETERS}
    for name, kernel in kernels.items():
        kernel.argtypes, kernel.restype = _PARAMETERS[name], c_bool
    return kernels


def _agreeing(kernels: Kernels) -> Kernels:
    """Without those that this build of torch draws otherwise, as it may through MKL."""

    def agrees(ours: Any, theirs: Any, dtype: torch.dtype, *numbers: float) -> bool:
        first, second = Generator().manual_seed(1), Generator().manual_seed(1)
        x, y = (torch.empty(5001, dtype=dtype, device="cpu") for _ in range(2))
        return all(
            ours(kernels, x, *numbers, generator=first)
            and x.equal(theirs(y, *numbers, generator=second))
            and first.get_state().equal(second.get_state())
            for _ in range(2)
        )

    verdicts = {
        "bernoulli": agrees(_bernoulli, Tensor.bernoulli_, torch.bool, 0.3),
        "uniform": agrees(_uniform, Tensor.uniform_, torch.float32, -0.3, 1.4),
    }
    return {name: kernel for name, kernel in kernels.items() if verdicts.get(name, True)}
