"""The graph that joins each point to its nearest neighbours."""

from torch import Tensor

from poptorch_geometric.ops import searches


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An `edge_index` with `k` columns for each point. Only with `loop` can one choose itself."""
    found = searches.edges(x, x, k, batch, batch, cosine=cosine, others_only=not loop)
    return searches.directed(found, flow)
