"""A batch sampler that packs as many graphs as fit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from torch.utils import data

from poptorch_geometric._stores import Counts, Type, edge_counts, node_counts
from poptorch_geometric.fixed_size_options import Size

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, Iterator)


class _NoLength(NotImplementedError, TypeError):
    """`list` and tqdm do without a length only after a TypeError."""


class StreamPackingSampler(data.Sampler[list[int]]):
    """Fills each batch with the next graphs, keeping a node and an edge for each unused slot.

    Args:
        max_num_nodes: A limit for all nodes together, or a dict with one for each type. By default
            there is room for `max_num_graphs` of the largest graph.
        max_num_edges: Likewise for edges.
        base_sampler: Gives the order of the graphs, by default that of `data_source`.
        allow_skip_data: Skip a graph that does not fit even alone, instead of raising an error.
        allow_oversize: Give such a graph a batch of its own, for a collater that trims.
    """

    def __init__(
        self,
        data_source: Any,
        max_num_graphs: int,
        max_num_nodes: Size = None,
        max_num_edges: Size = None,
        base_sampler: Iterable[int] | None = None,
        allow_skip_data: bool = False,
        *,
        allow_oversize: bool = False,
    ):
        if max_num_graphs < 1:
            raise ValueError(f"max_num_graphs must be at least 1, but it is {max_num_graphs}.")
        if max_num_nodes is None:
            max_num_nodes = max_num_graphs * max(graph.num_nodes for graph in data_source)
        if max_num_edges is None:
            max_num_edges = max_num_graphs * max(graph.num_edges for graph in data_source)
        if base_sampler is None:
            base_sampler = data.SequentialSampler(data_source)
        self.data_source, self.base_sampler = data_source, base_sampler
        self.max_num_graphs = max_num_graphs
        self.max_num_nodes, self.max_num_edges = max_num_nodes, max_num_edges
        self.allow_skip_data, self.allow_oversize = allow_skip_data, allow_oversize

    def __iter__(self) -> Iterator[list[int]]:
        batch: list[int] = []
        nodes, edges = Counter[Type](), Counter[Type]()
        for index in self.base_sampler:
            graph = self.data_source[index]
            own_nodes, own_edges = Counter(node_counts(graph)), Counter(edge_counts(graph))
            if not (self.allow_oversize or self._fits(1, own_nodes, own_edges)):
                if self.allow_skip_data:
                    continue
                raise RuntimeError(
                    f"Graph {index} has {graph.num_nodes} nodes and {graph.num_edges} edges, so it "
                    f"fits no batch of {self.max_num_nodes} nodes and {self.max_num_edges} edges, "
                    f"of which {self.max_num_graphs - 1} are kept for the other graphs. Raise the "
                    "limits, or skip such graphs with allow_skip_data or OverSizeStrategy.Skip."
                )
            if batch and not self._fits(len(batch) + 1, nodes + own_nodes, edges + own_edges):
                yield batch
                batch, nodes, edges = [], Counter(), Counter()
            batch.append(index)
            nodes, edges = nodes + own_nodes, edges + own_edges
        if batch:
            yield batch

    def __len__(self) -> int:
        if isinstance(self.base_sampler, _RANDOM):
            raise _NoLength("The number of packed batches depends on the random order of graphs.")
        return self._length

    @cached_property
    def _length(self) -> int:
        return sum(1 for _ in self)

    def _fits(self, graphs: int, nodes: Counts, edges: Counts) -> bool:
        unused = self.max_num_graphs - graphs
        return (
            unused >= 0
            and _within(nodes, self.max_num_nodes, unused)
            and _within(edges, self.max_num_edges, unused)
        )


def _within(counts: Counts, limit: Size, kept: int) -> bool:
    if isinstance(limit, dict):
        return all(count + kept <= limit[kind] for kind, count in counts.items() if count)
    return not (total := sum(counts.values())) or total + kept <= limit
