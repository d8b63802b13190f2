"""What the searches for neighbours share: their results have -1 for each missing edge."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import poptorch
from abele.functional import geometry

made: ContextVar[bool] = ContextVar("made", default=False)
"""Whether the model that is being compiled has searched for neighbours."""


def edges(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None, batch_y: Tensor | None, **how: Any
) -> Tensor:
    """`k` columns for each row of `y`, which hold its number and that of a neighbour in `x`."""
    if poptorch.isRunningOnIpu():
        made.set(True)
    found = neighbours(x, y, k, batch_x, batch_y, **how)
    queries = torch.arange(len(found), device=found.device).unsqueeze(1).where(found >= 0, -1)
    return torch.stack([queries.flatten(), found.flatten()])


def neighbours(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None, batch_y: Tensor | None, **how: Any
) -> Tensor:
    """For each row of `y`, the numbers of its `k` neighbours in `x`."""
    batches = _numbers(batch_x, x, "batch_x"), _numbers(batch_y, y, "batch_y")
    x, y = (points.unsqueeze(1) if points.dim() == 1 else points for points in (x, y))
    return geometry.neighbours(x, y, k, *batches, **how)


def directed(edge_index: Tensor, flow: str) -> Tensor:
    """The result of `edges`, in the order that layers with this flow expect."""
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not {flow!r}.")
    return edge_index.flip(0) if flow == "source_to_target" else edge_index


def _numbers(batch: Tensor | None, points: Tensor, name: str) -> Tensor:
    if batch is None:
        return torch.zeros(len(points), dtype=torch.int64, device=points.device)
    if len(batch) != len(points):
        raise ValueError(f"{name} has {len(batch)} numbers for {len(points)} points.")
    return batch
