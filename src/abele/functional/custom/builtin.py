"""The custom ops that need no registration: those that came with Graphcore's SDK."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from abele.capture.context import step_context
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


def _groups(grouping: Sequence[int]) -> collectives.Groups:
    """From PopART's [replicas, stride, size]: members of a group are `stride` apart."""
    if not grouping or step_context() is None:
        return None
    replicas = collectives.replica_count()
    count, stride, size = grouping if len(grouping) == 3 else (0, 0, 0)
    if count != replicas or min(stride, size) < 1 or replicas % (stride * size):
        raise CaptureError(
            f"The replica grouping {list(grouping)} must be [replicas, stride, size], where there "
            f"are {replicas} replicas and stride x size divides that."
        )
    starts = (first for first in range(replicas) if first % (stride * size) < stride)
    return [range(first, first + stride * size, stride) for first in starts]


def _all_gather(x: Tensor, __collectiveReplicaGrouping: Sequence[int] = ()) -> Tensor:
    return collectives.all_gather(x, _groups(__collectiveReplicaGrouping), sum_gradients=False)


def _all_reduce_one_way(
    x: Tensor, backwards: int = 0, op: str = "sum", __collectiveReplicaGrouping: Sequence[int] = ()
) -> Tensor:
    """Sums over replicas in the forward pass, or with `backwards` in the backward pass."""
    if op != "sum":
        raise CaptureError(f"ReplicatedAllReduceTP can only sum, but its op is {op!r}.")
    total = partial(collectives.all_reduce, groups=_groups(__collectiveReplicaGrouping))
    if backwards:
        return with_gradient(x, torch.clone, total)
    return with_gradient(x, total, torch.clone)


def _all_to_all(x: Tensor, __collectiveReplicaGrouping: Sequence[int] = ()) -> Tensor:
    return collectives.all_to_all(x, _groups(__collectiveReplicaGrouping))


_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("poptorch.custom_ops", "FastGatherLastDim"): _gather_last_dim,
    (_GRAPHCORE, "ReplicatedAllGather"): _all_gather,
    (_GRAPHCORE, "ReplicatedAllReduceTP"): _all_reduce_one_way,
    (_GRAPHCORE, "ReplicatedAllToAll"): _all_to_all,
}
