"""The nearest neighbours of points."""

from torch import Tensor

from poptorch_geometric.ops import searches


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`k` pairs of a row of `y` and a row of `x` for each of the former, the nearest first."""
    return searches.edges(x, y, k, batch_x, batch_y, cosine=cosine)
