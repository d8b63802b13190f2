"""Computes only the rows that are read, as when a classifier takes one token of a sequence.

A slice moves up the graph through operators that treat each row on its own, for as long as all the
users of a result want the same rows.
"""

from math import prod
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abele.ir.graph import Graph, add_node, is_pure, map_tensors, stand_in, value

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default: 0, aten.addmm.default: 1}
"""With the position of the left factor."""
_RESHAPES = (aten.reshape.default, aten.view.default, aten.unsqueeze.default, aten.squeeze.dim)
_SLICES = (aten.select.int, aten.slice.Tensor)
_SUMS = (aten.mean.dim, aten.sum.dim_IntList)


class _Rows(NamedTuple):
    """`[:, start:stop, :]` of a tensor that is seen as `[-1, extent, inner]`."""

    extent: int
    inner: int
    start: int
    stop: int

    def dim_in(self, shape: torch.Size) -> int | None:
        """The one dimension that holds the whole of the middle axis."""
        for dim, size in enumerate(shape):
            after = prod(shape[dim + 1 :])
            if after and self.inner % after == 0 and size * after % (self.extent * self.inner) == 0:
                return dim
        return None

    def shape_in(self, shape: torch.Size, dim: int) -> list[int]:
        size = shape[dim] // self.extent * (self.stop - self.start)
        return [*shape[:dim], size, *shape[dim + 1 :]]


class _Trim(NamedTuple):
    """How a node computes only some rows."""

    rows: _Rows
    dim: int
    operands: dict[int, _Rows]
    """What it reads of its arguments, by their positions. It reads all of the others."""


def trim(graph: fx.Graph) -> fx.Graph:
    """An equivalent graph, which is `graph` itself unless a matrix product becomes smaller."""
    trims = _plan(graph)
    if not any(node.target in _PRODUCTS for node in trims):
        return graph
    result = Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in trims:
            copies[node] = _trimmed(result, node, trims, copies)
        elif node.target in _SLICES and (source := node.all_input_nodes[0]) in trims:
            copies[node] = _reshape(result, copies[source], list(value(node).shape), node)
        else:
            copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def _plan(graph: fx.Graph) -> dict[fx.Node, _Trim]:
    wanted: dict[fx.Node, _Rows | None] = {}
    trims: dict[fx.Node, _Trim] = {}

    def ask(source: fx.Node, rows: _Rows | None) -> None:
        wanted[source] = rows if wanted.get(source, rows) == rows else None

    for node in reversed(graph.nodes):
        operands = {0: taken} if node.target in _SLICES and (taken := _taken(node)) else {}
        if (rows := wanted.get(node)) and (found := _trim_of(node, rows)):
            trims[node], operands = found, found.operands
        whole = node.all_input_nodes
        if operands:
            whole = []
            others = [x for position, x in enumerate(node.args) if position not in operands]
            fx.map_arg((others, node.kwargs), whole.append)
        for source in whole:
            ask(source, None)
        for position, part in operands.items():
            ask(node.args[position], part)
    return trims


def _taken(node: fx.Node) -> _Rows | None:
    args: Any = node.args
    shape = value(args[0]).shape
    if node.kwargs or len(args) < 3 or not value(node).numel():
        return None
    dim = args[1] % len(shape)
    everything = range(shape[dim])
    if node.target is aten.select.int:
        taken = everything[args[2] :][:1]
    else:
        taken = everything[slice(*(*args[2:], None, None)[:3])]
    if taken.step != 1 or taken == everything:
        return None
    return _Rows(shape[dim], prod(shape[dim + 1 :]), taken.start, taken.stop)


def _trim_of(node: fx.Node, rows: _Rows) -> _Trim | None:
    args: Any = node.args
    shape = _first(value(node)).shape
    if (dim := rows.dim_in(shape)) is None:
        return None
    if node.target in _RESHAPES:
        return None if rows.dim_in(value(args[0]).shape) is None else _Trim(rows, dim, {0: rows})
    if node.target is getitem:
        is_only = args[1] == 0 and len(args[0].users) == 1 and _is_row_norm(args[0], dim)
        return _Trim(rows, dim, {0: rows}) if is_only and _trim_of(args[0], rows) else None
    operands = {}
    for position in _row_operands(node, dim):
        own = value(args[position]).shape
        at = dim + len(own) - len(shape)
        if at >= 0 and own[at] == shape[dim]:
            inner = rows.inner // prod(shape[dim + 1 :]) * prod(own[at + 1 :])
            operands[position] = rows._replace(inner=inner)
    has_elements = operands and all(x.inner for x in operands.values())
    return _Trim(rows, dim, operands) if has_elements else None


def _row_operands(node: fx.Node, dim: int) -> list[int]:
    """The arguments that are matched with the result along `dim`, if there are such."""
    target: Any = node.target
    args: Any = node.args
    if not is_pure(node, ("aten",)) or any(isinstance(x, fx.Node) for x in node.kwargs.values()):
        return []
    if target in _PRODUCTS:
        return [] if dim else list(range(_PRODUCTS[target] + 1))
    if target in _SUMS:
        rank = value(args[0]).dim()
        keeps = len(args) == 3 and args[1] and args[2] and all(x % rank != dim for x in args[1])
        return [0] if keeps else []
    if torch.Tag.pointwise in target.tags and isinstance(value(node), Tensor):
        return [position for position, x in enumerate(args) if isinstance(x, fx.Node)]
    return [0] if target is aten._to_copy.default or _is_row_norm(node, dim) else []


def _is_row_norm(node: fx.Node, dim: int) -> bool:
    args: Any = node.args
    is_norm = node.target is aten.native_layer_norm.default
    return is_norm and dim < value(args[0]).dim() - len(args[1])


def _first(result: Any) -> Any:
    return result if isinstance(result, Tensor) else result[0]


def _trimmed(
    graph: fx.Graph, node: fx.Node, trims: dict[fx.Node, _Trim], copies: dict[fx.Node, fx.Node]
) -> fx.Node:
    rows, dim, operands = trims[node]
    sources: Any = node.args
    args: Any = list(fx.map_arg(node.args, copies.__getitem__))
    for position, part in operands.items():
        if sources[position] not in trims:
            args[position] = _cut(graph, args[position], part, node)
    if node.target in _RESHAPES:
        return _reshape(graph, args[0], rows.shape_in(value(node).shape, dim), node)
    like = map_tensors(lambda x: stand_in(tuple(rows.shape_in(x.shape, dim)), x.dtype), value(node))
    return add_node(graph, node.target, args, dict(node.kwargs), **node.meta | {"val": like})


def _cut(graph: fx.Graph, whole: fx.Node, rows: _Rows, user: fx.Node) -> fx.Node:
    shape, dtype = value(whole).shape, value(whole).dtype
    dim = rows.dim_in(shape) or 0
    after = rows.inner // prod(shape[dim + 1 :])
    before = [*shape[:dim], shape[dim] // rows.extent // after]
    spread = _reshape(graph, whole, [*before, rows.extent, after, *shape[dim + 1 :]], user)
    like = stand_in((*before, rows.stop - rows.start, after, *shape[dim + 1 :]), dtype)
    args = spread, dim + 1, rows.start, rows.stop
    part = add_node(graph, aten.slice.Tensor, args, {}, **user.meta | {"val": like})
    return _reshape(graph, part, rows.shape_in(shape, dim), user)


def _reshape(graph: fx.Graph, source: fx.Node, shape: list[int], user: fx.Node) -> fx.Node:
    like = stand_in(tuple(shape), value(source).dtype)
    return add_node(graph, aten.reshape.default, (source, shape), {}, **user.meta | {"val": like})
