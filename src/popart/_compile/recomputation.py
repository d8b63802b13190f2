"""Where a model's recomputation marks and `autoRecomputation` cut its forward pass."""

from collections.abc import Sequence
from itertools import pairwise
from math import isqrt

from onnx import NodeProto

from popart._model.annotations import RECOMPUTE, attribute_of, stage_of
from popart.enums import RecomputationType, RecomputeType

_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")


def checkpoints(nodes: Sequence[NodeProto], automatic: RecomputationType) -> set[str]:
    """The results of the nodes before which the forward pass is cut.

    The backward pass keeps the values that cross a cut, and computes the others again.
    """
    nodes = [node for node in nodes if node.op_type != "Constant"]
    kept = _kept(nodes, automatic)
    return {
        id for node, cut in zip(nodes[1:], kept, strict=False) if cut for id in node.output if id
    }


def _kept(nodes: Sequence[NodeProto], automatic: RecomputationType) -> list[bool]:
    """Whether a cut follows each node. The last may be left out."""
    chosen = [_is_marked(node, RecomputeType.Checkpoint) for node in nodes]
    again = [_is_marked(node, RecomputeType.Recompute) for node in nodes]
    match automatic:
        case RecomputationType.Standard:
            # Stretches of about the square root of the depth need the least memory.
            length = isqrt(len(nodes))
            return [is_chosen or n % length == 0 for n, is_chosen in enumerate(chosen, 1)]
        case RecomputationType.Pipeline:
            ends = [stage_of(node) != stage_of(later) for node, later in pairwise(nodes)]
            return [is_chosen or is_end for is_chosen, is_end in zip(chosen, ends, strict=False)]
        case RecomputationType.RecomputeAll:
            return chosen
        case RecomputationType.NormOnly:
            again = [x or node.op_type in _NORMS for x, node in zip(again, nodes, strict=True)]
    return [not is_again for is_again in again] if any(again) else []


def _is_marked(node: NodeProto, mark: RecomputeType) -> bool:
    attribute = attribute_of(node, RECOMPUTE)
    return attribute is not None and attribute.i == int(mark)
