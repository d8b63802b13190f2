"""Operations that take or find positions: dynamic slices, decoding and point clouds."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from abele.functional import geometry, slicing
from abele.ops import ctc
from poptorch._errors import Error
from poptorch._trace.dialect import one_operation


@one_operation
def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """The elements `start : start + size : step` of a dimension, where `start` is a tensor.

    A slice that passes the end of the dimension goes on from its beginning.
    """
    _check_window(tensor, dim, start, size)
    if step < 1:
        raise Error(f"The step of a slice must be positive, but it is {step}.")
    window = slicing.sliced(tensor, start, [dim], [size])
    return window.movedim(dim, 0)[::step].movedim(0, dim)


@one_operation
def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input` in which `src` replaces `start : start + size` of a dimension."""
    if input.dim() != src.dim():
        raise Error(
            f"input and src tensors must have same dimensionality. ({input.dim()}) vs ({src.dim()})"
        )
    if input.dtype != src.dtype:
        dtypes = (str(x.dtype).replace("int64", "int32") for x in (input, src))
        raise Error(f"input and src tensor must have same dtype. ({' vs '.join(dtypes)})")
    _check_window(input, dim, start, size)
    shape = list(input.shape)
    shape[dim] = size
    if list(src.shape) != shape:
        raise Error(f"src must have the slice's shape {shape}, but it has {list(src.shape)}.")
    return slicing.updated(input, start, [dim], [size], src)


def _check_window(tensor: Tensor, dim: int, start: Tensor, size: int) -> None:
    if not isinstance(start, Tensor) or start.numel() != 1:
        raise Error("The start of a dynamic slice must be a tensor of one element.")
    if size == 0:
        raise Error("The start and end of a slice must be different.")
    if size < 0:
        raise Error("Taking a slice of a tensor with the end less than the start is not supported.")
    if size > tensor.size(dim):
        raise Error(f"A slice of size {size} does not fit in a dimension of {tensor.size(dim)}.")


@one_operation
def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """The likeliest labellings of log-probabilities of the shape (time, batch, classes).

    Returns their log-probabilities and lengths, (batch, top_paths), and their labels, padded with
    zeros to (batch, top_paths, time).
    """
    return list(ctc.beam_search(probs, lengths, blank, beam_width, top_paths))


@one_operation
def fps(src: Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """Farthest-point sampling: the indices of `ratio` of the rows between each two of `ptr`."""
    if src.dim() != 2 or not 0 < ratio <= 1:
        raise Error(
            "poptorch.fps takes a matrix of points and a ratio above 0 and at most 1, not the "
            f"shape {list(src.shape)} and the ratio {ratio}."
        )
    bounds = [int(bound) for bound in ptr]
    if len(bounds) < 2 or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, len(src)):
        raise Error(f"ptr must rise from 0 to the {len(src)} rows of src, but it is {bounds}.")
    chosen = [torch.zeros(0, dtype=torch.int64)]
    for start, end in pairwise(dict.fromkeys(bounds)):
        first = torch.randint(end - start, ()) if random_start else torch.tensor(0)
        count = math.ceil(ratio * (end - start))
        chosen.append(start + geometry.farthest_points(src[start:end].detach(), first, count))
    return torch.cat(chosen)


@one_operation
def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: Sequence[int] | Tensor | None = None,
    batch_y: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """For each row of `x`, the index of the closest row of `y` that has the same batch number."""
    x, y = (points.unsqueeze(1) if points.dim() == 1 else points for points in (x, y))
    batches = _batch_numbers(batch_x, x, "batch_x"), _batch_numbers(batch_y, y, "batch_y")
    if not isinstance(batch_x, Tensor) and not isinstance(batch_y, Tensor):
        in_x, in_y = (sorted(set(batch or [0])) for batch in (batch_x, batch_y))
        if in_x != in_y:
            raise ValueError(f"batch_x has the batches {in_x}, but batch_y has {in_y}.")
    return geometry.nearest(x, y, *batches)


def _batch_numbers(batch: Sequence[int] | Tensor | None, points: Tensor, name: str) -> Tensor:
    if batch is None:
        return torch.zeros(len(points), dtype=torch.int64)
    if len(batch) != len(points):
        raise ValueError(f"{name} has {len(batch)} numbers for {len(points)} points.")
    if not isinstance(batch, Tensor) and list(batch) != sorted(batch):
        raise ValueError(f"{name} is not sorted.")
    return torch.as_tensor(batch)
