"""Tells whether a graph's tensor has a row for each node, for each edge, or for neither."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric.data.storage import E_KEYS, N_KEYS

from poptorch_geometric._stores import Graph, Type, edge_counts, node_counts, stores


class Level(Enum):
    NODE = "nodes"
    EDGE = "edges"
    GRAPH = "graphs"


class Field(NamedTuple):
    """A tensor of each graph. `dim` is the dimension along which PyG joins it."""

    kind: Type
    key: str
    dim: int
    level: Level


class Levels:
    """Judges by lengths. One graph can mislead, so the graphs seen earlier count too."""

    def __init__(self) -> None:
        self._possible: dict[tuple[Type, str], set[Level | int]] = {}
        """The levels that each field's lengths have fitted, and its length if that never varied."""

    def of(self, graphs: Sequence[Graph]) -> list[Field]:
        """The dense tensors of the graphs."""
        dims = {}
        for graph in graphs:
            for name, dim, fitting in _measured(graph):
                dims[name] = dim
                self._possible[name] = self._possible.get(name, fitting) & fitting or fitting
        return [
            Field(*name, dim, _likeliest(*name, self._possible[name])) for name, dim in dims.items()
        ]


def _measured(graph: Graph) -> Iterator[tuple[tuple[Type, str], int, set[Level | int]]]:
    counts = {Level.NODE: node_counts(graph), Level.EDGE: edge_counts(graph)}
    for kind, store in stores(graph).items():
        for key, value in store.items():
            if key == "num_nodes" or not isinstance(value, Tensor):
                continue
            dim: Any = graph.__cat_dim__(key, value, store)
            if isinstance(dim, tuple):
                raise RuntimeError(f"The sparse tensor {key} cannot be padded. Use an edge_index.")
            if dim is None or value.dim() == 0:
                yield (kind, key), 0, {1}
            else:
                length = value.shape[dim]
                levels = [level for level in counts if counts[level].get(kind) == length]
                yield (kind, key), dim, {length, *levels}


def _likeliest(kind: Type, key: str, possible: set[Level | int]) -> Level:
    if Level.EDGE in possible and (key in E_KEYS or key == "e_id" or "edge" in key):
        return Level.EDGE
    of_nodes = key in N_KEYS or key == "z" or "node" in key
    if 1 in possible and kind is None and not (of_nodes and Level.NODE in possible):
        return Level.GRAPH
    return next((level for level in Level if level in possible), Level.GRAPH)
