import math

import pytest
import torch
from stepping import assert_like_eager

from abele.functional import scattering


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize(("how", "sign"), [("amax", 1), ("amin", -1)])
def test_extremes_match_a_plain_search(how, sign, with_out):
    src, index = torch.randint(-3, 3, (9, 2)).float(), torch.tensor([0, 3, 0, 1, 1, 3, 0, 1, 3])
    out = torch.randint(-3, 3, (5, 2)).float() if with_out else None
    expected = out.clone() if with_out else torch.zeros(5, 2)
    positions = torch.full((5, 2), 9)
    for column in range(2):
        for row, group in enumerate(index):
            first = positions[group, column] == 9 and not with_out
            if first or sign * src[row, column] > sign * expected[group, column]:
                expected[group, column], positions[group, column] = src[row, column], row
    results = scattering.extreme(src, index, 0, out, 5, how)
    torch.testing.assert_close(results, (expected, positions))


def test_only_the_first_of_a_tie_has_a_gradient():
    src = torch.tensor([2.0, 2.0, -math.inf], requires_grad=True)
    scattering.extreme(src, torch.tensor([0, 0, 0]), -1, None, 2, "amax")[0].sum().backward()
    assert src.grad.tolist() == [1, 0, 0]


def test_products():
    src, index = torch.tensor([[2.0, 3.0, 4.0]]), torch.tensor([0, 2, 0])
    assert scattering.product(src, index, -1, None, 3).tolist() == [[8, 1, 3]]


def test_both_can_be_captured():
    def both(src, index):
        extreme = scattering.extreme(src, index, 0, None, 3, "amin")
        return extreme, scattering.product(src, index, 0, None, 3)

    assert_like_eager(both, torch.randn(4, 2), torch.tensor([2, 0, 2, 2]))
