"""Resize and Upsample. Each axis is resampled in turn, by a table that is worked out in advance."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from abele.onnx.ops.common import along, axes_of, choice
from abele.onnx.registry import Floats, Ints, onnx_op
from abele.rules.half import at_least_float

_ROUNDINGS = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One axis, before and after."""

    index: int
    old: int
    new: int
    scale: float
    crop: tuple[float, float]

    def sources(self, transformation: str) -> np.ndarray:
        """Where in the input each position of the output lies."""
        places, last = np.arange(self.new, dtype=np.float64), self.old - 1
        centres = (places + 0.5) / self.scale - 0.5
        start, end = self.crop
        fractions = places / (self.new - 1) if self.new > 1 else places + 0.5
        transformations = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (self.old - self.new / self.scale) / 2,
            "pytorch_half_pixel": centres if self.new > 1 else places,
            "align_corners": places * last / max(self.new - 1, 1),
            "asymmetric": places / self.scale,
            "tf_half_pixel_for_nn": centres + 0.5,
            "tf_crop_and_resize": (start + fractions * (end - start)) * last,
        }
        return choice(transformations, transformation, "coordinate_transformation_mode")


@onnx_op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    if (mode, nearest_mode) == ("nearest", "pytorch"):  # PopART's own addition.
        transformation, nearest_mode = "asymmetric", "floor"
    y = x if mode == "nearest" else at_least_float(x)
    for axis in _plan(x, axes_of(axes, x.dim()), roi, scales, sizes, keep_aspect_ratio_policy):
        sources = axis.sources(transformation)
        if np.array_equal(sources, np.arange(axis.old)):
            continue
        if mode == "nearest":
            # A place that is a whole or a half must not be rounded as if it were just short of one.
            y = _pick(y, axis, choice(_ROUNDINGS, nearest_mode, "nearest_mode")(sources.round(8)))
        else:
            stretch = min(axis.scale, 1) if antialias else 1
            taps, weights = _filter(sources, mode, stretch, cubic_coeff_a)
            y = _blend(
                y, axis, taps, weights * ((taps >= 0) & (taps < axis.old) | (not exclude_outside))
            )
        if transformation == "tf_crop_and_resize":
            outside = torch.tensor((sources < 0) | (sources > axis.old - 1), dtype=torch.bool)
            y = y.masked_fill(along(outside, axis.index, y.dim()), extrapolation_value)
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


@onnx_op("Resize", since=10)
def resize_by_scales(
    x: Tensor, scales: Floats, *, mode: str = "nearest", nearest_mode: str | None = None
) -> Tensor:
    # PopART accepts opset 11's `nearest_mode` here, and then uses that opset's coordinates.
    if mode == "nearest" and nearest_mode:
        return resize(x, None, scales, nearest_mode=nearest_mode)
    return upsample(x, scales, mode=mode)


@onnx_op("Upsample", since=7)
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    return resize(
        x,
        None,
        scales,
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )


@onnx_op("Upsample")
def upsample_image(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode.removeprefix("bi"))


def _plan(
    x: Tensor,
    axes: Ints,
    roi: Floats | None,
    scales: Floats | None,
    sizes: Ints | None,
    policy: str,
) -> list[_Axis]:
    if bool(scales) == bool(sizes):
        raise ValueError("needs exactly one of `scales` and `sizes`. Pass '' for the other")
    old = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scale = choice({"not_larger": min, "not_smaller": max}, policy, "policy")(scales)
            scales, sizes = [scale] * len(old), [math.floor(scale * size + 0.5) for size in old]
    elif scales:
        # In float32, as the scales were stored: 10 * 0.7 must give 7.
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True)]
        scales = list(map(_as_meant, scales))
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    crops = zip(roi[: len(axes)], roi[len(axes) :], strict=True)
    return [_Axis(*each) for each in zip(axes, old, sizes or (), scales or (), crops, strict=True)]


def _as_meant(scale: float) -> float:
    """The simple fraction, such as 6/5, that a float32 `scale` stands for, if there is one."""
    simple = float(Fraction(scale).limit_denominator(1000))
    return simple if np.float32(simple) == np.float32(scale) else scale


def _filter(
    sources: np.ndarray, mode: str, stretch: float, a: float
) -> tuple[np.ndarray, np.ndarray]:
    """The input positions around each source, a row for each tap, and their raw weights."""
    radius = math.ceil(choice({"linear": 1, "cubic": 2}, mode, "mode") / stretch)
    taps = np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(taps - sources) * stretch
    if mode == "linear":
        return taps, np.maximum(1 - d, 0)
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    return taps, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _pick(x: Tensor, axis: _Axis, places: np.ndarray) -> Tensor:
    return x.index_select(axis.index, torch.tensor(places.clip(0, axis.old - 1), dtype=torch.int64))


def _blend(x: Tensor, axis: _Axis, taps: np.ndarray, weights: np.ndarray) -> Tensor:
    totals = weights.sum(0)
    terms = [
        _pick(x, axis, places) * along(torch.tensor(shares, dtype=x.dtype), axis.index, x.dim())
        for places, shares in zip(taps, weights / np.where(totals == 0, 1, totals), strict=True)
    ]
    return sum(terms[1:], terms[0])
