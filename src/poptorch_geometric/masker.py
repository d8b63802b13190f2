"""Interfaces through which a model can hide padding, without knowing how it was added."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

Entries = Tensor | tuple[Tensor, ...]
Mask = Tensor | None
Layer = Callable[..., Tensor]
DecoratedLayer = Layer


class Masker(ABC):
    """Hides the padding among the entries of nodes, edges or graphs."""

    @abstractmethod
    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries: ...

    @abstractmethod
    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries: ...

    @abstractmethod
    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries: ...


class NoMasker(Masker):
    """For batches without padding: it returns what it is given."""

    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries:
        return node_entries

    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries:
        return edge_entries

    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries:
        return graph_entries


class LayerMasker(ABC):
    """Wraps a layer so that `masker` is applied around it."""

    def __init__(self, masker: Masker):
        self.masker = masker

    @abstractmethod
    def node_masker(self, layer: Layer) -> DecoratedLayer: ...

    @abstractmethod
    def edge_masker(self, layer: Layer) -> DecoratedLayer: ...

    @abstractmethod
    def graph_masker(self, layer: Layer) -> DecoratedLayer: ...


class PreLayerMasker(LayerMasker):
    """Masks the tuple of a layer's arguments."""

    def node_masker(self, layer: Layer) -> DecoratedLayer:
        return _after(self.masker.node_masker, layer)

    def edge_masker(self, layer: Layer) -> DecoratedLayer:
        return _after(self.masker.edge_masker, layer)

    def graph_masker(self, layer: Layer) -> DecoratedLayer:
        return _after(self.masker.graph_masker, layer)


def _after(mask: Callable[[Entries], Any], layer: Layer) -> DecoratedLayer:
    return lambda *entries: layer(*mask(entries))
