"""Ops that make constants, or rearrange a tensor in a way that is fixed before the model runs."""

import math

import numpy as np
import torch
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Call
from abele.onnx.ops.common import axes_of, axis_of, choice, padded
from abele.onnx.registry import Floats, Ints, graphcore_op, onnx_op
from abele.onnx.tensors import spaced, torch_dtype


@onnx_op("Constant")
def constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    for tensor in (value, sparse_value):
        if tensor is not None:
            return tensor.detach()
    if value_float is not None or value_floats is not None:
        return torch.tensor(
            value_floats if value_float is None else value_float, dtype=torch.float32
        )
    return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)


@onnx_op("ConstantOfShape", since=9, typed_by=None)
def constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    value = torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())
    return value.expand(list(shape))


@graphcore_op("Init")
def init(*, shape: Ints = (), data_type: int) -> Tensor:
    return torch.zeros(list(shape), dtype=torch_dtype(data_type))


@onnx_op("Range", since=11, widens=False)
def arange(start: float, limit: float, delta: float, *, stash_type: int = 1, call: Call) -> Tensor:
    count = max(math.ceil((limit - start) / delta), 0)
    dtype = call.input(0).dtype
    return torch.tensor(start + np.arange(count) * delta).to(dtype)


@onnx_op("EyeLike", since=9, reads_values=False, widens=False)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    diagonal = torch.arange(x.shape[0])[:, None] + k == torch.arange(x.shape[1])
    return diagonal.to(torch_dtype(dtype) if dtype else x.dtype)


@onnx_op("Shape", reads_values=False, widens=False)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@onnx_op("Size", reads_values=False, widens=False)
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@onnx_op("Reshape", widens=False)
@graphcore_op("Reshape", widens=False)
def reshape(x: Tensor, shape: Ints = (), *, allowzero: int = 0) -> Tensor:
    if list(shape).count(-1) > 1:
        raise ValueError(
            "shape input to ReshapeOp can only use -1 to specify one unknown dimension"
        )
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@onnx_op("Flatten", widens=False)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@onnx_op("Squeeze", widens=False)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes and any(x.shape[axis] != 1 for axis in axes_of(axes, x.dim())):
        raise ValueError(f"cannot remove the axes {spaced(axes)} of the shape {spaced(x.shape)}")
    return x.squeeze(list(axes)) if axes else x.squeeze()


@onnx_op("Unsqueeze", widens=False)
def unsqueeze(x: Tensor, axes: Ints = ()) -> Tensor:
    for axis in sorted(axis_of(axis, x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@onnx_op("Transpose", widens=False)
def transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    if perm and len(perm) != x.dim():
        raise ModelError(
            f"Rank of permutation tensor {spaced(perm)}, rank {len(perm)} must be equal to rank of "
            f"input tensor, shape {spaced(x.shape)}, rank {x.dim()}."
        )
    return x.permute(list(perm or reversed(range(x.dim()))))


@onnx_op("Expand", since=8, widens=False)
def expand(x: Tensor, shape: Ints) -> Tensor:
    try:
        return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(shape)))
    except ValueError:
        raise ValueError(
            f"cannot expand {spaced(x.shape)} to {spaced(shape)}: corresponding dimensions must "
            "have the same value or one of them must be 1"
        ) from None


@onnx_op("Tile", since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.dim():
        raise ValueError("'repeats' should have one element for each dimension of the data tensor")
    if min(repeats, default=0) < 0:
        raise ValueError(
            "has negative repeats. Values must be non-negative in each shape dimension"
        )
    return x.repeat(list(repeats))


@onnx_op("Concat")
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    return torch.cat(inputs, axis_of(axis, inputs[0].dim()))


@onnx_op("Split", widens=False)
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    length = x.shape[axis_of(axis, x.dim())]
    if not split:
        count = num_outputs or len(call.node.proto.output)
        size = -(-length // count)
        split = [max(0, min(size, length - part * size)) for part in range(count)]
    return tuple(x.split(list(split), axis))


@onnx_op("Slice")
@graphcore_op("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = axes_of(axes or range(len(starts)), x.dim())
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        size = x.shape[axis]
        kept = range(*slice(max(start, -size), end, step).indices(size))
        if not kept:
            x = x.narrow(axis, 0, 0)
            continue
        rising = kept if step > 0 else kept[::-1]
        stride = rising.step if len(kept) > 1 else 1
        x = x[(*[slice(None)] * axis, slice(rising[0], rising[-1] + 1, stride))]
        x = x if step > 0 else x.flip(axis)
    return x


@graphcore_op("Subsample", widens=False)
def subsample(x: Tensor, *, strides: Ints) -> Tensor:
    if 0 in strides:
        raise ModelError(f"Strides invalid. 0 stride at index {strides.index(0)}")
    return x[tuple(slice(None, None, stride) for stride in strides)]


@graphcore_op("Reverse")
def reverse(x: Tensor, *, dimensions: Ints = ()) -> Tensor:
    for axis in dimensions:
        if axis < 0:
            raise ValueError(f"invalid dimension '{axis}'. Only positive dimensions are supported")
        if axis >= x.dim():
            raise ValueError(f"invalid dimension '{axis}' for input tensor of rank {x.dim()}")
        if list(dimensions).count(axis) > 1:
            raise ValueError(f"Dimension {axis} appears multiple times")
    return x.flip(list(dimensions))


@onnx_op("Pad")
def pad_by_attributes(
    x: Tensor, *, pads: Ints = (), paddings: Ints = (), value: float = 0.0, mode: str = "constant"
) -> Tensor:
    before, after = _pads_by_axis(x, pads or paddings, None)
    if mode == "constant":
        return padded(x, before, after, value)
    return _pad_from_inside(x, before, after, mode)


@onnx_op("Pad", since=11)
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    before, after = _pads_by_axis(x, pads, axes)
    if mode != "constant" or value is None or not value.numel():
        return pad_by_attributes(x, pads=before + after, mode=mode)
    inside = padded(torch.ones_like(x, dtype=torch.bool), before, after)
    return torch.where(inside, padded(x, before, after), value.detach().reshape(()).to(x.dtype))


def _pads_by_axis(x: Tensor, pads: Ints, axes: Ints | None) -> tuple[list[int], list[int]]:
    axes = axes_of(axes, x.dim())
    if len(pads) != 2 * len(axes):
        raise ValueError(f"has {len(pads)} pads, and needs 2 for each of {len(axes)} axes")
    before, after = [0] * x.dim(), [0] * x.dim()
    for at, axis in enumerate(axes):
        before[axis], after[axis] = pads[at], pads[at + len(axes)]
    return before, after


def _pad_from_inside(x: Tensor, before: Ints, after: Ints, mode: str) -> Tensor:
    mode = choice({name: name for name in ("edge", "reflect", "wrap")}, mode, "mode")
    x = padded(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        if max(amounts) > 0:
            sources = np.pad(np.arange(x.shape[axis]), np.maximum(amounts, 0), mode)
            x = x.index_select(axis, torch.tensor(sources, dtype=torch.int64))
    return x


@onnx_op("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.reshape(())
    return torch.where(diagonal >= offset if upper else diagonal <= offset, x, x.new_zeros(()))


@onnx_op("DepthToSpace", widens=False)
@graphcore_op("DepthToSpace", widens=False)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if choice({"DCR": True, "CRD": False}, mode, "mode"):
        x = x.reshape(batch, blocksize, blocksize, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@onnx_op("SpaceToDepth", widens=False)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    order = choice({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize).permute(order)
    return blocks.reshape(batch, channels * blocksize**2, height, width)
