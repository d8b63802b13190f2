"""The sizes to which batches of graphs are padded."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from tqdm import tqdm

from poptorch_geometric._stores import Counts, Graph, Type, edge_counts, node_counts

Size = Any
"""A number, or a dict with one for each type of node or edge."""


@dataclass(eq=False)
class FixedSizeOptions:
    """The size of a padded batch, and what fills the padding.

    Args:
        num_nodes: The nodes in a batch. For heterogeneous graphs, a number applies to each type,
            and a dict gives each type its own.
        num_edges: Likewise the edges. By default n(n - 1), for n nodes in all.
        num_graphs: The graphs in a batch, of which at least one is padding.
        node_pad_value: Fills the tensors of padding nodes. Boolean tensors always get False.
        edge_pad_value: Likewise for edges.
        graph_pad_value: Likewise for the tensors that belong to a whole graph.
        pad_graph_defaults: The values of a padding graph's fields that are not tensors. By default
            they are those of the batch's first graph.
    """

    num_nodes: Size
    num_edges: Size = None
    num_graphs: int = 2
    node_pad_value: float | None = None
    edge_pad_value: float | None = None
    graph_pad_value: float | None = None
    pad_graph_defaults: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_graphs < 2:
            raise ValueError(
                f"num_graphs is {self.num_graphs}, but it counts the padding graph, so it must be "
                "at least 2."
            )
        if self.num_edges is None:
            self.num_edges = self.total_num_nodes * (self.total_num_nodes - 1)
        self.node_pad_value = self.node_pad_value or 0.0
        self.edge_pad_value = self.edge_pad_value or 0.0
        self.graph_pad_value = self.graph_pad_value or 0.0
        self.pad_graph_defaults = self.pad_graph_defaults or {}

    def is_hetero(self) -> bool:
        """Whether nodes and edges both have a number for each type."""
        return isinstance(self.num_nodes, dict) and isinstance(self.num_edges, dict)

    def to_hetero(self, node_types: Iterable[Type], edge_types: Iterable[Type]) -> Self:
        """Replace a single number by the same number for each type, in place."""
        if not isinstance(self.num_nodes, dict):
            self.num_nodes = dict.fromkeys(node_types, self.num_nodes)
        if not isinstance(self.num_edges, dict):
            self.num_edges = dict.fromkeys(edge_types, self.num_edges)
        return self

    @property
    def total_num_nodes(self) -> int:
        """The nodes of all types."""
        return _total(self.num_nodes)

    @property
    def total_num_edges(self) -> int:
        """The edges of all types."""
        return _total(self.num_edges)

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        batch_size: int,
        sample_limit: int | None = None,
        progress_bar: bool | None = None,
    ) -> Self:
        """Room for `batch_size - 1` of the largest of the first `sample_limit` graphs, and padding.

        By default a progress bar is shown for 10,000 graphs or more.
        """
        count = len(dataset) if sample_limit is None else min(sample_limit, len(dataset))
        shown = count >= 10_000 if progress_bar is None else progress_bar
        nodes, edges, _ = _largest(dataset[at] for at in tqdm(range(count), disable=not shown))
        return cls(_room(nodes, batch_size - 1), _room(edges, batch_size - 1), batch_size)

    @classmethod
    def from_loader(cls, loader: Iterable[Graph], sample_limit: int = 1000) -> Self:
        """Room for the largest of `sample_limit` batches, and padding. A later one may be larger.

        A shorter loader is read repeatedly, since it may sample other batches each time.
        """
        nodes, edges, graphs = _largest(itertools.islice(_repeatedly(loader), sample_limit))
        return cls(_room(nodes, 1), _room(edges, 1), graphs + 1)


def _total(size: Size) -> int:
    return int(sum(size.values()) if isinstance(size, dict) else size)


def _repeatedly(loader: Iterable[Graph]) -> Iterator[Graph]:
    batch: Any = True
    while batch is not None:
        batch = None
        for batch in loader:
            yield batch


def _largest(batches: Iterable[Graph]) -> tuple[Counts, Counts, int]:
    """The most nodes and edges of each type, and the most graphs, in any one item."""
    nodes: Counts = {}
    edges: Counts = {}
    graphs = 0
    for batch in batches:
        for most, counts in ((nodes, node_counts(batch)), (edges, edge_counts(batch))):
            most.update({kind: max(count, most.get(kind, 0)) for kind, count in counts.items()})
        graphs = max(graphs, getattr(batch, "num_graphs", 1))
    if not graphs:
        raise ValueError("Fixed sizes cannot be found, because there is no graph to measure.")
    return nodes, edges, graphs


def _room(largest: Counts, times: int) -> Size:
    room = {kind: count * times + 1 for kind, count in largest.items()}
    return room.get(None, room)
