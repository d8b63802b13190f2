"""Ops that reduce, accumulate or order values along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.ops.common import axes_of, axis_of
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.rules.half import at_least_float

Reduction = Callable[[Tensor, list[int]], Tensor]


def _register(name: str, function: Reduction) -> None:
    @onnx_op(name)
    def apply(
        x: Tensor,
        axes: Ints | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        call: Call,
    ) -> Tensor:
        # PopART tells an empty list of axes from no list.
        none_given = not axes if noop_with_empty_axes else call.legacy and axes == []
        dims = [] if none_given else axes_of(axes, x.dim())
        # Torch reads no axes as all of them, and some ops square or log even when none is given.
        result = function(x, dims) if dims else function(x.unsqueeze(0), [0])
        return _with_axes(result, x, dims, keepdims).to(x.dtype)


def _with_axes(result: Tensor, x: Tensor, dims: list[int], keepdims: int) -> Tensor:
    kept = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    return result.reshape(kept) if keepdims else result


def _merged(x: Tensor, dims: list[int]) -> Tensor:
    """`x` with `dims` made into one last axis."""
    return x.movedim(sorted(dims), list(range(-len(dims), 0))).flatten(-len(dims))


def _real(x: Tensor) -> Tensor:
    return at_least_float(x) if x.is_floating_point() else x.double()


def _extreme(x: Tensor, dims: list[int], largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in dims):
        return x.amax(dims) if largest else x.amin(dims)
    if x.dtype == torch.bool:
        return x.sum(dims) + (not largest)
    limits = (-math.inf, math.inf) if x.is_floating_point() else _integer_limits(x)
    return torch.full_like(x.sum(dims), limits[not largest])


def _integer_limits(x: Tensor) -> tuple[int, int]:
    return torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, dims: x.sum(dims),
    "ReduceMean": lambda x, dims: _real(x).mean(dims),
    "ReduceProd": lambda x, dims: _merged(x, dims).prod(-1),
    "ReduceMax": lambda x, dims: _extreme(x, dims, largest=True),
    "ReduceMin": lambda x, dims: _extreme(x, dims, largest=False),
    "ReduceL1": lambda x, dims: x.abs().sum(dims),
    "ReduceL2": lambda x, dims: torch.linalg.vector_norm(_real(x), dim=dims),
    "ReduceSumSquare": lambda x, dims: (x * x).sum(dims),
    "ReduceLogSum": lambda x, dims: _real(x).sum(dims).log(),
    "ReduceLogSumExp": lambda x, dims: _real(x).logsumexp(dims),
}
for _name, _function in _REDUCTIONS.items():
    _register(_name, _function)


@graphcore_op("ReduceMedian")
def reduce_median(
    x: Tensor, *, axes: Ints | None = None, keepdims: int = 1
) -> tuple[Tensor, Tensor]:
    dims = [] if axes == [] else axes_of(axes, x.dim())
    values, indices = (_merged(x, dims) if dims else x.unsqueeze(-1)).median(-1)
    return _with_axes(values, x, dims, keepdims), _with_axes(indices.int(), x, dims, keepdims)


@onnx_op("ArgMax", typed_by=None)
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@onnx_op("ArgMin", typed_by=None)
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


def _position(find: Callable[..., Tensor], x: Tensor, axis: int, keep: int, last: int) -> Tensor:
    axis = axis_of(axis, x.dim())
    if last:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, keepdim=bool(keep))
    return find(x, axis, keepdim=bool(keep))


@onnx_op("CumSum", since=11)
def cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate(torch.cumsum, 0, x, axis, exclusive, reverse)


@onnx_op("CumProd", since=26)
def cumulative_product(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate(torch.cumprod, 1, x, axis, exclusive, reverse)


def _accumulate(
    function: Callable[..., Tensor], start: int, x: Tensor, axis: int, exclusive: int, reverse: int
) -> Tensor:
    axis = axis_of(axis, x.dim())
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        first = torch.full_like(x.narrow(axis, 0, 1), start)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    result = function(x, axis, dtype=x.dtype)
    return result.flip(axis) if reverse else result


@onnx_op("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    # `torch.topk` leaves the order of equal values open, but ONNX puts the lower index first.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


@graphcore_op("Sort")
def sort(x: Tensor, *, axis: int = -1, descending: int = 0) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=axis, descending=bool(descending), stable=True)
    return values, indices.int()


@graphcore_op("Bucketize")
def bucketize(x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    if x.dtype != boundaries.dtype:
        x, boundaries = at_least_float(x), at_least_float(boundaries)
    return torch.bucketize(x.contiguous(), boundaries, right=bool(right), out_int32=True)
