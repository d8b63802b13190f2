"""Losses: the standard's, with classes on axis 1, and Graphcore's, with classes last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Call
from abele.onnx.ops.common import choice
from abele.onnx.registry import ONNX, graphcore_op, onnx_op
from abele.onnx.tensors import dtype_name, spaced, torch_dtype
from abele.ops import ctc
from abele.rules.half import at_least_float

_SMALLEST_HALF = 6.104e-5


@onnx_op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    log_p: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    ignored = torch.iinfo(torch.int64).min if ignore_index is None else ignore_index
    rows, flat = log_p.movedim(1, -1).flatten(0, -2), labels.long().flatten()
    weights = None if weights is None else weights.detach()
    loss = F.nll_loss(rows, flat, weights, ignore_index=ignored, reduction=reduction)
    return loss.reshape(labels.shape) if reduction == "none" else loss


@onnx_op("SoftmaxCrossEntropyLoss", since=12)
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    log_p = scores.log_softmax(1)
    loss = negative_log_likelihood(
        log_p, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_p


@graphcore_op("IdentityLoss")
def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    reductions = {"Mean": torch.mean, "Sum": torch.sum, "None": torch.clone}
    reduce = choice(reductions, reduction, "reduction")
    return reduce(x if x.is_floating_point() or reduction != "Mean" else x.double()).to(x.dtype)


@graphcore_op("L1")
def l1_loss(x: Tensor, *, lambda_: float, reduction: str = "Mean") -> Tensor:
    return identity_loss(lambda_ * at_least_float(x).abs(), reduction=reduction).to(x.dtype)


@graphcore_op("Ctc")
def ctc_loss(
    log_p: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: str = "Mean",
    blank: int = 0,
    out_data_type: int | str = 0,
    zero_infinity: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    """The loss and, if the node takes it, the gradient of each sequence's loss by `log_p`."""
    # PopART reads the type as a number, so to it any text means that none was given.
    code = out_data_type if isinstance(out_data_type, int) else 0
    dtype = torch_dtype(code) if code else log_p.dtype
    lengths, counts = input_lengths.long(), target_lengths.long()

    def losses_of(x: Tensor) -> Tensor:
        return F.ctc_loss(x, targets.long(), lengths, counts, blank, "none", bool(zero_infinity))

    losses = losses_of(at_least_float(log_p))
    if reduction == "Mean":
        losses = losses / counts.clamp(min=1)
    loss = identity_loss(losses, reduction=reduction).to(dtype)
    if call.output_count < 2:
        return (loss,)
    with torch.enable_grad():
        source = at_least_float(log_p).detach().requires_grad_()
        (slope,) = torch.autograd.grad(losses_of(source).sum(), source)
    return loss, slope.to(dtype)


@graphcore_op("CtcBeamSearchDecoder")
def ctc_beam_search(
    log_p: Tensor, lengths: Tensor, *, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    scores, counts, labels = ctc.beam_search(
        log_p.detach(), lengths.long(), blank, beam_width, top_paths
    )
    return scores, counts.to(torch.uint32), labels.to(torch.uint32)


class _WithSlope(torch.autograd.Function):
    """A value for each row of `source`, whose derivative by that row is given."""

    @staticmethod
    def forward(context: Any, source: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        context.dtype = source.dtype
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = context.saved_tensors
        return (gradient.unsqueeze(-1) * slope).to(context.dtype), None, None


@graphcore_op("Nll")
def nll_loss(
    p: Tensor,
    labels: Tensor,
    *,
    reduction: str = "Mean",
    ignore_index: int | None = None,
    input_is_log_probability: int = 0,
    call: Call,
) -> Tensor:
    _check_labels(p, labels, call)
    # A label that is out of range is no error: it matches no class.
    labels = labels.long()
    hot = labels.unsqueeze(-1) == torch.arange(p.shape[-1])
    if input_is_log_probability:
        losses = -torch.where(hot, at_least_float(p), 0).sum(-1)
    else:
        losses = _negative_log(p, hot, _softmax_input(call))
    if ignore_index is None:
        return identity_loss(losses, reduction=reduction).to(p.dtype)
    counted = labels != ignore_index
    losses = torch.where(counted, losses, 0)
    if reduction == "Mean":
        return (losses.sum() / counted.sum().clamp(min=1)).to(p.dtype)
    return identity_loss(losses, reduction=reduction).to(p.dtype)


def _check_labels(p: Tensor, labels: Tensor, call: Call) -> None:
    if labels.shape != p.shape[:-1]:
        label_type = dtype_name(call.input(1).dtype)
        raise ModelError(
            f"The label tensor ({label_type:<8}{spaced(labels.shape)}) must have shape "
            f"{spaced(p.shape[:-1])} to match all but the final dimension of the probabilities "
            f"tensor ({dtype_name(p.dtype):<8}{spaced(p.shape)})"
        )


def _negative_log(p: Tensor, hot: Tensor, logits: Tensor | None) -> Tensor:
    """PopART's loss. Its floors keep the value finite, but do not stop the gradient."""
    value_floor, slope_floor = (_SMALLEST_HALF,) * 2 if p.dtype == torch.float16 else (1e-7, 1e-10)
    wide = at_least_float(p.detach())
    picked = torch.where(hot, wide, 0).sum(-1)
    if logits is not None:
        value, slope = -(picked + value_floor).log(), wide - hot.to(wide.dtype)
        return _WithSlope.apply(logits, value, slope)
    slope = torch.where(hot, -1 / wide.clamp(min=slope_floor), 0)
    return _WithSlope.apply(p, -picked.clamp(min=value_floor).log(), slope)


def _softmax_input(call: Call) -> Tensor | None:
    """The logits behind the loss's probabilities, if its gradient may go straight to them."""
    name, mode = call.node.proto.input[0], call.mode
    producer = call.graph.producers.get(name)
    if not (producer and mode.training and mode.fuse_softmax_loss) or name in mode.unfused:
        return None
    if (producer.domain, producer.proto.op_type) != (ONNX, "Softmax"):
        return None
    logits = call.values[producer.proto.input[0]]
    axis = producer.attributes.get("axis", 1 if producer.opset < 13 else -1)
    return logits if axis in (-1, logits.dim() - 1) else None
