"""Ops that read or write at positions which the data decides."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.functional import slicing
from abele.onnx.ops.common import along, axis_of, choice, wrapped
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.onnx.tensors import spaced
from abele.ops import guard

_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "sum": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


@onnx_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.dim())
    indices = wrapped(indices, x.shape[axis])
    if (axis, x.dim()) == (0, 2) and x.is_floating_point():
        return F.embedding(indices, x)
    picked = x.index_select(axis, indices.flatten())
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@graphcore_op("GroupedGather")
def grouped_gather(x: Tensor, indices: Tensor, *, axis: int = 0, group_size: int = 1) -> Tensor:
    if group_size == 1:
        return gather(x, indices, axis=axis)
    inner = axis_of(axis, x.dim()) - 1
    return torch.stack([gather(x[at], indices[at], axis=inner) for at in range(group_size)])


@onnx_op("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, wrapped(indices, x.shape[axis]))


@onnx_op("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    rows = _flat_positions(indices, x.shape[batch_dims:end])
    batches = torch.arange(math.prod(x.shape[:batch_dims]))
    batches = batches.reshape((*x.shape[:batch_dims], *[1] * (rows.dim() - batch_dims)))
    rows = rows + batches * math.prod(x.shape[batch_dims:end])
    return x.flatten(0, end - 1).index_select(0, rows.flatten()).reshape(rows.shape + x.shape[end:])


def _flat_positions(indices: Tensor, shape: Ints) -> Tensor:
    """The row-major positions of the tuples along the last axis of `indices`."""
    sizes = torch.tensor(shape, dtype=torch.int64)
    indices = wrapped(indices, sizes)
    inside = (indices >= 0) & (indices < sizes)
    message = f"An index is out of range for the shape {spaced(shape)}."
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (
        guard(indices * inside, inside, message) * torch.tensor(strides, dtype=torch.int64)
    ).sum(-1)


@onnx_op("Scatter", since=9)
@onnx_op("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, wrapped(indices, x.shape[axis]), updates.to(x.dtype), reduction)


@onnx_op("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    outer, inner = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    rows = _flat_positions(indices, outer).reshape(-1, 1)
    flat, updates = x.reshape(math.prod(outer), inner), updates.reshape(len(rows), inner)
    return _scatter(flat, 0, rows.expand_as(updates), updates.to(x.dtype), reduction).view_as(x)


def _scatter(
    x: Tensor, axis: int, index: Tensor, updates: Tensor, reduction: str, include_self: bool = True
) -> Tensor:
    kind = choice(_REDUCTIONS, reduction, "reduction")
    # Torch lets the updates be larger than the index, but then has no gradient for them.
    updates = updates[tuple(slice(size) for size in index.shape)]
    if kind is None:
        return x.scatter(axis, index, updates)
    if kind == "sum":
        return x.scatter_add(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, kind, include_self=include_self)


@graphcore_op("ScatterReduce")
def scatter_reduce(
    source: Tensor,
    index: Tensor,
    initial: Tensor | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    enable_index_broadcast: int = 1,
    group_size: int = 1,
) -> Tensor:
    # A leading axis of groups is like any other, except that the index always has it.
    if not -source.dim() <= axis < source.dim():
        raise ValueError(f"axis = {axis} is outside the acceptable range for rank {source.dim()}")
    if axis_size < 1:
        raise ValueError(f"axis_size = {axis_size} is not valid: it must be positive")
    if index.dim() > source.dim():
        raise ValueError("Invalid rank for indices input. It is higher than the rank of the data")
    axis %= source.dim()
    if enable_index_broadcast:
        index = _broadcast_index(index, source, axis, grouped=group_size > 1)
    if initial is not None:
        return _scatter(initial, axis, index.long(), source, reduction)
    shape = (*index.shape[:axis], axis_size, *index.shape[axis + 1 :])
    start = source.new_full(shape, int(reduction == "mul"))
    return _scatter(start, axis, index.long(), source, reduction, include_self=False)


def _broadcast_index(index: Tensor, source: Tensor, axis: int, grouped: bool) -> Tensor:
    """An index for each element of `source`. A vector lies along `axis`."""
    shape = list(index.shape)
    if index.dim() == 1 + grouped:
        shape[-1:-1] = [1] * (axis - grouped)
    shape += [1] * (source.dim() - len(shape))
    if any(n not in (1, size) for n, size in zip(shape, source.shape, strict=True)):
        raise ValueError(
            f"Failed to expand 'indices' shape {spaced(index.shape)} to {spaced(source.shape)}"
        )
    return index.reshape(shape).expand_as(source)


@onnx_op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    index = along(torch.arange(update.shape[axis]), axis, update.dim())
    if starts is not None:
        index = index + along(starts, 0, update.dim())
    if mode == "circular":
        index = index % cache.shape[axis]
    return cache.scatter(axis, index.expand_as(update), update)


@onnx_op("OneHot", since=9, typed_by=2)
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    indices = wrapped(indices, depth).unsqueeze(axis)
    hot = indices == along(torch.arange(depth), axis, indices.dim())
    return torch.where(hot, values[1], values[0])


@onnx_op("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = along(torch.arange(x.shape[time_axis]), time_axis, x.dim())
    lengths = along(lengths.long(), batch_axis, x.dim())
    return x.gather(
        time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand_as(x)
    )


@graphcore_op("DynamicSlice", examples=(2,))
def dynamic_slice(
    x: Tensor, offsets: Tensor, like: Tensor | None = None, *, axes: Ints, sizes: Ints
) -> Tensor:
    part = slicing.sliced(x, offsets, axes, sizes)
    return part if like is None else part.reshape(like.shape)


@graphcore_op("DynamicUpdate")
def dynamic_update(x: Tensor, offsets: Tensor, part: Tensor, *, axes: Ints, sizes: Ints) -> Tensor:
    return slicing.updated(x, offsets, axes, sizes, part)


@graphcore_op("DynamicAdd")
def dynamic_add(x: Tensor, offsets: Tensor, part: Tensor, *, axes: Ints, sizes: Ints) -> Tensor:
    old = dynamic_slice(x, offsets, axes=axes, sizes=sizes)
    return dynamic_update(x, offsets, old + part.reshape(old.shape), axes=axes, sizes=sizes)


@graphcore_op("DynamicZero")
def dynamic_zero(x: Tensor, offsets: Tensor, *, axes: Ints, sizes: Ints) -> Tensor:
    zeros = torch.zeros_like(dynamic_slice(x, offsets, axes=axes, sizes=sizes))
    return dynamic_update(x, offsets, zeros, axes=axes, sizes=sizes)


@graphcore_op("SequenceSlice")
def sequence_slice(
    source: Tensor,
    target: Tensor,
    lengths: Tensor,
    source_offsets: Tensor,
    target_offsets: Tensor,
    *,
    zero_unused: int = 0,
) -> Tensor:
    steps = torch.arange(len(target))[:, None] - target_offsets
    inside = (steps >= 0) & (steps < lengths)
    rows = torch.where(inside, steps + source_offsets, 0).amax(1)
    rest = torch.zeros_like(target) if zero_unused else target
    return torch.where(along(inside.any(1), 0, target.dim()), source.index_select(0, rows), rest)
