"""Ops whose results have as many elements as the values of their inputs decide."""

import numpy as np
import torch
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.registry import onnx_op


def _integers(array: object) -> Tensor:
    return torch.tensor(np.array(array, np.int64))


@onnx_op("Compress", since=9)
def compress(x: Tensor, condition: np.ndarray, *, axis: int | None = None) -> Tensor:
    kept = _integers(np.flatnonzero(condition))
    return x.flatten().index_select(0, kept) if axis is None else x.index_select(axis, kept)


@onnx_op("NonZero", since=9, typed_by=None)
def non_zero(x: np.ndarray) -> Tensor:
    return _integers(np.nonzero(np.atleast_1d(x)))


@onnx_op("Unique", since=11, widens=False)
def unique(
    x: np.ndarray, *, axis: int | None = None, sorted: int = 1, call: Call
) -> tuple[Tensor, ...]:
    _, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    places, source = _integers(first[order]), call.input(0)
    y = source.flatten()[places] if axis is None else source.index_select(axis, places)
    return y, places, _integers(order.argsort()[inverse.ravel()]), _integers(counts[order])


@onnx_op("NonMaxSuppression", since=10, typed_by=None)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    chosen = []
    for batch, kind in np.ndindex(*scores.shape[:2]):
        low, high, score = lows[batch], highs[batch], scores[batch, kind]
        area, left = (high - low).prod(1), (-score).argsort(kind="stable")
        left = left if score_threshold is None else left[score[left] > score_threshold]
        for _ in range(min(most or 0, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((batch, kind, best))
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.clip(0).prod(1)
            with np.errstate(invalid="ignore"):
                overlap = shared / (area[left] + area[best] - shared)
            left = left[~(overlap > (iou_threshold or 0))]
    return _integers(chosen).reshape(-1, 3)
