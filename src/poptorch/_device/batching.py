"""How a call's tensors are cut into micro-batches, and how its results are put together."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.step import Input, Keep, Layout
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch.enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType
from poptorch.options import Options

_KEEPS = {
    OutputMode.All: Keep.ALL,
    OutputMode.EveryN: Keep.ALL,
    OutputMode.Final: Keep.LAST,
    OutputMode.Sum: Keep.SUM,
}


def layout_of(options: Options) -> Layout:
    training = options.Training
    return Layout(
        options.device_iterations,
        training.gradient_accumulation,
        options.replication_factor,
        training.accumulation_and_replication_reduction_type == ReductionType.Mean,
        training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running,
        options.Distributed.processId,
        options.Distributed.numProcesses,
    )


def keep_of(mode: int, period: int, layout: Layout) -> tuple[Keep, int]:
    """The engine's form of an output mode and its period."""
    period = period if mode == OutputMode.EveryN else 1
    micro_batches = layout.iterations * layout.accumulation
    if micro_batches % period:
        raise Error(
            f"The output return period {period} must be a factor of the {micro_batches} "
            "micro-batches that each replica runs (deviceIterations x gradientAccumulation)."
        )
    return _KEEPS[OutputMode(mode)], period


def pieces_of(keep: Keep, period: int, layout: Layout) -> int:
    """How many micro-batches' values an output holds."""
    kept = layout.iterations * layout.accumulation // period if keep is Keep.ALL else 1
    return kept * layout.replicas


class Batching:
    """The split of every input into micro-batches, for one set of options."""

    def __init__(self, options: Options):
        self._layout = layout = layout_of(options)
        size = options.input_group_size
        if layout.replicas % size:
            raise Error(
                f"The input group size ({size}) must divide the replication factor "
                f"({layout.replicas}). Call inputReplicaGrouping() again after replicationFactor()."
            )
        self._groups = layout.replicas // size
        replicas = torch.arange(layout.replicas)
        orthogonal = options.input_cgt == CommGroupType.Orthogonal
        self._group_of = replicas % self._groups if orthogonal else replicas // size
        self._warned: set[str] = set()

    def micro_batch(self, name: str, tensor: Tensor) -> Input:
        layout = self._layout
        count = layout.iterations * layout.accumulation * self._groups
        rows = tensor.shape[0] if tensor.dim() else 1
        if rows % count:
            groups = "replicationFactor" if self._groups == layout.replicas else "input groups"
            raise AssertionError(
                f"Invalid batch dimension: input {name!r} has {rows} row{'s' * (rows != 1)}, which "
                f"cannot be split into {count} equal micro-batches (deviceIterations "
                f"{layout.iterations} x gradientAccumulation {layout.accumulation} x {groups} "
                f"{self._groups}). Pass a multiple of {count} rows, or let poptorch.DataLoader "
                "size the batch."
            )
        if tensor.layout != torch.strided or not tensor.is_cpu:
            raise Error(f"Input {name!r} must be a dense tensor on the CPU. Use .to_dense().cpu().")
        shape = (rows // count, *tensor.shape[1:]) if tensor.dim() else ()
        dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        return Input(shape, dtype, broadcast=self._groups == 1)

    def stream(self, tensor: Tensor) -> Tensor:
        """`tensor` as the engine reads it."""
        if tensor.requires_grad:
            tensor = tensor.detach()
            self._warn(
                "Input tensor has requires_grad=True set. This tensor will be detached because "
                "backward pass via inputs is not supported."
            )
        if not tensor.is_contiguous():
            tensor = tensor.contiguous()
            self._warn(
                "At least one input tensor is not contiguous, so it is copied at every call. "
                "as_strided and resize_ then see the copy's memory, in which the elements have "
                "another order. Make it contiguous beforehand to save the copy."
            )
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        elif tensor.is_conj():  # Native code would not see the flag.
            tensor = tensor.resolve_conj()
        if 1 < self._groups < self._layout.replicas:
            blocks = tensor.view(
                self._layout.iterations * self._layout.accumulation, self._groups, -1
            )
            tensor = blocks[:, self._group_of].contiguous()
        return tensor

    def write_back(self, tensor: Tensor, stack: Tensor) -> None:
        """Put what the model made of an input, micro-batch by micro-batch, into the caller's."""
        leaders = [self._group_of.tolist().index(group) for group in range(self._groups)]
        tensor.detach().copy_(stack[:, leaders].reshape(tensor.shape))

    def ties(
        self, names: Sequence[str], tensors: Sequence[Tensor], changed: Iterable[int]
    ) -> dict[int, int]:
        """For each tensor that repeats an earlier one and is `changed`, the number of the first."""
        ties: dict[int, int] = {}
        for number in changed:
            tensor, same = tensors[number], [number]
            for other, candidate in enumerate(tensors):
                if other == number or not _overlap(tensor, candidate):
                    continue
                if tensor.is_set_to(candidate) and tensor.dtype == candidate.dtype:
                    same.append(other)
                else:
                    self._warn(
                        f"forward changes the input {names[number]} in place, and {names[other]} "
                        "shares a part of its memory, but does not see the change until the call "
                        "is over. Pass one tensor, and take the views in forward."
                    )
            ties |= {other: min(same) for other in same if other != min(same)}
        return ties

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _overlap(one: Tensor, other: Tensor) -> bool:
    if one.untyped_storage().data_ptr() != other.untyped_storage().data_ptr():
        return False
    first, second = (
        (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy(force=True)
        for x in (one, other)
    )
    return np.shares_memory(first, second)


def joined(stack: Tensor) -> Tensor:
    """An output's pieces, which the first two dimensions count, laid end to end."""
    return as_result(stack.view(*_joined_shape(stack.shape)))


@lru_cache(maxsize=1024)
def _joined_shape(stacked: torch.Size) -> tuple[Any, ...]:
    """The arguments for `view`, which reads separate numbers faster than a tuple."""
    count, shape = stacked[0] * stacked[1], tuple(stacked[2:])
    if count > 1:
        shape = (count * shape[0], *shape[1:]) if shape else (count,)
    return shape or ((),)


def as_result(tensor: Tensor) -> Tensor:
    """`tensor`, still a plain one that is saved as such, but with a `backward` that explains."""
    vars(tensor).update(backward=_refuse_backward, __getstate__=dict)
    return tensor


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise Error(
        "backward() cannot be called explicitly on outputs of a PopTorch model. If you're using a "
        "trainingModel, the backwards pass is performed automatically when invoking the model. If "
        "you're using an inferenceModel, you should use a trainingModel instead."
    )
