"""`replicaGrouping`, against a model for each group."""

import copy
import pickle

import pytest
import torch
from reference import options_for
from regressor import assert_equal
from torch import nn

import poptorch
from poptorch import CommGroupType, VariableRetrievalMode, optim

ONE = VariableRetrievalMode.OnePerGroup


class Sharded(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.w, self.shared = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return poptorch.identity_loss((x * self.w + self.shared) ** 2, "sum")


def check_training(kind, rows):
    model, x = Sharded(max(rows) + 1, 3), torch.randn(2, 2, 4, 3)
    eager = copy.deepcopy(model)
    oracle, optimizer = (
        torch.optim.SGD(eager.parameters(), 0.1, 0.5),
        optim.SGD(model.parameters(), 0.1, 0.5),
    )
    executor = poptorch.trainingModel(model, options_for(2, 2, 4), optimizer)
    executor.w.replicaGrouping(kind, 2, ONE)
    for _ in range(2):
        executor(x.view(-1, 3))
        optimizer.load_state_dict(optimizer.state_dict())
        executor.detachFromDevice()
        for part in x:
            oracle.zero_grad()
            (((part * eager.w[rows] + eager.shared) ** 2).sum() / 8).backward()
            oracle.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    velocity = optimizer.state_dict()["ipu_state"]["Accl1___w"]
    torch.testing.assert_close(velocity, oracle.state[eager.w]["momentum_buffer"])


def test_consecutive_groups_train_their_own_rows(backend):
    check_training(CommGroupType.Consecutive, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("kind", "rows"),
    [(CommGroupType.Orthogonal, [0, 1, 0, 1]), (CommGroupType.NoGrouping, [0, 1, 2, 3])],
)
def test_other_groups_do_too(kind, rows):
    check_training(kind, rows)


def test_every_replica_can_have_a_row():
    model = Sharded(4, 3)
    executor = poptorch.inferenceModel(model, options_for(replicas=4))
    executor.w.replicaGrouping(CommGroupType.Consecutive, 2, VariableRetrievalMode.AllReplicas)
    expected = ((model.w + model.shared) ** 2).sum(1)
    torch.testing.assert_close(executor(torch.ones(4, 3)), expected.detach())


@pytest.mark.parametrize(
    ("shape", "shards", "text"),
    [((), 2, "Scalars cannot"), ((2, 3), 3, "must divide"), ((3, 3), 2, "count the 2 groups")],
)
def test_a_grouping_that_does_not_fit(shape, shards, text):
    executor = poptorch.trainingModel(Sharded(*shape), options_for(replicas=4))
    with pytest.raises(poptorch.Error, match=text):
        executor.w.replicaGrouping(CommGroupType.Consecutive, shards, ONE)


def test_the_parameter_stays_an_ordinary_one():
    model = Sharded(3)
    executor = poptorch.trainingModel(model)
    model.w.note = "kept"
    assert executor.w is model.w
    executor(torch.ones(1, 3))
    saved = pickle.dumps(model.w)
    assert b"poptorch" not in saved
    assert vars(pickle.loads(saved)) == {"note": "kept"}
    assert_equal(pickle.loads(saved), model.w)
    with pytest.raises(poptorch.Error, match="not compiled yet"):
        executor.w.replicaGrouping(CommGroupType.NoGrouping, 0, ONE)


def test_a_parameter_of_a_layer_is_grouped_by_name():
    model = nn.Sequential(nn.PReLU())
    model[0].weight = nn.Parameter(torch.tensor([[2.0], [3.0]]))
    executor = poptorch.inferenceModel(model, options_for(1, 1, 4))
    executor.per_replica_params["0.weight"] = (CommGroupType.Orthogonal, 2, ONE)
    for each in (copy.deepcopy(executor), executor):
        assert each(-torch.ones(4)).tolist() == [-2, -3, -2, -3]
