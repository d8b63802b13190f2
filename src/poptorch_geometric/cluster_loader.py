"""A loader of padded groups of clusters, for PopTorch."""

from typing import Any

from torch_geometric.loader import ClusterData

import poptorch
from poptorch_geometric import pyg_cluster_loader
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_dataloader import OverSizeStrategy


class FixedSizeClusterLoader(pyg_cluster_loader.FixedSizeClusterLoader, poptorch.DataLoader):
    """Each micro-batch is the subgraph of `batch_size` clusters, with padding to a fixed size."""

    _pads_micro_batches = True

    def __init__(
        self,
        cluster_data: ClusterData,
        fixed_size_options: FixedSizeOptions,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.TrimNodesAndEdges,
        add_pad_masks: bool = True,
        options: poptorch.Options | None = None,
        **kwargs: Any,
    ):
        kwargs["options"] = options or poptorch.Options()
        super().__init__(
            cluster_data,
            fixed_size_options,
            batch_size,
            over_size_strategy,
            add_pad_masks,
            **kwargs,
        )
