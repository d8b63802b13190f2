"""Ops that interpolate between samples at places which the data decides."""

import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.functional import geometry
from abele.onnx.ops.common import along, choice
from abele.onnx.ops.windows import Window
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.ops import guard
from abele.rules.half import at_least_float


@onnx_op("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    wide = at_least_float(x)
    return F.grid_sample(wide, grid.to(wide.dtype), mode, padding_mode, bool(align_corners)).to(
        x.dtype
    )


def _interpolation(places: Tensor, size: int) -> Tensor:
    """The linear weight of each of `size` samples at each place, along a new last axis."""
    return (1 - (places.unsqueeze(-1) - torch.arange(size)).abs()).clamp(min=0)


@onnx_op("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    centred = coordinate_transformation_mode == "half_pixel"
    rois = rois.detach().float() * spatial_scale - 0.5 * centred
    extents = rois[:, 2:] - rois[:, :2]
    extents = extents if centred else extents.clamp(min=1)
    rows = _bin_weights(rois[:, 1], extents[:, 1], output_height, x.shape[2], sampling_ratio)
    columns = _bin_weights(rois[:, 0], extents[:, 0], output_width, x.shape[3], sampling_ratio)
    images = x.float().index_select(0, batch_indices.long())
    if choice({"avg": True, "max": False}, mode, "mode"):
        down, across = (weights.sum(2) / counts for weights, counts in (rows, columns))
        return torch.einsum("rih,rchw,rjw->rcij", down, images, across).to(x.dtype)
    # The standard's maximum is over the weighted corners of the samples, not over their sums.
    row_weights, column_weights = rows[0].amax(2), columns[0].amax(2)
    by_row = (images[:, :, None] * row_weights[:, None, :, :, None]).amax(3)
    return (by_row[:, :, :, None] * column_weights[:, None, None]).amax(4).to(x.dtype)


onnx_op("RoiAlign", since=10)(
    partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)


def _bin_weights(
    starts: Tensor, extents: Tensor, bins: int, size: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """The weights [region, bin, sample, pixel] along one axis, and each region's sample count."""
    widths = (extents / bins).reshape(-1, 1, 1)
    counts = torch.full_like(widths, ratio) if ratio > 0 else widths.ceil().clamp(min=1)
    # Room for the samples of a region twice the size of the image.
    room = ratio if ratio > 0 else math.ceil(2 * size / bins)
    counts = guard(counts, counts <= room, "A RoiAlign region is over twice the image's size.")
    samples = torch.arange(room, dtype=torch.float32)
    offsets = torch.arange(bins)[:, None] + (samples + 0.5) / counts
    places = starts.reshape(-1, 1, 1) + offsets * widths
    used = (samples < counts) & (places >= -1) & (places <= size)
    return _interpolation(places.clamp(0, size - 1), size) * used.unsqueeze(-1), counts


@onnx_op("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes, outputs, taps = x.shape[2:], offset.shape[2:], math.prod(weight.shape[2:])
    window = Window.over(sizes, weight.shape[2:], strides, dilations, pads, "NOTSET")
    offset = offset.reshape(-1, taps, len(sizes), *outputs)
    corners = list(itertools.product(*map(range, window.kernel)))
    grid = []
    for axis, size in enumerate(sizes):
        tap = torch.tensor(
            [corner[axis] * window.dilations[axis] for corner in corners], dtype=x.dtype
        )
        start = torch.arange(outputs[axis]) * window.strides[axis] - window.before[axis]
        rank = 1 + len(sizes)
        place = offset[:, :, axis] + along(tap, 0, rank) + along(start, axis + 1, rank)
        grid.append(((2 * place + 1) / size - 1).flatten(1, 2))
    images = x.reshape(len(x) * offset_group, -1, *sizes)
    columns = grid_sample(images, torch.stack(grid[::-1], -1))
    columns = columns.reshape(len(x), offset_group, -1, taps, math.prod(outputs))
    if mask is not None:
        columns = columns * mask.reshape(len(x), offset_group, 1, taps, -1)
    columns = columns.reshape(len(x), -1, math.prod(outputs))
    return F.conv1d(columns, weight.flatten(1)[..., None], bias, groups=group).unflatten(2, outputs)


@graphcore_op("SplineBasis")
def spline_basis(
    pseudo: Tensor, kernel_size: Tensor, is_open: Tensor, *, degree: int
) -> tuple[Tensor, Tensor]:
    basis, index = geometry.spline_basis(pseudo, kernel_size, is_open, degree)
    return basis, index.int()


graphcore_op("SplineWeighting")(geometry.spline_weighting)
