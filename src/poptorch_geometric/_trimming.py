"""Removes random nodes and edges from graphs that are too large for a batch.

Both functions change the graphs, so they must be given copies.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from poptorch_geometric._levels import Field, Level
from poptorch_geometric._stores import Graph, Type, edge_stores, ends, node_stores, stores


def trim_nodes(
    graphs: Sequence[Graph], fields: Sequence[Field], kind: Type, limit: int, seeds: int
) -> None:
    """Leave `limit` nodes of a type, but always each graph's first `seeds` nodes, or else one."""
    counts = [int(node_stores(graph)[kind].num_nodes) for graph in graphs]
    ranks = [torch.rand(count) for count in counts]
    for rank in ranks:
        rank[slice(seeds) if seeds else rank.argsort()[:1]] = -1
    order = torch.cat(ranks)
    kept = _lowest(order, max(limit, int((order < 0).sum())))
    for graph, keep in zip(graphs, kept.split(counts), strict=True):
        if not keep.all():
            _keep_nodes(graph, fields, kind, keep)


def trim_edges(graphs: Sequence[Graph], fields: Sequence[Field], kind: Type, limit: int) -> None:
    """Leave `limit` edges of a type."""
    counts = [edge_stores(graph)[kind].num_edges for graph in graphs]
    kept = _lowest(torch.rand(sum(counts)), limit)
    for graph, keep in zip(graphs, kept.split(counts), strict=True):
        _keep(graph, fields, kind, Level.EDGE, keep)


def _lowest(ranks: Tensor, count: int) -> Tensor:
    return torch.zeros(len(ranks), dtype=torch.bool).index_fill_(0, ranks.argsort()[:count], True)


def _keep_nodes(graph: Graph, fields: Sequence[Field], kind: Type, keep: Tensor) -> None:
    numbers = (keep.cumsum(0) - 1).where(keep, -1)
    for edge_type, store in edge_stores(graph).items():
        if kind not in ends(edge_type):
            continue
        for key in store:
            if key != "edge_index" and ("index" in key or key == "face"):
                warnings.warn(
                    f"Trimming renumbers nodes, but not in {key}. If that holds the numbers of "
                    "nodes, allow more nodes in FixedSizeOptions.",
                    stacklevel=1,
                )
        if (edges := store.get("edge_index")) is not None:
            rows = zip(edges, ends(edge_type), strict=True)
            renumbered = torch.stack([numbers[row] if end == kind else row for row, end in rows])
            store["edge_index"] = renumbered.to(edges.dtype)
            _keep(graph, fields, edge_type, Level.EDGE, (renumbered >= 0).all(0))
    _keep(graph, fields, kind, Level.NODE, keep)


def _keep(graph: Graph, fields: Iterable[Field], kind: Type, level: Level, keep: Tensor) -> None:
    store, rows = stores(graph)[kind], keep.nonzero().flatten()
    for field in fields:
        if (field.kind, field.level) == (kind, level):
            store[field.key] = store[field.key].index_select(field.dim, rows)
    if (count := f"num_{level.value}") in store:
        store[count] = len(rows)
