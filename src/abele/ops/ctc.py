"""Connectionist temporal classification: the loss for lengths that vary, and beam search."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abele.errors import Fault
from abele.ops import define


@define(
    "ctc_loss(Tensor log_p, Tensor labels, Tensor lengths, Tensor label_counts, int blank, "
    "bool zero_infinity) -> (Tensor, Tensor)",
    lambda log_p, *_: (log_p.new_empty(log_p.shape[1]), log_p.new_empty(log_p.shape)),
)
def loss_and_slope(
    log_p: Tensor,
    labels: Tensor,
    lengths: Tensor,
    label_counts: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient. Torch's own operator has a shape that the data decides."""
    aten = torch.ops.aten
    wide = log_p.to(torch.promote_types(log_p.dtype, torch.float32))
    if labels.dim() == 1:
        used = labels[: int(label_counts.sum())]
    else:
        used = labels[
            torch.arange(labels.shape[1], device=labels.device) < label_counts.view(-1, 1)
        ]
    if not ((used >= 0) & (used < log_p.shape[2])).all():
        raise Fault(f"A CTC label is out of range: it must be from 0 to {log_p.shape[2] - 1}.")
    given = (wide, labels, lengths.view(-1).tolist(), label_counts.view(-1).tolist())
    try:
        loss, log_alpha = aten._ctc_loss.default(*given, blank, zero_infinity)
    except RuntimeError as error:
        raise Fault(f"The arguments of the CTC loss do not fit together: {error}") from None
    seed = torch.ones_like(loss)
    slope = aten._ctc_loss_backward.default(seed, *given, loss, log_alpha, blank, zero_infinity)
    return loss.to(log_p.dtype), slope.to(log_p.dtype)


class _Beams(NamedTuple):
    """Labellings, best first, with the log-probabilities of their paths by what those end in."""

    labellings: list[tuple[int, ...]]
    in_blank: np.ndarray
    in_label: np.ndarray


def beam_search(
    log_p: Tensor, lengths: Tensor, blank: int, width: int, paths: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest labellings of log-probabilities of the shape (time, batch, classes).

    Returns their log-probabilities and lengths, (batch, paths), and their labels, padded with zeros
    to (batch, paths, time).
    """
    if log_p.dim() != 3 or lengths.shape != log_p.shape[1:2]:
        raise ValueError(
            "CTC decoding takes log-probabilities of the shape (time, batch, classes) and a length "
            f"for each of the batch, not the shapes {list(log_p.shape)} and {list(lengths.shape)}."
        )
    if not (0 <= blank < log_p.shape[2] and 0 < paths <= width):
        raise ValueError(
            f"CTC decoding needs a blank below the {log_p.shape[2]} classes and from 1 to {width} "
            f"paths (the beam's width), but the blank is {blank} and there are {paths} paths."
        )
    return _search(log_p.detach(), lengths.long(), blank, width, paths)


def _empty_results(
    log_p: Tensor, lengths: Tensor, blank: int, width: int, paths: int
) -> tuple[Tensor, Tensor, Tensor]:
    time, batch, _ = log_p.shape
    scores = log_p.new_full((batch, paths), -np.inf)
    return scores, lengths.new_zeros(batch, paths), lengths.new_zeros(batch, paths, time)


@define(
    "ctc_search(Tensor log_p, Tensor lengths, int blank, int width, int paths) "
    "-> (Tensor, Tensor, Tensor)",
    _empty_results,
)
def _search(
    log_p: Tensor, lengths: Tensor, blank: int, width: int, paths: int
) -> tuple[Tensor, Tensor, Tensor]:
    scores, counts, labels = _empty_results(log_p, lengths, blank, width, paths)
    for row, length in enumerate(lengths.tolist()):
        if not 0 <= length <= len(log_p):
            raise Fault(f"A length to decode is {length}, but it must be from 0 to {len(log_p)}.")
        beams = _Beams([()], np.zeros(1), np.full(1, -np.inf))
        for frame in log_p[:length, row].double().numpy(force=True):
            beams = _advanced(beams, frame, blank, width)
        for rank, labelling in enumerate(beams.labellings[:paths]):
            scores[row, rank] = np.logaddexp(beams.in_blank[rank], beams.in_label[rank])
            counts[row, rank] = len(labelling)
            labels[row, rank, : len(labelling)] = torch.tensor(labelling)
    return scores, counts, labels


def _advanced(beams: _Beams, frame: np.ndarray, blank: int, width: int) -> _Beams:
    """The best labellings after one more time step."""
    old = beams.labellings
    last = np.array([labelling[-1] if labelling else blank for labelling in old], dtype=int)
    either = np.logaddexp(beams.in_blank, beams.in_label)
    # Each labelling may grow by each label, or stay as it is, which takes the blank's column.
    in_blank = np.full((len(old), len(frame)), -np.inf)
    in_blank[:, blank] = either + frame[blank]
    in_label = either[:, None] + frame
    in_label[np.arange(len(old)), last] = beams.in_blank + frame[last]
    in_label[:, blank] = beams.in_label + frame[last]
    rows = {labelling: row for row, labelling in enumerate(old)}
    for row, labelling in enumerate(old):
        if labelling and labelling[:-1] in rows:
            grown = rows[labelling[:-1]], labelling[-1]
            in_label[row, blank] = np.logaddexp(in_label[row, blank], in_label[grown])
            in_label[grown] = -np.inf
    total = np.logaddexp(in_blank, in_label).ravel()
    best = np.argsort(-total, kind="stable")[:width]
    best = best[total[best] > -np.inf]
    choices = [divmod(choice, len(frame)) for choice in best.tolist()]
    new = [old[row] if label == blank else (*old[row], label) for row, label in choices]
    return _Beams(new, in_blank.ravel()[best], in_label.ravel()[best])
