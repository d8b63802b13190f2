"""What replaces PyG's searches and layers while a model compiles."""

import sys
import types

import pytest
import torch
import torch_geometric
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.nn import radius_graph

import poptorch
from poptorch_geometric import TrainingStepper, ops


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class WithLoss(Function):
    def forward(self, *args):
        out = self.function(*args)
        return out, poptorch.identity_loss(out.sin(), "mean")


def compiled(function, *args):
    return poptorch.inferenceModel(Function(function))(*args)


def nearest_pairs(points, batch, count, within):
    """Each point's neighbours as (neighbour, point), by a plain sort."""
    pairs = []
    for at, point in enumerate(points):
        others = [n for n in range(len(points)) if n != at and batch[n] == batch[at]]
        ranked = sorted((float(point.dist(points[n])), n) for n in others)
        found = [[n, at] for distance, n in ranked if distance < within][:count]
        pairs += found + [[-1, -1]] * (count - len(found))
    return pairs


def test_searches_give_a_fixed_number_of_columns(backend):
    points, batch = torch.randint(3, (10, 2)).float(), torch.tensor([0] * 7 + [1] * 3)

    def search(points, batch):  # One is found through its module, and one was imported by name.
        return gnn.knn_graph(points, 3, batch), radius_graph(points, 1.5, batch, False, 4)

    nearest, within = compiled(search, points, batch)
    assert nearest.T.tolist() == nearest_pairs(points, batch, 3, torch.inf)
    assert within.T.tolist() == nearest_pairs(points, batch, 4, 1.5)


def test_interpolation_weighs_by_inverse_squared_distance():
    values, places = torch.tensor([[10.0], [20.0], [99.0]]), torch.tensor([[0.0], [3.0], [9.0]])
    wanted = torch.tensor([[1.0], [3.0]])
    result = compiled(lambda *args: gnn.knn_interpolate(*args, k=2), values, places, wanted)
    assert result.flatten().tolist() == pytest.approx([12, 20])


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_missing_neighbours_send_no_message(aggr):
    layer, points = gnn.SimpleConv(aggr), torch.randn(8, 2)
    edges = ops.radius_graph(points, 1.2, max_num_neighbors=4)
    assert (edges == -1).any() and (edges != -1).any()
    result = compiled(lambda x: layer(x, radius_graph(x, 1.2, max_num_neighbors=4)), points)
    torch.testing.assert_close(result, layer(points, edges[:, edges[0] != -1]))


LAYERS = {
    "ClusterGCNConv": lambda: gnn.ClusterGCNConv(4, 3, diag_lambda=0.5),
    "MFConv": lambda: gnn.MFConv(4, 3, max_degree=2),
    "SAGEConv": lambda: gnn.SAGEConv(4, 3),
    "GCNConv": lambda: gnn.GCNConv(4, 3, add_self_loops=False),
    "GATConv": lambda: gnn.GATConv(4, 3, add_self_loops=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_it_does_eagerly(name, graphs):
    edges = torch.cat([graphs[1].edge_index, torch.tensor([[2], [2]])], 1)
    stepper = TrainingStepper(
        WithLoss(LAYERS[name]()), 0.1, poptorch.optim.SGD, enable_fp_exception=False
    )
    stepper.run(2, (graphs[1].x, edges))


def test_hetero_linear_trains_as_it_does_eagerly():
    stepper = TrainingStepper(WithLoss(gnn.HeteroLinear(4, 3, 3)), 0.1, poptorch.optim.SGD)
    stepper.run(2, (torch.randn(6, 4), torch.tensor([2, 0, 1, 0, 2, 2])))


def test_replacements_are_undone_after_an_error():
    def replaced():
        return gnn.knn, radius_graph, gnn.MFConv.forward, gnn.MessagePassing.aggregate

    before = replaced()
    with pytest.raises(ValueError, match="Dynamic shapes disabled"):
        compiled(gnn.SumAggregation(), torch.ones(3, 2), torch.tensor([0, 0, 1]))
    assert replaced() == before
    assert not torch_geometric.is_experimental_mode_enabled("disable_dynamic_shapes")


def test_splines_do_not_run_their_torchscript(monkeypatch):
    library = types.ModuleType("torch_spline_conv")
    library.spline_basis = original = lambda *_: pytest.fail("It would read the tensors' memory.")
    monkeypatch.setitem(sys.modules, library.__name__, library)
    arguments = torch.tensor([[0.125]]), torch.tensor([3]), torch.ones(1, dtype=torch.uint8)
    basis, places = compiled(lambda *args: library.spline_basis(*args, 1), *arguments)
    assert (basis.tolist(), places.tolist()) == ([[0.75, 0.25]], [[0, 1]])
    assert library.spline_basis is original
