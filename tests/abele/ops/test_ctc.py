import itertools
import math
from collections import Counter

import pytest
import torch

from abele.errors import Fault
from abele.ops.ctc import beam_search


def by_enumeration(log_p, blank):
    chances = Counter()
    for path in itertools.product(range(log_p.shape[1]), repeat=len(log_p)):
        labelling = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        chances[labelling] += math.exp(sum(log_p[t, c].item() for t, c in enumerate(path)))
    return chances


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_what_enumeration_finds(blank):
    log_p, lengths = torch.randn(5, 3, 3).log_softmax(2), torch.tensor([5, 3, 4])
    scores, counts, labels = beam_search(log_p, lengths, blank, 100, 4)
    for row, length in enumerate(lengths):
        expected = by_enumeration(log_p[:length, row], blank).most_common(4)
        for rank, (labelling, chance) in enumerate(expected):
            assert tuple(labels[row, rank, : counts[row, rank]].tolist()) == labelling
            assert scores[row, rank].exp().item() == pytest.approx(chance, rel=1e-4)


def test_paths_that_do_not_exist_have_no_chance():
    scores, counts, _ = beam_search(torch.zeros(2, 1, 2), torch.tensor([0]), 0, 5, 2)
    assert scores.tolist() == [[0, -math.inf]]
    assert counts.tolist() == [[0, 0]]


def test_bad_arguments_are_named():
    log_p = torch.zeros(2, 1, 3)
    with pytest.raises(Fault, match="length to decode is 3"):
        beam_search(log_p, torch.tensor([3]), 0, 5, 1)
    with pytest.raises(ValueError, match="blank is 3"):
        beam_search(log_p, torch.tensor([2]), 3, 5, 1)
    with pytest.raises(ValueError, match="time, batch, classes"):
        beam_search(log_p[0], torch.tensor([2]), 0, 5, 1)
