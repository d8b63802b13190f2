"""Makes every index and integer divisor that depends on data safe, and faults if one was not.

A kernel then never reads out of bounds or traps. The backward operators are guarded too, since a
loss whose value nobody reads is pruned; equal guards are merged afterwards.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.capture import current
from abele.ir.graph import Rules, rule_table
from abele.ops import ctc

aten = torch.ops.aten

GUARDS: Rules = {}
_rule = rule_table(GUARDS)

Indices = Sequence[Tensor | None]


def checked(index: Tensor, size: int, *, wraps: bool = False) -> Tensor:
    """`index`, known to lie in `range(size)`. If it `wraps`, negative ones count from the end."""
    if index.is_floating_point():
        return index  # The operator itself has the better message.
    low = -size if wraps else 0
    if wraps:
        index = torch.where(index < 0, index + size, index)
    safe = index.clamp(0, max(size - 1, 0))
    origin = current().origins.here()
    message = f"An index{origin} is out of range: it must be from {low} to {size - 1}."
    return ops.guard(safe, safe == index, message)


def _checked_labels(labels: Tensor, scores: Tensor, ignored: int) -> Tensor:
    if labels.is_floating_point():
        return labels
    classes = scores.shape[min(1, scores.dim() - 1)]
    safe = torch.where(labels == ignored, labels, labels.clamp(0, classes - 1))
    message = (
        f"A label{current().tape.origin} is out of range: with {classes} classes it must be from "
        f"0 to {classes - 1}, or the ignore_index {ignored}."
    )
    return ops.guard(safe, safe == labels, message)


def _guard_argument(names: str, place: int, check: Callable[..., Tensor]) -> None:
    """For each named operator, replace the argument at `place` by `check(*arguments)`."""

    def rule_for(operator: Any) -> Callable[..., Any]:
        def rule(*args: Any, **kwargs: Any) -> Any:
            return operator(*args[:place], check(*args), *args[place + 1 :], **kwargs)

        return rule

    for name in names.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        GUARDS[operator] = rule_for(operator)


def _extent(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.dim() else 1


def _divisor(dividend: Tensor | float, divisor: Tensor) -> Tensor:
    if not isinstance(divisor, Tensor) or torch.result_type(dividend, divisor).is_floating_point:
        return divisor
    message = f"An integer is divided by zero{current().tape.origin}."
    return ops.guard(torch.where(divisor == 0, 1, divisor).to(divisor.dtype), divisor != 0, message)


_guard_argument(
    "index_select gather index_add index_copy index_reduce scatter.src scatter.value "
    "scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two",
    2,
    lambda x, dim, index, *_: checked(index, _extent(x, dim)),
)
_guard_argument(
    "index_fill.int_Scalar index_fill.int_Tensor",
    2,
    lambda x, dim, index, *_: checked(index, _extent(x, dim), wraps=True),
)
_guard_argument("take put", 1, lambda x, index, *_: checked(index, x.numel(), wraps=True))
_guard_argument("embedding", 1, lambda table, index, *_: checked(index, table.shape[0]))
_guard_argument("embedding_dense_backward", 1, lambda _, index, rows, *__: checked(index, rows))
_guard_argument(
    "nll_loss_forward nll_loss2d_forward",
    1,
    lambda scores, labels, _, __, ignored: _checked_labels(labels, scores, ignored),
)
_guard_argument(
    "nll_loss_backward nll_loss2d_backward",
    2,
    lambda _, scores, labels, __, ___, ignored, ____: _checked_labels(labels, scores, ignored),
)
_guard_argument("floor_divide remainder.Tensor remainder.Scalar_Tensor fmod.Tensor", 1, _divisor)


@_rule(aten.div.Tensor_mode)
def _divide(x: Tensor, y: Tensor, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    return aten.div.Tensor_mode(x, _divisor(x, y), rounding_mode=rounding_mode)


@_rule(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _ctc_loss(
    log_p: Tensor, labels: Tensor, lengths: Any, counts: Any, blank: int = 0, finite: bool = False
) -> tuple[Tensor, Tensor]:
    """The gradient takes the place of the table that torch saves for the backward pass."""
    lengths, counts = torch.as_tensor(lengths), torch.as_tensor(counts)
    return ctc.loss_and_slope(log_p, labels.long(), lengths, counts, blank, finite)


@_rule(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _ctc_loss_backward(grad: Tensor, *args: Any) -> Tensor:
    slope: Tensor = args[5]
    return grad.unsqueeze(1) * slope


@_rule(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """`minlength` is the exact length, unless `x` is a constant."""
    if x.is_floating_point() or x.dtype == torch.bool:
        raise RuntimeError(f"bincount takes non-negative integers, but its input is {x.dtype}.")
    if (known := current().constant_value(x)) is not None:
        with current().paused():
            minlength = len(known.bincount(minlength=minlength))
    elif not minlength:
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).index_add(0, x.long(), weights)


def _ranks(mask: Tensor) -> Tensor:
    """For each element that `mask` picks, how many it picks before that one."""
    return mask.reshape(-1).cumsum(0).view(mask.shape) - 1


@_rule(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype or not source.numel():
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = _ranks(mask)
    message = f"masked_scatter{current().tape.origin} has fewer elements than its mask picks."
    ranks = ops.guard(ranks.clamp(0, source.numel() - 1), ranks < source.numel(), message)
    return torch.where(mask, source.reshape(-1)[ranks], x)


@_rule(aten.masked_scatter_backward.default)
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    size = prod(shape)
    places = torch.where(mask, _ranks(mask), size).reshape(-1)
    return grad.new_zeros(size + 1).index_add(0, places, grad.reshape(-1))[:size].view(shape)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _check_mask(mask: Tensor, x: Tensor, dim: int) -> None:
    if mask.shape != x.shape[dim : dim + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)} from dimension {dim} on."
        )


def _checked_indices(x: Tensor, indices: Indices) -> list[Tensor | None]:
    result: list[Tensor | None] = []
    for index in indices:
        if index is None:
            result.append(None)
        elif _is_mask(index):
            _check_mask(index, x, len(result))
            mask = current().data_of(index, "Indexing with a mask")
            with current().paused():
                result += mask.nonzero(as_tuple=True)
        else:
            result.append(checked(index, x.shape[len(result)], wraps=True))
    return result


@_rule(aten.index.Tensor)
def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index.Tensor(x, _checked_indices(x, indices))


@_rule(aten.index_put.default, aten._index_put_impl.default)
def _index_put(x: Tensor, indices: Indices, new: Tensor, add: bool = False, *_: Any) -> Any:
    mask = indices[-1]
    alone = all(index is None for index in indices[:-1])
    if mask is not None and _is_mask(mask) and alone:
        _check_mask(mask, x, len(indices) - 1)
        after = x.dim() - (len(indices) - 1) - mask.dim()
        if new.shape[: max(new.dim() - after, 0)].numel() == 1:
            # One value for all that the mask picks, so their number does not matter.
            new = new.reshape(new.shape[max(new.dim() - after, 0) :]).to(x.dtype)
            mask = mask.bool().reshape(*mask.shape, *[1] * after)
            return torch.where(mask, x + new if add else new, x)
    return aten.index_put.default(x, _checked_indices(x, indices), new, add)
