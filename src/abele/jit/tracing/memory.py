"""How the user's tensors lie in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, from the one with the longest stride to the one with the shortest."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, each once."""
    expected = 1
    for dim in reversed(memory_order(tensor)):
        if tensor.shape[dim] != 1 and tensor.stride()[dim] != expected:
            return not tensor.numel()
        expected *= tensor.shape[dim]
    return True


def extent(tensor: Tensor) -> int:
    """How many elements lie from the first to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def span(tensor: Tensor) -> tuple[int, int]:
    """The addresses at which the elements begin and end."""
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.element_size()


def ordinary_alias(tensor: Tensor) -> Tensor:
    """A tensor in the memory of an inference tensor, which is not one itself."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
            tensor.untyped_storage(), *place
        )


def clashes(spans: Iterable[tuple[int, int, bool]]) -> list[tuple[int, int]]:
    """The unions of the (begin, end, is written) that overlap, where any of them is written."""
    found, begin, end, count, written = [], 0, 0, 0, False
    for low, high, writes in [*sorted(x for x in spans if x[0] < x[1]), (1 << 64, 0, False)]:
        if low >= end:
            if count > 1 and written:
                found.append((begin, end))
            begin, count, written = low, 0, False
        end, count, written = max(end, high), count + 1, written or writes
    return found
