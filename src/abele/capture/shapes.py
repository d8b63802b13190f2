"""Finds the shapes, strides and dtypes of an operator's results without the data."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.ir.graph import frozen, map_tensors, stand_in, tensors_of

aten = torch.ops.aten

_LARGEST_TRIAL = 1 << 21
_DEAR_TO_TRY = aten.convolution_backward.default
"""Nor need it be, since the forward pass has had its arguments checked."""
_LARGEST_TRIAL_OF_STRIDES = 1 << 30
_ALWAYS_CONTIGUOUS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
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


def infer(
    operator: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    may_run: bool,
    eager_strides: bool = False,
) -> Any:
    """The result of `operator`, as meta tensors that the caller must not change.

    If `may_run`, a small case is tried on zeros first. That is many times quicker than torch's
    Python shape functions, and gives exactly the strides and the errors of eager PyTorch. With
    `eager_strides` a large case is tried too, if the shape functions may choose other strides.
    """
    key = (operator, frozen((args, kwargs), geometry), torch.get_default_dtype(), eager_strides)
    if key in _known:
        return _known[key]
    if may_run and (result := _from_miniature(operator, args, kwargs)) is not None:
        return _remembered(key, result)
    tried = may_run and _is_worth_trying(operator, [*tensors_of((args, kwargs))], eager_strides)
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
    return _remembered(key, result) if may_run else result


def _is_worth_trying(operator: Any, tensors: Sequence[Tensor], eager_strides: bool) -> bool:
    size = sum(tensor.numel() for tensor in tensors)
    is_certain = operator in _ALWAYS_CONTIGUOUS or getattr(operator, "is_view", False)
    if eager_strides and not is_certain and not all(map(_is_plain, tensors)):
        return size <= _LARGEST_TRIAL_OF_STRIDES
    return size <= _LARGEST_TRIAL and operator is not _DEAR_TO_TRY


def _remembered(key: Any, result: Any) -> Any:
    if len(_known) >= _REMEMBERED:
        _known.clear()
    _known[key] = result
    return result


def _from_miniature(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """A pointwise result of contiguous tensors, by a trial in which no side is longer than 2."""
    tensors = list(tensors_of((args, kwargs)))
    pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
    if not (pointwise or operator is aten._to_copy.default) or not all(map(_is_plain, tensors)):
        return None
    lengths = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    sides = [set(each) - {1} or {1} for each in lengths][::-1]
    shape = [max(side) for side in sides]
    if max(shape, default=0) <= 2 or any(len(side) > 1 for side in sides):
        return None

    def miniature(tensor: Tensor) -> Tensor:
        return stand_in(tuple(min(side, 2) for side in tensor.shape), tensor.dtype)

    try:
        result = infer(operator, map_tensors(miniature, args), map_tensors(miniature, kwargs), True)
    except Exception:
        return None  # The error should speak of the real shapes.
    fits = isinstance(result, Tensor) and [*result.shape] == [min(side, 2) for side in shape]
    return stand_in(tuple(shape), result.dtype) if fits and _is_plain(result) else None


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has elements, and the strides of a new tensor even where its sides are 1."""
    strides = stand_in(tuple(tensor.shape), tensor.dtype).stride()
    return tensor.numel() > 0 and tensor.stride() == strides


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
