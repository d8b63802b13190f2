"""The ops of graphcore-research/poptorch-experimental-addons, but for quantization's."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from abele.errors import CaptureError
from abele.functional.custom.ports.table import GRAPHCORE, PORTS
from abele.ops.gradients import with_gradient
from abele.rules.half import widened


@PORTS.register(GRAPHCORE, "AutogradProxy")
def autograd_proxy(value: Tensor, proxy: Tensor) -> Tensor:
    """`value`, whose gradient goes to `proxy`."""
    return with_gradient(proxy, lambda _: value.detach().clone(), torch.clone)


def distances(p: int, first: Tensor, second: Tensor, root_path: str = "") -> Tensor:
    """From each row of `first` to each row of `second`, in the `p`-norm."""
    exact = "donot_use_mm_for_euclid_dist"
    return torch.cdist(widened(first), widened(second), p, exact).to(first.dtype)


PORTS.register(GRAPHCORE, "L1Distance")(partial(distances, 1))
PORTS.register(GRAPHCORE, "L2Distance")(partial(distances, 2))


@PORTS.register(GRAPHCORE, "StaticSparseMatmul")
def sparse_product(
    dense: Tensor,
    mode: str,
    n_rows: int,
    n_cols: int,
    block_size: int,
    rows: Sequence[int],
    cols: Sequence[int],
    values: Sequence[float],
) -> Tensor:
    """The product with a fixed matrix of square blocks, which start at `rows` and `cols`."""
    if mode not in ("sparse_dense", "dense_sparse"):
        raise CaptureError(
            f"The mode of StaticSparseMatmul is {mode!r}. Use 'sparse_dense' or 'dense_sparse'."
        )
    size, x = block_size, widened(dense)
    blocks = torch.tensor(values, dtype=x.dtype).view(len(rows), size, size)
    targets, sources = (torch.tensor(at, dtype=torch.int64) // size for at in (rows, cols))
    if flipped := mode == "dense_sparse":
        x, blocks, targets, sources = x.T, blocks.mT, sources, targets
        n_rows, n_cols = n_cols, n_rows
    if x.dim() != 2 or len(x) != n_cols:
        raise CaptureError(
            f"In the mode {mode!r}, StaticSparseMatmul needs a matrix with {n_cols} "
            f"{'columns' if flipped else 'rows'}, but the shape is {list(dense.shape)}."
        )
    products = blocks @ x.unflatten(0, (-1, size)).index_select(0, sources)
    total = x.new_zeros(n_rows // size, size, x.shape[1]).index_add(0, targets, products)
    result = total.flatten(0, 1).to(dense.dtype)
    return result.T if flipped else result
