"""Finds the shapes, strides and dtypes of an operator's results without the data."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.ir.graph import frozen, map_tensors, tensors_of

_LARGEST_TRIAL = 1 << 21
_DEAR_TO_TRY = torch.ops.aten.convolution_backward.default
"""Nor need it be, since the forward pass has had its arguments checked."""
_REMEMBERED = 20_000
_ABOUT_VALUES = re.compile(
    "ZeroDivisionError|singular|positive|allocated size|sum (of|to)|offsets|Pivots|pivots passed"
)
_known: dict[Any, Any] = {}


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def geometry(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def infer(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], may_run: bool) -> Any:
    """The result of `operator`, as meta tensors that the caller must not change.

    If `may_run`, a small case is tried on zeros first. That is many times quicker than torch's
    Python shape functions, and gives exactly the strides and the errors of eager PyTorch.
    """
    key = (operator, frozen((args, kwargs), geometry), torch.get_default_dtype())
    if key in _known:
        return _known[key]
    small = sum(tensor.numel() for tensor in tensors_of((args, kwargs))) <= _LARGEST_TRIAL
    tried = may_run and small and operator is not _DEAR_TO_TRY
    first, second = ("cpu", "meta") if tried else ("meta", "cpu")
    try:
        result = _run_on(first, operator, args, kwargs)
    except Exception as error:
        if first == "cpu" and not _fails_on_zeros(error):
            raise
        try:
            result = _run_on(second, operator, args, kwargs)
        except Exception:
            if first == "cpu":
                raise error from None
            raise
    if len(_known) >= _REMEMBERED:
        _known.clear()
    if may_run:
        _known[key] = result
    return result


def _fails_on_zeros(error: Exception) -> bool:
    """Whether the values, rather than the shapes or dtypes, may be what the operator refused."""
    return isinstance(error, torch.linalg.LinAlgError) or bool(_ABOUT_VALUES.search(str(error)))


def _run_on(device: str, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def zeros(tensor: Tensor) -> Tensor:
        shape, stride, dtype = geometry(tensor)
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        return torch.zeros(max(extent, 0), dtype=dtype, device=device).as_strided(shape, stride)

    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device(device), "pin_memory": None}
    result = operator(*map_tensors(zeros, args), **map_tensors(zeros, kwargs))
    return map_tensors(_without_data, result)


def _without_data(tensor: Tensor) -> Tensor:
    # On a meta tensor, `empty_like` is Python that imports sympy.
    return tensor.clone() if tensor.is_meta else torch.empty_like(tensor, device="meta")
