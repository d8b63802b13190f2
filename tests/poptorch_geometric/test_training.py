"""Graphs as the arguments of executors and of `abele.compile`."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

import abele
import poptorch
from poptorch_geometric import FixedSizeDataLoader, PyGArgsParser, TrainingStepper, pyg_dataloader


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = gnn.GraphConv(4, 6), nn.Linear(6, 1)

    def forward(self, batch):
        nodes = self.conv(batch.x, batch.edge_index).tanh()
        out = self.out(gnn.global_add_pool(nodes, batch.batch, batch.num_graphs)).squeeze(1)
        return out, nn.functional.mse_loss(out * batch.graphs_mask, batch.y)


def stepper_of(model):
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch)[1]
        loss.backward()
        optimizer.step()
        return loss.item()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return step


def test_an_executor_trains_on_joined_batches_as_eager_does_on_each(graphs, backend):
    twin = copy.deepcopy(model := Network())
    options = poptorch.Options().deviceIterations(3).outputMode(poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.01))
    losses = [trainer(batch)[1] for batch in FixedSizeDataLoader(graphs, 3, options=options)]
    expected = list(map(stepper_of(twin), pyg_dataloader.FixedSizeDataLoader(graphs, 3)))
    assert torch.cat(losses).tolist() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_compiled_step_takes_batches_of_graphs(graphs, backend):
    twin = copy.deepcopy(model := Network())
    step = abele.compile(stepper_of(model), strict=True)
    batches = list(pyg_dataloader.FixedSizeDataLoader(graphs, 3))
    runs = []
    expected = list(map(stepper_of(twin), batches))
    losses = [step(batch) for batch in batches[:-1]]
    sys.setprofile(lambda frame, *_: runs.append(frame.f_code))
    try:
        losses.append(step(batches[-1]))
    finally:
        sys.setprofile(None)
    assert Network.forward.__code__ not in runs
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_manuals_code_runs(caplog):
    page = (Path(__file__).parents[2] / "docs/geometric.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert 0 < names["loss"] < 5
    assert caplog.messages == []


class Doubler(nn.Module):
    def forward(self, graph):
        for store in graph.node_stores:
            store.twice = store.x * 2
        return graph


def test_a_model_can_return_its_graph_with_new_fields(graphs, typed_graphs):
    result = poptorch.inferenceModel(Doubler())(graphs[0])
    assert torch.equal(result.twice, graphs[0].x * 2)
    assert result.name == "graph 0" and "twice" not in graphs[0]
    batch = Batch.from_data_list(typed_graphs)
    result = poptorch.inferenceModel(Doubler())(batch)
    assert torch.equal(result["item"].twice, batch["item"].x * 2)
    assert result.num_graphs == 4


def test_a_graph_with_other_fields_is_refused():
    executor = poptorch.inferenceModel(Doubler())
    executor(Data(x=torch.ones(2, 1), a=torch.ones(2)))
    with pytest.raises(poptorch.Error, match="Keys mismatch for graph"):
        executor(Data(x=torch.ones(2, 1), b=torch.ones(2)))


def test_a_changed_number_in_a_graph_gives_one_warning(caplog):
    executor = poptorch.inferenceModel(Doubler())
    for scale, warnings in [(1, 0), (1, 0), (2, 1), (3, 1)]:
        assert executor(Data(x=torch.ones(2, 1), scale=scale)).scale == 1
        assert caplog.text.count("graph[scale] has changed") == warnings


def test_a_users_parser_of_graphs_is_kept():
    class Parser(PyGArgsParser):
        def reconstruct(self, original_structure, tensor_iterator):
            return super().reconstruct(original_structure, tensor_iterator).update({"own": "yes"})

    poptorch.registerCustomArgParser(Data, Parser())
    try:
        assert poptorch.inferenceModel(Doubler())(Data(x=torch.ones(2, 1))).own == "yes"
    finally:
        poptorch.registerCustomArgParser(Data, PyGArgsParser())


@pytest.mark.long
def test_pyg_is_imported_only_by_programs_that_use_it():
    program = """if True:
        import sys, torch, abele, poptorch
        x = torch.ones(2, 1)
        poptorch.inferenceModel(torch.nn.Linear(1, 1))(x)
        list(poptorch.DataLoader(poptorch.Options(), x, batch_sampler=[[0], [1]]))
        assert not [name for name in sys.modules if "torch_geometric" in name]

        from torch_geometric.data import Data
        class Model(torch.nn.Module):
            def forward(self, graph):
                return graph.x + 1
        executor = poptorch.inferenceModel(Model())
        print([executor(Data(x=x * n)).sum().item() for n in (1, 2)])
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[4.0, 6.0]\n", done.stderr


class Parting(nn.Linear):
    """Its compiled copy errs in one way."""

    def __init__(self, fault=None):
        super().__init__(3, 2)
        self.fault = fault

    def forward(self, x):
        fault = self.fault if poptorch.isRunningOnIpu() else None
        out = super().forward(x)
        loss = out.square().mean()
        if fault == "parameter":  # The same value, with the opposite gradient.
            loss = 2 * loss.detach() - loss
        loss = poptorch.identity_loss(loss + 0.001 * (fault == "loss"), "sum")
        return out + 0.001 * (fault == "output"), loss


def test_the_stepper_trains_both_copies(graphs):
    before = copy.deepcopy(model := Network())
    stepper = TrainingStepper(model)
    batch = next(iter(FixedSizeDataLoader(graphs, 3)))
    stepper.run(3, (batch,))
    stepper.run_inference((batch,))
    for trained in (stepper.cpu_model, stepper.ipu_model):
        assert (trained.out.weight - before.out.weight).abs().min() > 0.001


@pytest.mark.parametrize("fault", ["output", "loss", "parameter"])
def test_the_stepper_fails_when_its_copies_differ(fault):
    with pytest.raises(AssertionError, match=f"The {fault} .* differs"):
        TrainingStepper(Parting(fault)).run(1, (torch.randn(4, 3),))


def test_the_stepper_fails_when_inference_differs():
    with pytest.raises(AssertionError, match="The output differs"):
        TrainingStepper(Parting("output")).run_inference((torch.randn(4, 3),))


def test_the_stepper_allows_nan_only_in_a_weight_that_began_so():
    model = Parting()
    model.unused = nn.Parameter(torch.full((2,), torch.nan))
    stepper = TrainingStepper(model)
    stepper.run(2, (torch.randn(4, 3),))
    for each in (stepper.cpu_model, stepper.ipu_model):
        each.bias.data.fill_(torch.nan)
    with pytest.raises(AssertionError, match="The parameter bias differs"):
        stepper.check_parameters()
