"""PyG's collater, without the dataset that it takes first."""

from collections.abc import Sequence

from torch_geometric.loader import dataloader

Keys = Sequence[str] | None


class Collater(dataloader.Collater):
    """Joins a list of graphs into a batch."""

    def __init__(self, follow_batch: Keys = None, exclude_keys: Keys = None):
        super().__init__([], list(follow_batch or ()), list(exclude_keys or ()))
