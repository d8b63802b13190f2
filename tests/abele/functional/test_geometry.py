import pytest
import torch

from abele.errors import Fault
from abele.functional import geometry


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_the_splines_at_a_point_add_up_to_one(degree):
    basis, index = geometry.spline_basis(
        torch.rand(5, 2), torch.tensor([5, 4]), torch.tensor([1, 0]), degree
    )
    torch.testing.assert_close(basis.sum(1), torch.ones(5))
    assert index.shape == (5, (degree + 1) ** 2)
    assert 0 <= index.min() <= index.max() < 20


def test_splines_of_degree_one_interpolate_between_weights():
    pseudo, weight = torch.tensor([[0.25], [1.0]]), torch.tensor([1.0, 3, 7]).view(3, 1, 1)
    basis = geometry.spline_basis(pseudo, torch.tensor([3]), torch.tensor([1]), 1)
    assert geometry.spline_weighting(torch.ones(2, 1), weight, *basis).tolist() == [[2], [7]]


def test_a_point_needs_a_neighbour_in_its_batch():
    points = torch.zeros(2, 1)
    with pytest.raises(Fault, match="has no point in y"):
        geometry.nearest(points, points, torch.tensor([0, 1]), torch.tensor([0, 0]))
