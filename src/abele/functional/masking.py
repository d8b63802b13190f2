"""Writes of one trained value through a mask, as in `x[mask] = token`.

Torch's gradient for the value gathers what the mask picks, whose number depends on data. So these
are turned into `torch.where` before autograd sees them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele.capture import constant_value
from abele.ir.graph import Rules, rule_table
from abele.rules.guards import GUARDS

MASKED_WRITES: Rules = {}
_substitute = rule_table(MASKED_WRITES)

_put = GUARDS[torch.ops.aten.index_put.default]


def _needs_where(index: Any, values: Any) -> bool:
    trained = isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled()
    is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
    return trained and is_mask and index.dim() > 0 and constant_value(index) is None


@_substitute(torch.index_put, Tensor.index_put)
def _index_put(input: Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if len(indices) != 1 or not _needs_where(indices[0], values):
        return NotImplemented
    return _put(input, indices, values, accumulate)


@_substitute(torch.index_put_, Tensor.index_put_)
def _index_put_in_place(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _index_put(input, *args, **kwargs)
    return result if result is NotImplemented else input.copy_(result)


@_substitute(Tensor.__setitem__)
def _set_item(x: Tensor, index: Any, new: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    advanced = [at for at, item in enumerate(items) if not _is_basic(item)]
    if len(advanced) != 1 or not _needs_where(mask := items[advanced[0]], new):
        return NotImplemented
    before, after = items[: advanced[0]], items[advanced[0] + 1 :]
    part = x[(*before, *[slice(None)] * mask.dim(), *after)]
    first = part.dim() - _kept(after) - mask.dim() if Ellipsis in before else _kept(before)
    part.copy_(_put(part, [*[None] * first, mask], new))
    return None


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or type(item) in (int, slice)


def _kept(items: Sequence[Any]) -> int:
    """How many axes these basic parts of an index give its result."""
    return sum(not isinstance(item, int) for item in items)
