"""Checks and small conversions that several families of ops share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.registry import Ints


def axis_of(axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"Axis {axis} is out of acceptable range [{-rank}, {rank - 1}]")
    return axis % rank


def axes_of(axes: Ints | None, rank: int) -> list[int]:
    """`axes`, counted from the front. None and an empty list mean all of them."""
    return [axis_of(axis, rank) for axis in axes] if axes else list(range(rank))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor of `rank`."""
    return vector.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


def wrapped(indices: Tensor, size: int | Tensor) -> Tensor:
    """Indices as int64, with the negative ones counted from the end."""
    if not indices.dtype.is_signed:
        return indices.long()
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def padded(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    """`x` with its last axes padded, or cropped where an amount is negative."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    # Growing first lets one side crop what the other has added.
    for part in ([max(n, 0) for n in amounts], [min(n, 0) for n in amounts]):
        x = F.pad(x, part, value=value) if any(part) else x
    return x


def choice(options: dict[Any, Any], key: Any, what: str) -> Any:
    """The entry of `options` that an attribute selects."""
    if key not in options:
        raise ValueError(f"has the {what} {key!r}, which is not one of {list(options)}")
    return options[key]
