import pytest
import torch
from onnx_support import one_node, run_replicated

from abele.onnx import ModelError

CONSECUTIVE, ORTHOGONAL, UNGROUPED = 1, 2, 3


def run(op, x, operator="Add", group=(0, 0)):
    attributes = {"collectiveOperator": operator, "__collectiveCommGroup": group}
    model, _ = one_node(op, [x[0]], domain="ai.graphcore", **attributes)
    return run_replicated(model, {"x0": x}, len(x))[0].tolist()


@pytest.mark.parametrize(
    ("operator", "group", "expected"),
    [
        ("Add", (0, 0), [10] * 4),
        ("SquareAdd", (CONSECUTIVE, 2), [5, 5, 25, 25]),
        ("Mul", (ORTHOGONAL, 2), [3, 8, 3, 8]),
        ("Add", (UNGROUPED, 0), [1, 2, 3, 4]),
        ("Local", (0, 0), [1, 2, 3, 4]),
    ],
)
def test_all_reduce(operator, group, expected):
    assert run("ReplicatedAllReduce", torch.arange(1.0, 5), operator, group) == expected


@pytest.mark.parametrize(
    ("operator", "expected"), [("Add", [[3, 5], [7, 0]]), ("Local", [[0, 1], [5, 0]])]
)
def test_reduce_scatter(operator, expected):
    assert run("ReplicatedReduceScatter", torch.arange(6.0).view(2, 3), operator) == expected


def test_groups_must_divide_the_replicas():
    with pytest.raises(ModelError, match="cannot divide 4 replicas into groups of 3"):
        run("ReplicatedAllReduce", torch.ones(4), group=(CONSECUTIVE, 3))
