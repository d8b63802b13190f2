"""Rules that every capture applies, so that graphs say one thing in one way.

A factory becomes `full`, a view with several results becomes single views, and an operator that
changes its arguments without saying so has those changes spelled out.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from abele.ir.graph import Rules, rule_table

aten = torch.ops.aten

CANONICAL: Rules = {}
_rule = rule_table(CANONICAL)


def _full(size: Sequence[int], fill: Any, dtype: torch.dtype | None) -> Tensor:
    result: Tensor = aten.full.default(size, fill, dtype=dtype or torch.get_default_dtype())
    return result


def _with_strides(dense: Tensor, stride: Sequence[int]) -> Tensor:
    """`dense`, whose elements are all equal, with its dimensions in the order of `stride`."""
    order = sorted(range(dense.dim()), key=lambda dim: -stride[dim])
    if order == sorted(order):
        return dense
    inverse = sorted(range(dense.dim()), key=order.__getitem__)
    return dense.view([dense.shape[dim] for dim in order]).permute(inverse)


@_rule(aten.full_like.default)
def _full_like(x: Tensor, fill: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    full = _full(x.shape, fill, dtype or x.dtype)
    keeps = options.get("memory_format") in (None, torch.preserve_format) and 0 not in x.stride()
    return _with_strides(full, x.stride()) if keeps else full


@_rule(aten.new_full.default)
def _new_full(x: Tensor, size: Sequence[int], fill: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return _full(size, fill, dtype or x.dtype)


@_rule(aten.empty_strided.default)
def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return _with_strides(_full(size, 0, options.get("dtype")), stride)


@_rule(aten.new_empty_strided.default)
def _new_empty_strided(x: Tensor, size: Any, stride: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return _empty_strided(size, stride, dtype=dtype or x.dtype)


@_rule(aten.scalar_tensor.default)
def _scalar_tensor(fill: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return _full([], fill, dtype)


def _filled_with(fill: int, plain: Any, like: Any, new: Any) -> None:
    CANONICAL[plain] = lambda size, dtype=None, **_: _full(size, fill, dtype)
    CANONICAL[like] = lambda x, **options: _full_like(x, fill, **options)
    CANONICAL[new] = lambda x, size, **options: _new_full(x, size, fill, **options)


_filled_with(0, aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_filled_with(0, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_filled_with(1, aten.ones.default, aten.ones_like.default, aten.new_ones.default)
CANONICAL[aten._efficientzerotensor.default] = CANONICAL[aten.zeros.default]
CANONICAL[aten.zero.default] = CANONICAL[aten.zeros_like.default]
CANONICAL[aten.fill.Scalar] = _full_like


@_rule(aten._conj.default)
def _conjugate(x: Tensor | complex) -> Any:
    # The backward pass of `z * 1j` hands over the number itself.
    if isinstance(x, Tensor):
        return NotImplemented
    return _full([], x.conjugate(), torch.complex128)


@_rule(aten.copy.default, aten.fill.Tensor)
def _copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return _full_like(target, source)
    return source.to(target.dtype).expand(target.shape).clone()


@_rule(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"The split sizes {list(sizes)} do not add up to {x.shape[dim]}.")
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [aten.slice.Tensor(x, dim, end - size, end) for size, end in ends]


@_rule(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(size, 1))
    return [aten.slice.Tensor(x, dim, start, start + size) for start in starts]


@_rule(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_rule(aten.native_batch_norm.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training or running_mean is None or running_var is None:
        return NotImplemented
    result = aten.native_batch_norm.default(x, weight, bias, None, None, True, momentum, eps)
    mean, inverse_deviation = result[1:]
    count = x.numel() // x.shape[1]
    variance = ((inverse_deviation * inverse_deviation).reciprocal() - eps).clamp_min(0)
    shares = mean * momentum, variance * (momentum * count / (count - 1))
    for running, share in zip((running_mean, running_var), shares, strict=True):
        running.copy_(running.to(share.dtype) * (1 - momentum) + share)
    return result


@_rule(aten.native_batch_norm_backward.default)
def _batch_norm_backward(*args: Any) -> Any:
    grad, x, weight, _mean, _variance, saved_mean, saved_inverse, training, eps, wanted = args
    if not training:
        return NotImplemented
    backward: Callable[..., Any] = aten.native_batch_norm_backward.default
    return backward(grad, x, weight, None, None, saved_mean, saved_inverse, True, eps, wanted)
