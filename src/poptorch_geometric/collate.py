"""Collaters that pad a batch of graphs to a fixed size, and that join micro-batches."""

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch_geometric.data import HeteroData

from poptorch._data.regroup import joined
from poptorch_geometric import _trimming
from poptorch_geometric._levels import Field, Level, Levels
from poptorch_geometric._stores import (
    Counts,
    Graph,
    Type,
    edge_counts,
    edge_stores,
    ends,
    node_counts,
    node_stores,
    stores,
)
from poptorch_geometric.fixed_size_options import FixedSizeOptions, Size
from poptorch_geometric.pyg_collate import Collater, Keys


def make_exclude_keys(include_keys: Container[str], data: Graph) -> tuple[str, ...]:
    """The keys of `data` that are not among `include_keys`."""
    included = {include_keys} if isinstance(include_keys, str) else include_keys
    keys = dict.fromkeys(key for store in data.stores for key in store)
    return tuple(key for key in keys if key not in included)


class FixedSizeCollater(Collater):
    """Joins graphs into a batch of a fixed size, by adding padding graphs after them.

    Args:
        fixed_size_options: For heterogeneous graphs, they are converted in place.
        add_masks_to_batch: Add `graphs_mask`, `nodes_mask` and `edges_mask`, true for real items.
        trim_nodes: Remove random nodes if there are too many. Each graph keeps at least one.
        trim_edges: Remove random edges if there are still too many.
    """

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool = False,
        trim_nodes: bool = False,
        trim_edges: bool = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
    ):
        super().__init__(follow_batch, exclude_keys)
        self.opts, self.add_masks_to_batch = fixed_size_options, add_masks_to_batch
        self.trim_nodes, self.trim_edges = trim_nodes, trim_edges
        self.levels = Levels()

    def __call__(self, data_list: list[Graph]) -> Graph:
        if not isinstance(data_list, list):
            raise TypeError(f"Expected list, got {type(data_list).__name__}.")
        return self.padded(data_list)

    def padded(
        self, graphs: Sequence[Graph], seeds: Counts | None = None, skip: bool = False
    ) -> Graph:
        """The batch. Trimming spares the first `seeds` nodes of a type.

        With `skip`, each graph is left out for which those before it leave no room.
        """
        node_limits, edge_limits = limits_for(self.opts, graphs[0])
        graphs = [self._copy(graph) for graph in graphs]
        fields, first = self.levels.of(graphs), graphs[0]
        with_edges = {field.kind for field in fields if field.level is Level.EDGE}
        edge_limits = {kind: limit for kind, limit in edge_limits.items() if kind in with_edges}
        if skip:
            graphs = _fitting(graphs, node_limits, edge_limits)
        self._trim(graphs, fields, node_limits, edge_limits, seeds or {})
        nodes = _missing(graphs, node_counts, node_limits, "nodes", "TrimNodes")
        edges = _missing(graphs, edge_counts, edge_limits, "edges", "TrimEdges")
        spare = self.opts.num_graphs - len(graphs)
        if spare < any([*nodes.values(), *edges.values()]):
            raise RuntimeError(
                f"A batch of {len(graphs)} graphs leaves no room for a padding graph, because "
                f"num_graphs is {self.opts.num_graphs}. Raise it in FixedSizeOptions."
            )
        batch = super().__call__([*graphs, *self._padding(first, fields, spare, nodes, edges)])
        if self.add_masks_to_batch:
            batch.graphs_mask = _mask(self.opts.num_graphs, spare)
            for kind, limit in node_limits.items():
                node_stores(batch)[kind]["nodes_mask"] = _mask(limit, nodes[kind])
            for kind, limit in edge_limits.items():
                edge_stores(batch)[kind]["edges_mask"] = _mask(limit, edges[kind])
        return batch

    def _copy(self, graph: Graph) -> Graph:
        """A shallow copy without the excluded keys, whose numbers of nodes are known."""
        counts, graph = node_counts(graph), copy.copy(graph)
        for store in graph.stores:
            for key in self.exclude_keys:
                store[key] = None
        for kind, store in node_stores(graph).items():
            if "num_nodes" in store or not store.can_infer_num_nodes:
                store["num_nodes"] = counts[kind]
        return graph

    def _trim(
        self, graphs: list[Graph], fields: list[Field], nodes: Counts, edges: Counts, seeds: Counts
    ) -> None:
        if self.trim_nodes:
            joined_types = {end for kind in edges for end in ends(kind)}
            for kind, count in _sum(graphs, node_counts).items():
                limit = nodes[kind] - (kind in joined_types)  # Padding edges need a node.
                if count > limit:
                    _trimming.trim_nodes(graphs, fields, kind, limit, seeds.get(kind, 0))
        if self.trim_edges:
            for kind, count in _sum(graphs, edge_counts).items():
                if count > edges.get(kind, count):
                    _trimming.trim_edges(graphs, fields, kind, edges[kind])

    def _padding(
        self, like: Graph, fields: list[Field], count: int, nodes: Counts, edges: Counts
    ) -> list[Graph]:
        """`count` graphs that share the nodes and edges. Edges go only to graphs with nodes."""
        takers = {kind: min(count, *(nodes[end] for end in ends(kind))) for kind in edges}
        if any(edges[kind] and not takers[kind] for kind in edges):
            warnings.warn(
                "The real nodes fill a batch, so its padding edges refer to a node that does not "
                "exist. Allow one more node in FixedSizeOptions.",
                stacklevel=1,
            )

        @functools.cache  # There are few sizes among them.
        def graph(own_nodes: tuple[int, ...], own_edges: tuple[int, ...]) -> Graph:
            counts = zip(nodes, own_nodes, strict=True), zip(edges, own_edges, strict=True)
            return self._blank(like, fields, *map(dict, counts))

        return [
            graph(
                tuple(_share(total, count, at) for total in nodes.values()),
                tuple(_share(total, takers[kind] or 1, at) for kind, total in edges.items()),
            )
            for at in range(count)
        ]

    def _blank(self, like: Graph, fields: list[Field], nodes: Counts, edges: Counts) -> Graph:
        options, graph = self.opts, copy.copy(like)
        own = stores(graph)
        for store in own.values():
            for key, value in (options.pad_graph_defaults or {}).items():
                if key in store:
                    store[key] = value
        fills: dict[Level, Any] = {
            Level.NODE: options.node_pad_value,
            Level.EDGE: options.edge_pad_value,
            Level.GRAPH: options.graph_pad_value,
        }
        examples = stores(like)
        for kind, key, dim, level in fields:
            example = examples[kind][key]
            shape = list(example.shape)
            if level is not Level.GRAPH:
                shape[dim] = (nodes if level is Level.NODE else edges)[kind]
            is_zero = example.dtype == torch.bool or "index" in key or key == "face"
            own[kind][key] = example.new_full((), 0 if is_zero else fills[level]).expand(shape)
        for kind, count in nodes.items():
            own[kind]["num_nodes"] = count
        return graph


class MicroBatchCollater:
    """Collates each `mini_batch_size` items alone, and joins the results along dimension 0."""

    def __init__(self, collater: Callable[[list[Any]], Any], mini_batch_size: int | None = None):
        self.collater, self.mini_batch_size = collater, mini_batch_size

    def __call__(self, batch: list[Any]) -> Any:
        size = self.mini_batch_size or len(batch)
        return joined([self.collater(batch[at : at + size]) for at in range(0, len(batch), size)])


class CombinedBatchingCollater(MicroBatchCollater):
    """Makes the batch for one call, from a whole number of micro-batches of `mini_batch_size`.

    Every tensor is joined along dimension 0. So k micro-batches give an `edge_index` of the shape
    `[2k, E]`, whose indices stay local to each.
    """

    def __call__(self, batch: list[Any]) -> Any:
        if self.mini_batch_size and len(batch) % self.mini_batch_size:
            raise AssertionError(
                f"Invalid batch size: {len(batch)} graphs do not make whole micro-batches of "
                f"{self.mini_batch_size}. Use drop_last=True."
            )
        return super().__call__(batch)


def limits_for(options: FixedSizeOptions, graph: Graph) -> tuple[Counts, Counts]:
    """How many nodes and edges of each type in `graph` a batch has."""
    if isinstance(graph, HeteroData):
        options.to_hetero(graph.node_types, graph.edge_types)
    return (
        {kind: _limit(options.num_nodes, kind, "num_nodes") for kind in node_stores(graph)},
        {kind: _limit(options.num_edges, kind, "num_edges") for kind in edge_stores(graph)},
    )


def _limit(size: Size, kind: Type, name: str) -> int:
    sizes = size if isinstance(size, dict) else {None: size}
    if kind not in sizes:
        needed = "one number for graphs without types" if kind is None else f"a number for {kind}"
        raise ValueError(f"FixedSizeOptions.{name} needs {needed}, but it is {size}.")
    return int(sizes[kind])


def _sum(graphs: Sequence[Graph], count: Callable[[Graph], Counts]) -> Counter[Type]:
    total = Counter[Type]()
    for graph in graphs:
        total.update(count(graph))
    return total


def _missing(
    graphs: Sequence[Graph], count: Callable[[Graph], Counts], limits: Counts, what: str, cure: str
) -> Counts:
    total = _sum(graphs, count)
    for kind, limit in limits.items():
        if total[kind] > limit:
            raise RuntimeError(
                "The fixed sizes given don't allocate enough space for the number of "
                f"{'real' if kind is None else kind} {what}: the batch has {total[kind]}, and "
                f"there is room for {limit}. Raise num_{what} in FixedSizeOptions, or use "
                f"OverSizeStrategy.{cure}."
            )
    return {kind: limit - total[kind] for kind, limit in limits.items()}


def _fitting(graphs: Sequence[Graph], nodes: Counts, edges: Counts) -> list[Graph]:
    chosen: list[Graph] = []
    for graph in graphs:
        more = [*chosen, graph]
        more_nodes, more_edges = _sum(more, node_counts), _sum(more, edge_counts)
        if all(more_nodes[kind] < limit for kind, limit in nodes.items()) and all(
            more_edges[kind] <= limit for kind, limit in edges.items()
        ):
            chosen = more
    return chosen


def _share(total: int, takers: int, at: int) -> int:
    return total // takers + (at < total % takers) if at < takers else 0


def _mask(length: int, padding: int) -> torch.Tensor:
    return torch.arange(length) < length - padding
