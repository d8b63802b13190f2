"""YOLOv4's non-maximum suppression."""

import math

import torch
from torch import Tensor

from abele.errors import CaptureError
from abele.functional.custom.ports.table import GRAPHCORE, PORTS
from abele.ops import define

_NO_CLASS = torch.iinfo(torch.int32).max


@PORTS.register(GRAPHCORE, "Nms")
def nms(
    scores: Tensor,
    boxes: Tensor,
    threshold: float = 0.5,
    scoreThreshold: float = -math.inf,
    numDetections: int = 100,
    sigma: float = 0.0,
    useGather: int = 0,
) -> tuple[Tensor, ...]:
    """Each image's detections, best first: their boxes' indices, scores, boxes, classes and count.

    `scores` is [images, boxes, classes], and `boxes` holds two corners of each. A detection removes
    those of its class that overlap it by more than `threshold`, or with `sigma` lowers their scores
    (Soft-NMS). Unused places hold the index -1, zeros and the largest int32.
    """
    if scores.dim() != 3 or boxes.shape != (*scores.shape[:2], 4) or 0 in scores.shape[1:]:
        raise CaptureError(
            "Nms needs scores of the shape [images, boxes, classes] and boxes of the shape "
            f"[images, boxes, 4], but they are {list(scores.shape)} and {list(boxes.shape)}."
        )
    scores, boxes = scores.detach(), boxes.detach()
    places, best = _suppress(
        scores.float(), boxes.float(), numDetections, threshold, scoreThreshold, sigma
    )
    found, classes = places >= 0, scores.shape[2]
    rows = places.clamp(min=0) // classes
    chosen = boxes.gather(1, rows.unsqueeze(2).expand(-1, -1, 4))
    return (
        rows.where(found, -1).int(),
        best.to(scores.dtype),
        chosen.where(found.unsqueeze(2), 0),
        (places % classes).where(found, _NO_CLASS).int(),
        found.sum(1).int(),
    )


def _results(scores: Tensor, boxes: Tensor, count: int, *_: float) -> tuple[Tensor, Tensor]:
    shape = len(scores), count
    return scores.new_full(shape, -1, dtype=torch.int64), scores.new_zeros(shape)


@define(
    "suppress(Tensor scores, Tensor boxes, int count, float overlap, float least, float sigma)"
    " -> (Tensor, Tensor)",
    _results,
)
def _suppress(
    scores: Tensor, boxes: Tensor, count: int, overlap: float, least: float, sigma: float
) -> tuple[Tensor, Tensor]:
    """The detections' places in each image's flattened scores, or -1, and their scores."""
    places, best = _results(scores, boxes, count)
    for image, corners in enumerate(boxes):
        (left,) = (scores[image].flatten() > least).nonzero(as_tuple=True)
        values, classes = scores[image].flatten()[left], scores.shape[2]
        for number in range(count):
            if not len(left):
                break
            winner = values.argmax()
            place = left[winner]
            places[image, number], best[image, number] = place, values[winner]
            (rivals,) = (left % classes == place % classes).nonzero(as_tuple=True)
            shared = _overlaps(corners[left[rivals] // classes], corners[place // classes])
            if sigma:
                values[rivals] *= torch.exp(-shared.square() / sigma)
            else:
                values[rivals[shared > overlap]] = -math.inf
            values[winner] = -math.inf
            left, values = left[values > least], values[values > least]
    return places, best


def _overlaps(boxes: Tensor, box: Tensor) -> Tensor:
    """Intersection over union, which is 0 for two empty boxes."""
    sides = boxes[:, 2:].minimum(box[2:]) - boxes[:, :2].maximum(box[:2])
    both = sides.clamp(min=0).prod(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
    return (both / (areas - both)).nan_to_num(0)
