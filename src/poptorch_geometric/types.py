"""Lets `Data`, `HeteroData` and their batches be the arguments and results of an executor."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from poptorch._structures import FieldParser, rebuild, register_default_parser, tensors_in
from poptorch_geometric._stores import Graph, edge_stores, node_stores, stores

_BOUNDARIES = ("_slice_dict", "_inc_dict")
"""Where a batch keeps the places at which its graphs start. They hold only for its own tensors."""


class PyGArgsParser(FieldParser):
    """Finds a graph's tensors in order of key: global ones, those of nodes, then those of edges."""

    def yieldTensors(self, struct: Graph) -> Iterable[Tensor]:
        return iter(tensors_in(self.fields(struct)))

    def fields(self, struct: Graph) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for kind, store in stores(struct).items():
            prefix = "" if kind is None else f"{kind}."
            found |= {prefix + key: store[key] for key in _tensor_keys(store)}
            if (count := _stated_node_count(store)) is not None:
                found[prefix + "num_nodes"] = count
        return found

    def numbers(self, struct: Graph) -> dict[str, Any]:
        return {
            key if kind is None else f"{kind}.{key}": value
            for kind, store in stores(struct).items()
            for key, value in store.items()
            if isinstance(value, int | float) and key not in ("num_nodes", "num_edges")
        }

    def reconstruct(self, original_structure: Graph, tensor_iterator: Iterator[Tensor]) -> Graph:
        graph = _without_boundaries(original_structure)
        for store in stores(graph).values():
            if (count := _stated_node_count(store)) is not None:
                store["num_nodes"] = count
            for key in _tensor_keys(store):
                store[key] = rebuild(store[key], tensor_iterator)
        return graph

    def joined(self, batches: Sequence[Graph]) -> Graph:
        """Join tensors along dimension 0, and lists. The counts stay those of one micro-batch."""
        first, graph = batches[0], _without_boundaries(batches[0])
        parts = [stores(batch) for batch in batches]
        for kind, store in stores(graph).items():
            for key in list(store):
                store[key] = _joined(key, [part[kind][key] for part in parts])
        for key, find in (("num_nodes", node_stores), ("num_edges", edge_stores)):
            for old, new in zip(find(first).values(), find(graph).values(), strict=True):
                if (count := getattr(old, key)) != getattr(new, key):
                    new[key] = count
        return graph


def registerCustomArgParsers() -> None:
    """Make executors and loaders use `PyGArgsParser` for graphs, unless they have another."""
    for kind in (Data, HeteroData):
        register_default_parser(kind, PyGArgsParser())


def _tensor_keys(store: Any) -> list[str]:
    return sorted(key for key, value in store.items() if key != "num_nodes" and tensors_in(value))


def _stated_node_count(store: Any) -> int | None:
    """The number of nodes, unless a tensor's shape gives it. PyG would read it from the edges."""
    if "num_nodes" in store:
        return int(store["num_nodes"])
    edges_only = not getattr(store, "can_infer_num_nodes", True)
    if edges_only and type(edges := store.get("edge_index")) is Tensor:
        return int(edges.max()) + 1 if edges.numel() else 0
    return None


def _without_boundaries(graph: Graph) -> Graph:
    graph = copy.copy(graph)
    for name in _BOUNDARIES:
        vars(graph.stores[0]).pop(name, None)
    return graph


def _joined(key: str, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        _check_alike(key, [list(value.shape) for value in values])
        return torch.cat([torch.atleast_1d(value) for value in values])
    if isinstance(first, dict):
        return {name: _joined(key, [value[name] for value in values]) for name in first}
    if isinstance(first, list) and tensors_in(first):
        return [_joined(key, list(column)) for column in zip(*values, strict=True)]
    if isinstance(first, list):
        return [item for value in values for item in value]
    _check_alike(key, values)
    return first


def _check_alike(key: str, looks: list[Any]) -> None:
    for look in looks:
        if look != looks[0]:
            raise RuntimeError(
                f"The micro-batches of one call must be alike, but {key} is {looks[0]} in one and "
                f"{look} in another. Use FixedSizeDataLoader, or PyG's Pad transform, and "
                "drop_last=True."
            )
