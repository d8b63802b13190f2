"""Finds the loss of a training model: the last of the tensors that loss functions returned."""

from collections.abc import Sequence, Set
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from abele.capture import current
from abele.capture.origin import Origin
from abele.ir.graph import ancestors
from abele.passes.flow import Branch, Loop
from poptorch._errors import Error
from poptorch._logging import logger

_NAMES = """
    l1_loss mse_loss smooth_l1_loss huber_loss nll_loss cross_entropy binary_cross_entropy
    binary_cross_entropy_with_logits kl_div poisson_nll_loss hinge_embedding_loss
    margin_ranking_loss soft_margin_loss multilabel_soft_margin_loss cosine_embedding_loss
    triplet_margin_loss ctc_loss gaussian_nll_loss multi_margin_loss multilabel_margin_loss
    triplet_margin_with_distance_loss linear_cross_entropy
"""
LOSS_FUNCTIONS = frozenset(getattr(functional, name) for name in _NAMES.split())

_SAME_VALUE = (torch.ops.aten.reshape.default, torch.ops.aten._to_copy.default)


class _Mark(NamedTuple):
    tensor: Tensor
    node: fx.Node
    chosen: bool
    """Whether `identity_loss` made it."""


class Losses:
    """The losses that one run of `forward` computes."""

    def __init__(self) -> None:
        self._marks: dict[fx.Node, _Mark] = {}
        self._before_bodies: set[fx.Node] = set()
        """For each loss inside a loop or branch, the last node of the model's graph until then."""

    def mark(self, loss: Tensor, chosen: bool = False) -> Tensor:
        """Note `loss`, and return a copy that the model may change."""
        node, (outermost, *bodies) = current().node(loss), current().tape.levels
        if bodies:
            self._before_bodies.add(next(iter(reversed(outermost.graph.nodes))))
        else:
            old = self._marks.get(node, _Mark(loss, node, False))
            kept = loss if loss.requires_grad else old.tensor
            self._marks[node] = _Mark(kept, node, chosen or old.chosen)
        return loss.clone()

    def final(self, outputs: Sequence[Tensor], inputs: Set[fx.Node]) -> Tensor:
        """The one loss that reaches an output and is not a part of another."""
        returned = [current().node(output) for output in outputs]
        live = ancestors(returned)
        marks = [mark for mark in self._marks.values() if mark.node in live]
        inner = ancestors([source for mark in marks for source in mark.node.all_input_nodes])
        finals = [mark for mark in marks if mark.node not in inner]
        self._check_bodies(live - inner)
        finals = _without_metrics(finals, outputs) if len(finals) > 1 else finals
        if not finals:
            raise Error(
                "Couldn't find a loss in graph. Compute one in forward, with a torch.nn loss or "
                "poptorch.identity_loss, and return it."
            )
        if len(finals) > 1:
            places = ", ".join(mark.node.meta.get("source") or "?" for mark in finals)
            raise Error(
                "Multiple independent losses found in graph. Graph must have one final loss. Wrap "
                f"final graph loss in poptorch.identity_loss. They are computed at {places}. "
                "Add up those to train on, and detach() any that is only a metric."
            )
        loss, node, chosen = finals[0]
        if loss.numel() != 1:
            raise Error(
                f"The loss at {node.meta.get('source')} must be a scalar tensor, but its shape is "
                f"{list(loss.shape)}. Reduce it with poptorch.identity_loss(loss, 'mean')."
            )
        if _unshaped(node) not in map(_unshaped, returned):
            _warn_of_arithmetic(node.meta.get("source"))
        if not chosen:
            _warn_of_rivals(node, outputs, inputs)
        return loss

    def _check_bodies(self, untrained: set[fx.Node]) -> None:
        for node in self._before_bodies:
            while not isinstance(node.target, Loop | Branch):
                node = node.next
            if node in untrained:
                raise Error(
                    f"A loss is computed inside a loop or branch{Origin.of(node)}, and is not a "
                    "part of the final loss. Wrap the result in poptorch.identity_loss."
                )


def _without_metrics(finals: list[_Mark], outputs: Sequence[Tensor]) -> list[_Mark]:
    """Leave out losses that are detached, or that are returned apart from an `identity_loss`."""
    sources = [ancestors([current().node(x)]) for x in outputs if x.requires_grad]
    trained = [
        mark
        for mark in finals
        if mark.tensor.requires_grad and any(mark.node in x for x in sources)
    ]
    chosen = [mark for mark in trained if mark.chosen]
    mixed = any(sum(mark.node in x for mark in trained) > 1 for x in sources)
    return (trained if mixed else chosen or trained) or finals


def _warn_of_rivals(loss: fx.Node, outputs: Sequence[Tensor], inputs: Set[fx.Node]) -> None:
    """Point out a result that could be trained on, and is neither in the loss nor made from it."""
    parts = ancestors([loss])
    for output in outputs:
        if output.dim() or not output.requires_grad:
            continue
        sources = ancestors([node := _unshaped(current().node(output))])
        if node not in parts and loss not in sources and not inputs.isdisjoint(sources):
            logger.warning(
                "Training lowers the loss%s, and not the other scalar that forward returns, "
                "computed%s. To train on that, wrap it in poptorch.identity_loss. If it is a "
                "metric, detach() it.",
                Origin.of(loss),
                Origin.of(node),
            )
            return


@cache
def _warn_of_arithmetic(source: str | None) -> None:
    logger.warning(
        "What forward computes from the loss at %s does not reach the gradient. To train on the "
        "result, wrap it in poptorch.identity_loss.",
        source,
    )


def _unshaped(node: fx.Node) -> fx.Node:
    while node.target in _SAME_VALUE:
        node = node.all_input_nodes[0]
    return node
