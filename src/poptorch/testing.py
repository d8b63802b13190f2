"""A comparison for tests of programs that use PopTorch."""

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """`torch.allclose` through nested tuples and lists, which must agree in kind and length."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    for kind in (tuple, list):
        if isinstance(ref, kind):
            if not isinstance(other, kind) or len(ref) != len(other):
                return False
            return all(map(allclose, ref, other))
    raise AssertionError(f"allclose compares tensors, tuples and lists, not {type(ref).__name__}.")
