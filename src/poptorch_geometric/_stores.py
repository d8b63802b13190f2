"""The parts of a graph. PyG keeps each type of node or edge in a store, and `Data` has just one."""

from typing import Any, TypeAlias

from torch_geometric.data import Data, HeteroData

Graph: TypeAlias = Data | HeteroData
Type = Any
"""A node type, an edge type, or None for the store of a `Data` or the global one."""
Counts = dict[Type, int]


def stores(graph: Graph) -> dict[Type, Any]:
    """Every store by its type: the global one, then those of nodes, then those of edges."""
    return {None: graph.stores[0]} | node_stores(graph) | edge_stores(graph)


def node_stores(graph: Graph) -> dict[Type, Any]:
    if isinstance(graph, HeteroData):
        return {kind: graph[kind] for kind in sorted(graph.node_types)}
    return {None: graph.stores[0]}


def edge_stores(graph: Graph) -> dict[Type, Any]:
    if isinstance(graph, HeteroData):
        return {kind: graph[kind] for kind in sorted(graph.edge_types)}
    return {None: graph.stores[0]}


def node_counts(graph: Graph) -> Counts:
    return {kind: int(store.num_nodes or 0) for kind, store in node_stores(graph).items()}


def edge_counts(graph: Graph) -> Counts:
    return {kind: int(store.num_edges) for kind, store in edge_stores(graph).items()}


def ends(edge_type: Type) -> tuple[Type, Type]:
    """The types of the nodes at which edges of a type start and end."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])
