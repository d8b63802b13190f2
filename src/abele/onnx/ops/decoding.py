"""Beam search over the outputs of a model that was trained with the CTC loss."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from abele.onnx.registry import graphcore_op
from abele.ops import define

Beams = dict[tuple[int, ...], np.ndarray]
"""For each labelling, the log-probabilities of its paths that end in a blank, and in a label."""


def _empty_results(
    log_p: Tensor, lengths: Tensor, blank: int, width: int, paths: int
) -> tuple[Tensor, Tensor, Tensor]:
    time, batch, _ = log_p.shape
    scores = log_p.new_full((batch, paths), -np.inf)
    return scores, lengths.new_zeros(batch, paths), lengths.new_zeros(batch, paths, time)


@define(
    "ctc_beam_search(Tensor log_p, Tensor lengths, int blank, int width, int paths) "
    "-> (Tensor, Tensor, Tensor)",
    _empty_results,
)
def _search(
    log_p: Tensor, lengths: Tensor, blank: int, width: int, paths: int
) -> tuple[Tensor, Tensor, Tensor]:
    scores, counts, labels = _empty_results(log_p, lengths, blank, width, paths)
    for row, length in enumerate(lengths.tolist()):
        beams: Beams = {(): np.array([0, -np.inf])}
        for frame in log_p[:length, row].tolist():
            beams = _best(_advanced(beams, frame, blank), width)
        for rank, (labelling, endings) in enumerate(_best(beams, paths).items()):
            scores[row, rank], counts[row, rank] = np.logaddexp(*endings), len(labelling)
            labels[row, rank, : len(labelling)] = torch.tensor(labelling)
    return scores, counts, labels


def _advanced(beams: Beams, frame: list[float], blank: int) -> Beams:
    """The labellings after one more time step."""
    after: Beams = defaultdict(lambda: np.full(2, -np.inf))

    def add(labelling: tuple[int, ...], ending: int, score: float) -> None:
        after[labelling][ending] = np.logaddexp(after[labelling][ending], score)

    for labelling, (in_blank, in_label) in beams.items():
        either = np.logaddexp(in_blank, in_label)
        for label, score in enumerate(frame):
            if label == blank:
                add(labelling, 0, either + score)
            elif labelling[-1:] == (label,):
                add(labelling, 1, in_label + score)
                add((*labelling, label), 1, in_blank + score)
            else:
                add((*labelling, label), 1, either + score)
    return after


def _best(beams: Beams, count: int) -> Beams:
    return dict(sorted(beams.items(), key=lambda beam: -np.logaddexp(*beam[1]))[:count])


@graphcore_op("CtcBeamSearchDecoder")
def ctc_beam_search(
    log_p: Tensor, lengths: Tensor, *, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    scores, counts, labels = _search(log_p.detach(), lengths.long(), blank, beam_width, top_paths)
    return scores, counts.to(torch.uint32), labels.to(torch.uint32)
