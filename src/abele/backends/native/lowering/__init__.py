"""Turns a segment's graph into tasks. Each module here has the rules for some operators."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from math import prod
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele.backends.native.builder import Builder
from abele.backends.native.copies import without_copies
from abele.backends.native.expressions import HALVES, REGISTERS, Buffer, Unsupported
from abele.backends.native.indexing import dense_strides
from abele.backends.native.lowering import (
    activations,
    attention,
    convolutions,
    factors,
    gathers,
    losses,
    norms,
    ordered,
    paired_convolutions,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
    triangular,
    windows,
)
from abele.backends.native.lowering.table import lowering_of
from abele.backends.native.tasks import Dense, Fallback, Task
from abele.backends.native.transposes import as_transposition
from abele.backends.native.values import Strided, Value
from abele.ir.graph import (
    calls,
    has_effect,
    inputs,
    is_pure,
    map_tensors,
    outputs,
    tensors_of,
    value,
)
from abele.ir.program import Segment
from abele.ir.slots import Role, Slot
from abele.passes.trim import trim
from abele.rules.bfloat16 import bfloat16_product

FAMILIES = (
    activations,
    attention,
    convolutions,
    gathers,
    losses,
    norms,
    ordered,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
    triangular,
    windows,
)
"""Importing these fills the table."""

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, bfloat16_product)
_LIBRARY = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
_VIEWS = (
    aten._to_copy,
    aten.reshape,
    aten.t,
    aten.transpose,
    aten.permute,
    aten.select,
    aten.slice,
    aten.expand,
)
_SUMS = (aten.sum, aten.mm, aten.bmm, aten.slice_backward)
_CHANGES = (aten.slice_scatter, aten.index_add, aten.index_copy, aten.index_fill, aten.scatter_add)


def lower(
    segment: Segment, slots: Sequence[Slot], constant: Collection[int], replicated: bool
) -> list[Task]:
    """The tasks of `segment` whose results matter. The slots `constant` change only by version."""
    pieces = {
        index: _piece(index, slots[index], segment, index in constant, replicated)
        for index in (*segment.reads, *segment.writes)
    }
    builder, graph = Builder(), trim(segment.graph)
    values: dict[fx.Node, Any] = {}
    for node, index in zip(inputs(graph), segment.reads, strict=True):
        values[node] = _whole(pieces[index], value(node).shape)
    for node in calls(graph):
        builder.node = node
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = result = _lower_node(builder, args, kwargs)
        if isinstance(result, Value):
            builder.limit(result)
            if args and isinstance(args[0], Value):
                builder.note_extract(result, args[0])
            if len(node.users) > 1:
                _share(builder, result)
    results = {node: values[node] for node in outputs(graph)}
    _write_slots(builder, results, outputs(graph), [pieces[i] for i in segment.writes])
    return list(map(as_transposition, without_copies(_needed(builder.tasks))))


def _piece(index: int, slot: Slot, segment: Segment, constant: bool, replicated: bool) -> Buffer:
    precious = slot.role in (Role.STATE, Role.BORROWED) or index in segment.reads
    updated = precious and index in segment.writes
    contended = updated and replicated and not slot.steps[2]
    return Buffer(slot.dtype, prod(slot.shape), index, constant, updated, contended)


def _whole(buffer: Buffer, shape: Sequence[int]) -> Value:
    return Value.stored(shape, Strided(buffer, dense_strides(shape)))


def _share(builder: Builder, result: Value) -> None:
    """Prepare for several users. If a product will need it in memory, all may as well read that."""
    if result.dtype in HALVES and _reaches_library(builder.node):
        result = builder.widen(result)
        if factors.narrow_weight(result):
            return
    elif result.root.narrower and not _reaches_library(builder.node):
        result = result.root.narrower  # It takes half the memory.
    users = list(builder.node.users)
    users += [user for view in users if view.target is aten.reshape.default for user in view.users]
    if (
        result.cost
        and result.dtype in (torch.float32, torch.float64)
        and any(user.target in _PRODUCTS for user in users)
    ):
        builder.strided(result) if result.rank <= 2 else builder.dense(result)
    builder.share(result)


def _reaches_library(node: fx.Node) -> bool:
    """Whether the kernel library will read `node`, or a view of it, as float32."""
    return any(
        (packet in _LIBRARY and not _takes_pairs(user))
        or (packet in _VIEWS and _reaches_library(user))
        for user in node.users
        for packet in [getattr(user.target, "overloadpacket", None)]
    )


def _takes_pairs(node: fx.Node) -> bool:
    return factors.is_paired_product(node) or paired_convolutions.is_paired(node)


def _lower_node(builder: Builder, args: Any, kwargs: Any) -> Any:
    node = builder.node
    if node.target is getitem:
        return args[0][args[1]]
    rule = lowering_of(node.target)
    tensors = tensors_of([*map(value, node.all_input_nodes), value(node)])
    if rule and all(t.dtype in REGISTERS and (t.numel() or rule.takes_empty) for t in tensors):
        with suppress(Unsupported):
            return rule.lower(builder, *args, **kwargs)
    if is_pure(node, ("aten",)) and (results := [*tensors_of(value(node))]):
        if not any(tensor.numel() for tensor in results):
            return map_tensors(lambda x: builder.empty(x.shape, x.dtype), value(node))
        if (result := _of_nothing(builder, args)) is not None:
            return result
    return _fall_back(builder, args, kwargs)


def _of_nothing(builder: Builder, args: Any) -> Value | None:
    """The result of a sum of no terms, or of a change to no elements, if the node is one."""
    packet, like = getattr(builder.node.target, "overloadpacket", None), builder.result
    if all(x.size for x in args if isinstance(x, Value)):
        return None
    if packet in _SUMS and like.dtype in REGISTERS:
        return builder.full(like.shape, 0, like.dtype)
    return args[0] if packet in _CHANGES else None


def _fall_back(builder: Builder, args: Any, kwargs: Any) -> Any:
    def described(item: Any) -> Any:
        return _dense(builder, item) if isinstance(item, Value) else item

    def made(item: Any) -> Any:
        return builder.empty(item.shape, item.dtype) if isinstance(item, Tensor) else item

    node = builder.node
    results: Any = fx.node.map_aggregate(builder.result, made)
    used = results if node.users else None
    if isinstance(results, list | tuple) and all(user.target is getitem for user in node.users):
        wanted = {user.args[1] for user in node.users}
        used = [result if place in wanted else None for place, result in enumerate(results)]
    args, kwargs, used = fx.node.map_aggregate((args, kwargs, used), described)
    builder.add(Fallback(node.target, args, kwargs, used, has_effect(node)))
    return results


def _dense(builder: Builder, tensor: Value) -> Dense:
    if not tensor.size:
        return Dense(Buffer(tensor.dtype, 0), 0, tensor.shape)
    memory = builder.dense(tensor)
    return Dense(memory.buffer, memory.offset, tensor.shape)


def _write_slots(
    builder: Builder, results: dict[fx.Node, Value], nodes: list[fx.Node], pieces: list[Buffer]
) -> None:
    """Compute every result apart from the slots, and only then copy them there.

    So no result sees another's new value. Fusion removes the copy wherever that is safe.
    """
    staged = []
    for node, piece in zip(nodes, pieces, strict=True):
        builder.node, result = node, results[node]
        if not result.size:
            continue
        if result.dtype not in REGISTERS:
            result = _copied_by_torch(builder, result, builder.empty(result.shape, result.dtype))
        memory = result.strided()
        if memory == Strided(piece, dense_strides(result.shape)):
            continue
        if result.buffers() and (not memory or memory.buffer.updated):
            memory = builder.store(result, range(result.rank))
        if memory:
            result = Value.stored(result.shape, memory)
        staged.append((node, result, _whole(piece, result.shape)))
    for builder.node, result, target in staged:
        if result.dtype in REGISTERS:
            builder.write(target, result)
        else:
            _copied_by_torch(builder, result, target)


def _copied_by_torch(builder: Builder, source: Value, target: Value) -> Value:
    arguments = (_dense(builder, source),)
    builder.add(Fallback(aten.alias.default, arguments, {}, _dense(builder, target), False))
    return target


def _needed(tasks: list[Task]) -> list[Task]:
    live: set[Buffer] = set()
    kept = []
    for task in reversed(tasks):
        matters = task.has_effect if isinstance(task, Fallback) else not task.writes
        if matters or any(buffer.slot is not None or buffer in live for buffer in task.writes):
            live.update(task.reads)
            kept.append(task)
    return kept[::-1]
