"""Collectives: ops that combine a tensor across replicas."""

import torch
from torch import Tensor

from abele.capture.context import step_context
from abele.functional import collectives
from abele.onnx.ops.common import choice, padded
from abele.onnx.registry import Ints, graphcore_op

_REDUCTIONS: dict[str, collectives.Reduction] = {
    "Add": "sum",
    "SquareAdd": "sum",
    "Mean": "mean",
    "Mul": "prod",
    "Min": "min",
    "Max": "max",
    "LogicalAnd": "and",
    "LogicalOr": "or",
}
_ALL, _CONSECUTIVE, _ORTHOGONAL, _UNGROUPED = range(4)


@graphcore_op("ReplicatedAllReduce", is_collective=True)
def all_reduce(
    x: Tensor, *, collective_operator: str = "Add", collective_comm_group: Ints = ()
) -> Tensor:
    groups = _groups(collective_comm_group)
    if collective_operator == "Local":
        return x
    how = choice(_REDUCTIONS, collective_operator, "operator")
    x = x * x if collective_operator == "SquareAdd" else x
    return collectives.all_reduce(x, how, groups)


@graphcore_op("ReplicatedReduceScatter", is_collective=True)
def reduce_scatter(
    x: Tensor, *, collective_operator: str = "Add", collective_comm_group: Ints = ()
) -> Tensor:
    groups = _groups(collective_comm_group)
    if collective_operator == "Local":
        order = {replica: at for group in groups for at, replica in enumerate(group)}
        places = torch.tensor([order[replica] for replica in sorted(order)], dtype=torch.int64)
        shares = padded(x.flatten(), [0], [-x.numel() % len(groups[0])]).view(len(groups[0]), -1)
        return shares.index_select(0, places.index_select(0, collectives.replica_index()))[0]
    x = x * x if collective_operator == "SquareAdd" else x
    return collectives.reduce_scatter(
        x, choice(_REDUCTIONS, collective_operator, "operator"), groups
    )


def _groups(comm_group: Ints) -> list[range]:
    """The groups that PopART describes by a type and a size."""
    if step_context() is None:
        return [range(1)]
    replicas = collectives.replica_count()
    kind, size = comm_group or (_ALL, 0)
    size = choice(
        {_ALL: replicas, _CONSECUTIVE: size, _ORTHOGONAL: size, _UNGROUPED: 1}, kind, "group type"
    )
    if size < 1 or replicas % size:
        raise ValueError(f"cannot divide {replicas} replicas into groups of {size}")
    if kind == _ORTHOGONAL:
        return [range(first, replicas, replicas // size) for first in range(replicas // size)]
    return [range(first, first + size) for first in range(0, replicas, size)]
