"""Spells out `EmbeddingBag` as lookups and scatters.

The shapes of what torch's own operator saves for its gradient depend on the kernel that it picks,
and that kernel trusts its offsets.
"""

from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.capture import current
from abele.ir.graph import Rules, rule_table
from abele.rules.half import widened

aten = torch.ops.aten

BAGS: Rules = {}
_rule = rule_table(BAGS)

_MEAN, _MAX = 1, 2


def _bag_of_each(offsets: Tensor, count: int) -> Tensor:
    """The number of the last offset at or before each of `count` positions."""
    ends = torch.cat([offsets[1:], offsets.new_full((1,), count)])
    message = (
        f"The offsets{current().tape.origin} must start at 0, never fall, and not pass {count}."
    )
    in_order = (offsets <= ends).all() & (offsets[:1] == 0).all()
    offsets = ops.guard(offsets.clamp(0, count), in_order, message)
    starts = offsets.new_zeros(count + 1).index_add(0, offsets[1:], torch.ones_like(offsets[1:]))
    return starts.cumsum(0)[:count]


def _taken(indices: Tensor, owners: Tensor, bags: int, padding: int) -> Tensor:
    """Which indices count: those that are not padding, and come before the last bag's end."""
    return (owners < bags) & (indices != padding)


def _for_each(per_bag: Tensor, owners: Tensor) -> Tensor:
    return per_bag.index_select(0, owners.clamp_max(len(per_bag) - 1))


@_rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    count, bags, width = indices.numel(), len(offsets) - has_end, table.shape[1]
    if not count or not bags:
        nothing = indices.new_zeros((bags, width))
        return nothing.to(table.dtype), indices, indices.new_zeros(bags), nothing
    owners = _bag_of_each(offsets, count)
    taken, places = _taken(indices, owners, bags, padding), owners.clamp_max(bags - 1)
    rows = widened(aten.embedding(table, indices.flatten()))
    sizes = owners.new_zeros(bags).index_add(0, places, taken.long())
    result, winners = rows.new_zeros((bags, width)), sizes
    if mode == _MAX:
        rows, places = rows.where(taken[:, None], -torch.inf), places[:, None].expand(-1, width)
        result = result.scatter_reduce(0, places, rows, "amax", include_self=False)
        best = taken[:, None] & ((rows == result.gather(0, places)) | rows.isnan())
        numbers = torch.arange(count)[:, None].where(best, count - 1)
        first = places.new_zeros((bags, width))
        winners = indices[first.scatter_reduce(0, places, numbers, "amin", include_self=False)]
        result = result.where(sizes[:, None] > 0, 0)
    else:
        rows = rows if factors is None else rows * factors[:, None]
        result = result.index_add(0, places, rows.where(taken[:, None], 0))
        result = result / sizes.clamp_min(1)[:, None] if mode == _MEAN else result
    return result.to(table.dtype), owners, sizes, winners.long()


def row_gradients(
    grad: Tensor,
    indices: Tensor,
    owners: Tensor,
    sizes: Tensor,
    mode: int,
    factors: Tensor | None,
    padding: int,
) -> Tensor:
    """The gradient of the row that each index reads, for a sum or a mean."""
    shares = widened(grad) / sizes.clamp_min(1)[:, None] if mode == _MEAN else widened(grad)
    shares = _for_each(shares, owners)
    shares = shares if factors is None else shares * factors[:, None]
    return shares.where(_taken(indices, owners, len(grad), padding)[:, None], 0)


@_rule(aten._embedding_bag_backward.default)
def _table_gradient(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int = -1,
) -> Tensor:
    zeros = grad.new_zeros((rows, grad.shape[1]))
    if not indices.numel() or not len(grad):
        return zeros
    if mode == _MAX:
        return zeros.scatter_add(0, winners, grad.where(sizes[:, None] > 0, 0))
    shares = row_gradients(grad, indices, owners, sizes, mode, factors, padding)
    total: Tensor = aten.embedding_dense_backward(shares, indices, rows, -1, by_frequency)
    return total.to(grad.dtype)


@_rule(aten._embedding_bag_per_sample_weights_backward.default)
def _factors_gradient(
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding: int = -1,
) -> Tensor:
    if not len(grad):
        return grad.new_zeros(indices.shape)
    products: Tensor = _for_each(grad, owners) * aten.embedding(table, indices)
    return products.sum(1).where(_taken(indices, owners, len(grad), padding), 0)
