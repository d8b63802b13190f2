"""Loaders of graphs for PopTorch: each batch holds the micro-batches of one call."""

from typing import Any

import poptorch
from poptorch_geometric import pyg_dataloader
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Keys
from poptorch_geometric.pyg_dataloader import FixedSizeStrategy as FixedSizeStrategy
from poptorch_geometric.pyg_dataloader import OverSizeStrategy as OverSizeStrategy


class DataLoader(pyg_dataloader.DataLoader, poptorch.DataLoader):
    """For graphs that already have one size. `kwargs` go to `poptorch.DataLoader`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        options: poptorch.Options | None = None,
        **kwargs: Any,
    ):
        kwargs["options"] = options or poptorch.Options()
        super().__init__(dataset, batch_size, shuffle, follow_batch, exclude_keys, **kwargs)


class FixedSizeDataLoader(pyg_dataloader.FixedSizeDataLoader, poptorch.DataLoader):
    """Pads each micro-batch, as `pyg_dataloader`'s does. `kwargs` go to `poptorch.DataLoader`."""

    _pads_micro_batches = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 2,
        shuffle: bool = False,
        fixed_size_options: FixedSizeOptions | None = None,
        fixed_size_strategy: FixedSizeStrategy = FixedSizeStrategy.PadToMax,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.Error,
        add_pad_masks: bool = True,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        options: poptorch.Options | None = None,
        **kwargs: Any,
    ):
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            fixed_size_options,
            fixed_size_strategy,
            over_size_strategy,
            add_pad_masks,
            follow_batch,
            exclude_keys,
            options=options or poptorch.Options(),
            **kwargs,
        )
