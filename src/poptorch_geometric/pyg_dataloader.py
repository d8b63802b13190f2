"""Loaders of graphs for plain PyTorch, and so for `abele.compile`."""

import functools
from enum import Enum
from typing import Any

import torch.utils.data
from torch.utils.data import RandomSampler

from poptorch_geometric.collate import FixedSizeCollater, MicroBatchCollater, limits_for
from poptorch_geometric.fixed_size_options import FixedSizeOptions, Size
from poptorch_geometric.pyg_collate import Collater, Keys
from poptorch_geometric.stream_packing_sampler import StreamPackingSampler


class FixedSizeStrategy(Enum):
    """Whether a batch has `batch_size - 1` real graphs, or as many as fit."""

    PadToMax = 0
    StreamPack = 1


class OverSizeStrategy(Enum):
    """What happens to graphs that do not fit: an error, leaving them out, or random trimming."""

    Error = 0
    Skip = 1
    TrimNodes = 2
    TrimEdges = 3
    TrimNodesAndEdges = 4


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Joins graphs into batches, without padding. `kwargs` go to the loader that it extends."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        **kwargs: Any,
    ):
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        kwargs = batched(Collater(follow_batch, exclude_keys), batch_size, kwargs)
        super().__init__(dataset=dataset, shuffle=shuffle, **kwargs)


class FixedSizeDataLoader(torch.utils.data.DataLoader[Any]):
    """Joins graphs into batches that are all padded to the same shapes.

    Args:
        batch_size: The graphs in a batch, counting the padding graph. It must equal the options'
            `num_graphs`.
        fixed_size_options: By default there is room for a batch of the dataset's largest graph.
        add_pad_masks: Add `graphs_mask`, `nodes_mask` and `edges_mask`, true for real items.
        kwargs: Passed on to the loader that this one extends.
    """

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
        **kwargs: Any,
    ):
        sizes = fixed_size_options or FixedSizeOptions.from_dataset(dataset, batch_size)
        if batch_size != sizes.num_graphs:
            raise ValueError(
                f"batch_size is {batch_size}, but the FixedSizeOptions have num_graphs="
                f"{sizes.num_graphs}. Make them equal: both count the padding graph."
            )
        self.fixed_size_options = sizes
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        collater = padder(sizes, over_size_strategy, add_pad_masks, follow_batch, exclude_keys)
        skip = over_size_strategy is OverSizeStrategy.Skip
        if FixedSizeStrategy(fixed_size_strategy) is FixedSizeStrategy.StreamPack:
            if kwargs.get("batch_sampler") is not None:
                raise ValueError("StreamPack chooses each batch, so it takes no batch_sampler.")
            order = kwargs.pop("sampler", None)
            if shuffle and order is None:
                order, shuffle = RandomSampler(dataset, generator=kwargs.get("generator")), False
            limits_for(sizes, dataset[0])
            kwargs["batch_sampler"] = StreamPackingSampler(
                dataset,
                batch_size - 1,
                _less_one(sizes.num_nodes),
                _less_one(sizes.num_edges),
                order,
                allow_skip_data=skip,
                allow_oversize=collater.trim_nodes or collater.trim_edges,
            )
        collate = functools.partial(collater.padded, skip=True) if skip else collater
        kwargs = batched(collate, batch_size - 1, kwargs)
        super().__init__(dataset=dataset, shuffle=shuffle, **kwargs)


def padder(
    sizes: FixedSizeOptions,
    strategy: OverSizeStrategy,
    masks: bool,
    follow_batch: Keys = None,
    exclude_keys: Keys = None,
) -> FixedSizeCollater:
    """The collater for a loader's arguments."""
    both = OverSizeStrategy(strategy) is OverSizeStrategy.TrimNodesAndEdges
    nodes, edges = strategy is OverSizeStrategy.TrimNodes, strategy is OverSizeStrategy.TrimEdges
    return FixedSizeCollater(sizes, masks, both or nodes, both or edges, follow_batch, exclude_keys)


def batched(collate: Any, size: int, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which torch's or PopTorch's loader gives `collate` each micro-batch."""
    if kwargs.get("collate_fn") is not None:
        raise ValueError("A loader of graphs collates them itself, so it takes no collate_fn.")
    kwargs = dict(kwargs)
    kwargs.pop("rebatched_worker_size", None)  # A batch of graphs cannot be cut into rows.
    if kwargs.get("batch_sampler") is None:
        return kwargs | {"batch_size": size, "collate_fn": MicroBatchCollater(collate, size)}
    if "options" not in kwargs:  # In PopTorch's loader it is about groups of micro-batches.
        kwargs.pop("drop_last", None)
    return kwargs | {"collate_fn": collate}


def _less_one(size: Size) -> Size:
    if isinstance(size, dict):
        return {kind: count - 1 for kind, count in size.items()}
    return size - 1
