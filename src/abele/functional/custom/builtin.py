"""The custom ops that need no registration: those that came with Graphcore's SDK."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from abele.errors import CaptureError
from abele.functional import collectives
from abele.functional.custom.op import Attributes, CustomOp, Examples, FunctionOp
from abele.ops.gradients import with_gradient

_GRAPHCORE = "ai.graphcore"


def built_in(domain: str, name: str) -> CustomOp | None:
    if (domain, name) not in _FUNCTIONS:
        return None
    kind = _Reshaped if name == "ReplicatedAllGather" else FunctionOp
    return kind(domain, name, _FUNCTIONS[domain, name])


class _Reshaped(FunctionOp):
    """An op whose result programs ask for both flat and stacked."""

    def forward(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples
    ) -> list[Tensor]:
        (result,) = super().forward(inputs, attributes, like)
        fits = like and prod(like[0].shape) == result.numel()
        return [result.reshape(like[0].shape) if like and fits else result]


def _gather_last_dim(data: Tensor, indices: Tensor) -> Tensor:
    if data.dim() != indices.dim() or data.shape[:-1] != indices.shape[:-1]:
        raise CaptureError(
            "FastGatherLastDim needs data and indices that differ only in their last dimension, "
            f"but their shapes are {list(data.shape)} and {list(indices.shape)}."
        )
    return torch.gather(data, -1, indices.long())


def _all_gather(x: Tensor) -> Tensor:
    return collectives.all_gather(x, sum_gradients=False)


def _all_reduce_one_way(x: Tensor, backwards: int = 0) -> Tensor:
    """Sums over replicas in the forward pass, or with `backwards` in the backward pass."""
    if backwards:
        return with_gradient(x, torch.clone, collectives.all_reduce)
    return with_gradient(x, collectives.all_reduce, torch.clone)


def _all_to_all(x: Tensor) -> Tensor:
    return collectives.all_to_all(x)


_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("poptorch.custom_ops", "FastGatherLastDim"): _gather_last_dim,
    (_GRAPHCORE, "ReplicatedAllGather"): _all_gather,
    (_GRAPHCORE, "ReplicatedAllReduceTP"): _all_reduce_one_way,
    (_GRAPHCORE, "ReplicatedAllToAll"): _all_to_all,
}
