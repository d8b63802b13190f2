"""Puts a new gradient into the memory of an old one that nothing else can see.

Fresh memory costs a fault for each page, which for a large model is a good part of a step.
"""

import sys

import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture.shapes import Geometry

_WORTH_KEEPING = 1 << 20
"""The bytes from which a gradient's memory is kept after the caller has cleared `.grad`."""


class Recycler:
    def __init__(self) -> None:
        self._kept: dict[int, torch.UntypedStorage] = {}
        """The memory of the latest gradients, by their order in a call."""

    def gradient_for(self, order: int, owner: Tensor, like: Geometry) -> Tensor:
        """A tensor for the program to fill, in used memory if that can be had."""
        if owner.grad is not None:
            return _unused_gradient(owner, like)
        fresh = torch_private.empty_strided(*like)
        if fresh.nbytes < _WORTH_KEEPING:
            return fresh
        if order in self._kept and _references_in(self._kept, order) == _ONLY_KEPT:
            storage = self._kept[order]
            if storage.nbytes() == fresh.nbytes and torch_private.is_unused(storage):
                return fresh.set_(storage, 0, fresh.shape, fresh.stride())
        self._kept[order] = fresh.untyped_storage()
        return fresh


def _unused_gradient(owner: Tensor, like: Geometry) -> Tensor:
    grad = owner.grad if _references(owner) == _UNSHARED else None
    if (
        type(grad) is Tensor
        and grad.layout is torch.strided
        and (grad.shape, grad.stride(), grad.dtype) == like
        and torch_private.is_only_gradient(grad)
    ):
        return grad
    return torch_private.empty_strided(*like)


def _references(owner: Tensor) -> int:
    return sys.getrefcount(owner.grad)


def _references_in(kept: dict[int, torch.UntypedStorage], order: int) -> int:
    return sys.getrefcount(kept[order])


with torch.inference_mode(False):
    _sample = torch.zeros((), device="cpu", requires_grad=True)
    _sample.grad = torch.zeros_like(_sample)
    _UNSHARED = _references(_sample)
    _ONLY_KEPT = _references_in({0: torch.empty(1, device="cpu").untyped_storage()}, 0)
