"""Scatters that reduce, as `torch_scatter` defines them, in operators that capture can follow."""

import torch
from torch import Tensor


def extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int, how: str
) -> tuple[Tensor, Tensor]:
    """The "amax" or "amin" of each of `size` groups along `dim`, and its first position.

    Where a group is empty or does not beat `out`, the value is that of `out`, or else zero, and the
    position is the length of the dimension.
    """
    index, length = _broadcast(index, src, dim), src.shape[dim]
    base = _filled(src, dim, size, 0) if out is None else out.clone()
    values = src.detach()
    best = base.detach().scatter_reduce(dim, index, values, how, include_self=out is not None)
    wins = values == best.gather(dim, index)
    if out is not None:
        wins &= values != base.gather(dim, index)
    positions = _broadcast(torch.arange(length), src, dim).where(wins, length)
    first = torch.full(base.shape, length).scatter_reduce(dim, index, positions, "amin")
    return src.gather(dim, first.clamp(max=length - 1)).where(first < length, base), first


def product(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int) -> Tensor:
    """The product of each of `size` groups along `dim`, times `out`."""
    base = _filled(src, dim, size, 1) if out is None else out.clone()
    return base.scatter_reduce(dim, _broadcast(index, src, dim), src, "prod")


def _filled(src: Tensor, dim: int, size: int, fill: int) -> Tensor:
    shape = list(src.shape)
    shape[dim] = size
    return src.new_full(shape, fill)


def _broadcast(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """`index` in the shape of `src`. A vector lies along `dim`."""
    shape = [1] * (dim % src.dim() if index.dim() == 1 else 0) + list(index.shape)
    return index.reshape(shape + [1] * (src.dim() - len(shape))).expand(src.shape)
