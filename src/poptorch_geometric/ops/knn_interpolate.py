"""Interpolation from the nearest neighbours."""

from torch import Tensor

from abele.functional import geometry
from poptorch_geometric.ops import searches


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """Features at `pos_y`: the mean of the `k` nearest rows of `x`, by inverse squared distance."""
    found = searches.neighbours(pos_x, pos_y, k, batch_x, batch_y)
    return geometry.interpolated(x, pos_x, pos_y, found)
