"""Loaders of the sampled neighbourhoods of nodes, padded to a fixed size."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.data
from torch.nn import functional
from torch_geometric.loader import NeighborLoader

import poptorch
from poptorch_geometric._stores import Graph, node_stores, stores
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Keys
from poptorch_geometric.pyg_dataloader import OverSizeStrategy, batched, padder

_SAMPLING = inspect.signature(NeighborLoader.__init__).parameters.keys() - {"self", "kwargs"}
_OF_SEEDS = ("input_id", "seed_time")
_OF_SAMPLE = ("batch_size", "num_sampled_nodes", "num_sampled_edges")


class PyGFixedSizeNeighborLoader(torch.utils.data.DataLoader[Any]):
    """PyG's `NeighborLoader` with padding, for plain PyTorch. It takes that loader's keywords too.

    Args:
        batch_size: The seed nodes of a batch. They come first, and trimming never removes them.
        fixed_size_options: By default they are estimated, with `FixedSizeOptions.from_loader`.
    """

    def __init__(
        self,
        data: Graph,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: torch.Tensor | None = None,
        *,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.TrimNodesAndEdges,
        fixed_size_options: FixedSizeOptions | None = None,
        add_pad_masks: bool = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        **kwargs: Any,
    ):
        sampling = {key: kwargs.pop(key) for key in kwargs.keys() & _SAMPLING}
        source = NeighborLoader(
            data, num_neighbors, input_nodes, input_time, batch_size=batch_size, **sampling
        )
        sizes = self.fixed_size_options = fixed_size_options or FixedSizeOptions.from_loader(source)
        collater = padder(sizes, over_size_strategy, add_pad_masks, follow_batch, exclude_keys)
        if isinstance(data, Graph):
            collater.levels.of([data])  # The whole graph's lengths mislead the least.
        self._neighbourhoods = _Neighbourhoods(source, collater, batch_size)
        super().__init__(
            dataset=source.dataset, **batched(self._neighbourhoods, batch_size, kwargs)
        )

    def nativeCollate(self, index: Any) -> Graph:
        """The neighbourhood of the input nodes at these places, without padding."""
        return self._neighbourhoods.source(torch.as_tensor(index).flatten())

    def fixedSizeCollate(self, data_list: Graph) -> Graph:
        """A result of `nativeCollate`, padded."""
        return self._neighbourhoods.padded(data_list)


class FixedSizeNeighborLoader(PyGFixedSizeNeighborLoader, poptorch.DataLoader):
    """Each micro-batch is the padded neighbourhood of `batch_size` seed nodes."""

    _pads_micro_batches = True

    def __init__(
        self,
        *args: Any,
        add_pad_masks: bool = True,
        options: poptorch.Options | None = None,
        **kwargs: Any,
    ):
        options = options or poptorch.Options()
        super().__init__(*args, add_pad_masks=add_pad_masks, options=options, **kwargs)


@dataclass
class _Neighbourhoods:
    source: NeighborLoader
    collater: FixedSizeCollater
    seeds: int

    def __call__(self, index: list[int]) -> Graph:
        return self.padded(self.source(index))

    def padded(self, sample: Graph) -> Graph:
        """A graph of the sample's own class, since a `Batch` hides the field `batch_size`."""
        sample = copy.copy(sample)
        seeds = {kind: store.get("batch_size", 0) for kind, store in node_stores(sample).items()}
        notes = {
            kind: {key: store.pop(key) for key in (*_OF_SEEDS, *_OF_SAMPLE) if key in store}
            for kind, store in stores(sample).items()
        }
        batch = self.collater.padded([sample], seeds)
        for (kind, store), padded in zip(
            stores(sample).items(), stores(batch).values(), strict=True
        ):
            for key in self.collater.exclude_keys:
                store[key] = notes[kind][key] = None
            store.update({key: padded[key] for key in padded} | notes[kind])
            for key in _OF_SEEDS:
                if key in store:
                    store[key] = functional.pad(store[key], (0, self.seeds - seeds[kind]), value=-1)
        sample.num_graphs = batch.num_graphs
        return sample
