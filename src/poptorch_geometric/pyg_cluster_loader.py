"""A loader of padded groups of clusters, for plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.data
from torch_geometric.loader import ClusterData, ClusterLoader

from poptorch_geometric._stores import Graph
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_dataloader import OverSizeStrategy, batched, padder


class FixedSizeClusterLoader(torch.utils.data.DataLoader[Any]):
    """Loads the subgraph of each `batch_size` clusters, with padding to a fixed size."""

    def __init__(
        self,
        cluster_data: ClusterData,
        fixed_size_options: FixedSizeOptions,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.TrimNodesAndEdges,
        add_pad_masks: bool = True,
        **kwargs: Any,
    ):
        self.cluster_data, self.fixed_size_options = cluster_data, fixed_size_options
        keys = kwargs.pop("follow_batch", None), kwargs.pop("exclude_keys", None)
        collater = padder(fixed_size_options, over_size_strategy, add_pad_masks, *keys)
        collater.levels.of([cluster_data.data])  # The whole graph's lengths mislead the least.
        collate = functools.partial(_padded, collater, ClusterLoader(cluster_data).collate_fn)
        clusters: Any = range(len(cluster_data))
        super().__init__(dataset=clusters, **batched(collate, batch_size, kwargs))


def _padded(
    collater: FixedSizeCollater, subgraph: Callable[[list[int]], Graph], clusters: list[int]
) -> Graph:
    return collater([subgraph(clusters)])
