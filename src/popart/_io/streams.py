"""What a run moves between the host's arrays and the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from onnx.helper import np_dtype_to_tensor_dtype
from torch import Tensor

from abele.onnx import torch_dtype
from popart._config.dataflow import AnchorReturnType
from popart.enums import AnchorReturnTypeId

Array = np.ndarray[Any, Any]
Compute = Callable[[Sequence[Tensor], int, Mapping[int, Tensor]], dict[str, Array]]
"""Runs a number of batches on flat inputs, filling the tensors that are given by `Stream.output`.
Each other anchor comes back as [micro-batches, replicas, elements], with every micro-batch for All
and EveryN, and one entry for Final and Sum."""


@dataclass(frozen=True)
class Stream:
    """A tensor that moves to or from the host, one replica's micro-batch (a piece) at a time."""

    id: str
    shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    leading: tuple[int, ...]
    """How the pieces of one run are arranged."""
    art: AnchorReturnType | None = None
    output: int | None = None
    """An anchor's number among the engine's outputs, unless the host fills it in."""

    @cached_property
    def piece_size(self) -> int:
        return prod(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.leading) * self.piece_size

    @cached_property
    def period(self) -> int:
        """An anchor returns the last of each `period` micro-batches."""
        return self.art.rp() if self.art and self.art.id() == AnchorReturnTypeId.EveryN else 1

    @cached_property
    def _torch_dtype(self) -> torch.dtype:
        return torch_dtype(np_dtype_to_tensor_dtype(self.dtype))

    def returned(self, values: Array, first: int = 0) -> Array:
        """Those of an anchor's micro-batches, numbered from `first`, that go to the host."""
        return values[-(first + 1) % self.period :: self.period]

    def tensor(self, flat: Array) -> Tensor:
        """A tensor on the memory of `flat` if that `is_shareable`, and otherwise on a copy."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # The tensor may be written to after the mode ends.
                return self.tensor(flat)
        if not flat.size:
            return torch.empty(0, dtype=self._torch_dtype, device="cpu")
        flat = flat if is_shareable(flat) else flat.copy()
        if flat.dtype is self.dtype and flat.dtype.isbuiltin == 1:
            return torch.from_numpy(flat)
        # Going through bytes lets it be bfloat16 or float8.
        return torch.from_numpy(flat.view(np.uint8)).view(self._torch_dtype)

    def array(self, output: Tensor) -> Array:
        """An output of the engine, as `Compute` returns it."""
        shape = (*output.shape[:2], self.piece_size)
        if not self.piece_size:
            return np.empty(shape, self.dtype)
        return output.view(-1).view(torch.uint8).numpy().view(self.dtype).reshape(shape)


@dataclass(frozen=True)
class Transfers:
    """Everything that one run moves."""

    batches: int
    inputs: list[Stream]
    anchors: list[Stream]
    model_inputs: frozenset[str]
    """The ids that may be offered, whether or not they are needed."""
    initializers: frozenset[str]
    prefetch: bool


def is_shareable(array: Array) -> bool:
    """Whether torch can use an array's memory: it is contiguous, aligned and writable."""
    return array.flags.carray
