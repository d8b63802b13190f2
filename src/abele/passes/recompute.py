"""Trades time for memory: the backward pass computes activations again instead of keeping them.

Checkpoints cut `forward` into stretches. What one stretch hands to a later one is kept. Everything
else that the backward pass reads is computed again from those values, just before it is needed. The
last stretch is left alone, since its backward pass follows at once.
"""

from operator import getitem

from torch import fx

from abele import ops
from abele.ir.graph import Graph, calls, is_pure
from abele.passes.simplify import simplify


def recompute(graph: fx.Graph) -> fx.Graph:
    """`graph`, whose last stretch is its backward pass, with copies of the earlier stretches."""
    nodes = calls(graph)
    backward = max(map(_stretch, nodes), default=0)
    dropped: set[fx.Node] = set()
    for node in nodes:
        early = _stretch(node) < backward - 1
        handed_on = any(_stretch(node) < _stretch(user) < backward for user in node.users)
        repeatable = node.args[0] in dropped if node.target is getitem else _is_repeatable(node)
        if early and repeatable and not handed_on:
            dropped.add(node)
    if not dropped:
        return graph
    result = Graph()
    copies: dict[fx.Node, fx.Node] = {}
    again: dict[fx.Node, fx.Node] = {}
    order = {node: number for number, node in enumerate(nodes)}

    def late(node: fx.Node) -> fx.Node:
        return again.get(node) or copies[node]

    for node in graph.nodes:
        if _stretch(node) < backward:
            copies[node] = result.node_copy(node, copies.__getitem__)
            continue
        for source in sorted(_take_sources(node, dropped), key=order.__getitem__):
            again[source] = result.node_copy(source, late)
            again[source].meta["recomputed"] = True
        copies[node] = result.node_copy(node, late)
    return simplify(result, fold=False)


def _stretch(node: fx.Node) -> int:
    stretch: int = node.meta.get("stretch", 0)
    return stretch


def _is_repeatable(node: fx.Node) -> bool:
    # No weight can be updated until the last guard has passed, so a guard is not put off.
    return is_pure(node) and node.target is not ops.guard


def _take_sources(node: fx.Node, dropped: set[fx.Node]) -> list[fx.Node]:
    """Remove from `dropped`, and return, what must be computed again before `node` can run."""
    found, pending = [], [node]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in dropped:
                dropped.remove(source)
                found.append(source)
                pending.append(source)
    return found
