"""Removes dead nodes, merges equal ones, and computes what depends on constants alone."""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele import ops
from abele.errors import Fault
from abele.ir.graph import (
    Constant,
    Graph,
    add_node,
    ancestors,
    compute,
    frozen,
    has_effect,
    is_pure,
    tensors_of,
    value,
)

aten = torch.ops.aten

_LARGEST_FOLDED = 1 << 16


def simplify(graph: fx.Graph, fold: bool = True) -> fx.Graph:
    """An equivalent graph with the same placeholders. With `fold`, it may gain `Constant`s."""
    merged = _merge(graph)
    return _merge(merged) if fold and _fold(merged) else merged


def _merge(graph: fx.Graph) -> fx.Graph:
    live = ancestors([node for node in graph.nodes if node.op == "output" or has_effect(node)])
    result = Graph()
    copies: dict[fx.Node, fx.Node] = {}
    seen: dict[Any, fx.Node] = {}
    for node in sorted(graph.nodes, key=lambda node: node.op != "placeholder"):
        if node.op != "placeholder" and node not in live:
            continue
        key: Any = node
        if node.op == "call_function" and not has_effect(node):
            arguments = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            key = node.target, frozen(arguments), node.meta.get("recomputed", False)
        if key not in seen:
            seen[key] = result.node_copy(node, copies.__getitem__)
        copies[node] = seen[key]
    return result


def _fold(graph: fx.Graph) -> bool:
    """Replace small static subgraphs of `graph` by their values. Say whether there were any."""
    known: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if all(source in known for source in node.all_input_nodes) and _can_fold(node):
            try:
                known[node] = compute(node, known.__getitem__)
            except Fault:
                continue  # It is raised again, in its place, when the program runs.
    edge = [
        node
        for node, result in known.items()
        if not (isinstance(node.target, Constant) or _is_formula(node))
        and isinstance(result, Tensor)
        and any(user not in known for user in node.users)
    ]
    for node in edge:
        with graph.inserting_before(node):
            node.replace_all_uses_with(_constant(graph, known[node], node.meta))
    return bool(edge)


def _is_formula(node: fx.Node) -> bool:
    """Whether `node` is a factory that costs less to compute than to read."""
    return getattr(node.target, "overloadpacket", None) in (aten.full, aten.arange)


def _can_fold(node: fx.Node) -> bool:
    target = node.target
    if isinstance(target, Constant):
        return True
    if not (is_pure(node, ("aten",)) or target is getitem or target is ops.guard):
        return False
    return sum(tensor.numel() for tensor in tensors_of(value(node))) <= _LARGEST_FOLDED


def _constant(graph: fx.Graph, tensor: Tensor, meta: dict[str, Any]) -> fx.Node:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    rows = tensor.view(-1, 1).view(torch.uint8) if tensor.numel() else None
    if rows is not None and not tensor.is_complex() and bool((rows == rows[0]).all()):
        args = (list(tensor.shape), tensor.view(-1)[0].item())
        return add_node(graph, aten.full.default, args, {"dtype": tensor.dtype}, **meta)
    return add_node(graph, Constant(tensor), (), {}, **meta)
