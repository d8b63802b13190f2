"""The neighbours of points within a distance."""

from torch import Tensor

from poptorch_geometric.ops import searches


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Like `knn` for `max_num_neighbors`, but only of the points that are nearer than `r`."""
    return searches.edges(x, y, max_num_neighbors, batch_x, batch_y, within=r)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Like `knn_graph` for `max_num_neighbors`, but only of the points that are nearer than `r`."""
    found = searches.edges(x, x, max_num_neighbors, batch, batch, within=r, others_only=not loop)
    return searches.directed(found, flow)
