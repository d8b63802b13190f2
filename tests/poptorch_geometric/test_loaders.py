import pickle

import pytest
import torch
from torch.utils.data import RandomSampler
from torch_geometric.data import Batch, Data
from torch_geometric.loader import ClusterData
from torch_geometric.sampler import BaseSampler, SamplerOutput

import poptorch
from poptorch_geometric import (
    FixedSizeDataLoader,
    FixedSizeOptions,
    FixedSizeStrategy,
    OverSizeStrategy,
    pyg_dataloader,
)
from poptorch_geometric.cluster_loader import FixedSizeClusterLoader
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.dataloader import DataLoader
from poptorch_geometric.neighbor_loader import FixedSizeNeighborLoader
from poptorch_geometric.stream_packing_sampler import StreamPackingSampler

BUYS = ("user", "buys", "item")


def test_padding_follows_the_real_graphs_and_reaches_none_of_their_nodes(graphs):
    sizes = FixedSizeOptions(15, 25, 4, node_pad_value=7, edge_pad_value=8, graph_pad_value=9)
    batch = FixedSizeCollater(sizes, add_masks_to_batch=True)(graphs[:2])
    real = Batch.from_data_list(graphs[:2])
    assert (batch.num_nodes, batch.num_edges, batch.num_graphs) == (15, 25, 4)
    assert torch.equal(batch.x[batch.nodes_mask], real.x)
    assert torch.equal(batch.edge_index[:, batch.edges_mask], real.edge_index)
    assert torch.equal(batch.y[batch.graphs_mask], real.y)
    assert batch.batch[9:].tolist() == [2, 2, 2, 3, 3, 3]
    assert not batch.nodes_mask[batch.edge_index[:, 18:]].any()
    fills = batch.x[9:], batch.edge_attr[18:], batch.y[2:]
    assert [fill.unique().tolist() for fill in fills] == [[7], [8], [9]]


def test_labels_of_nodes_are_padded_like_nodes(graphs):
    for graph in graphs:
        graph.y = torch.ones(graph.num_nodes)
    assert (
        FixedSizeCollater(FixedSizeOptions(12, 20, 3))(graphs[:2]).y.tolist() == [1] * 9 + [0] * 3
    )


def test_each_type_is_padded_to_its_own_size(typed_graphs):
    sizes = FixedSizeOptions.from_dataset(typed_graphs, 3)
    assert (sizes.num_nodes, sizes.num_edges) == ({"user": 9, "item": 11}, {BUYS: 13})
    batches = list(pyg_dataloader.FixedSizeDataLoader(typed_graphs, 3, fixed_size_options=sizes))
    assert len(batches) == 2
    for batch in batches:
        assert (len(batch["user"].x), len(batch["item"].x)) == (9, 11)
        users, items = batch[BUYS].edge_index
        assert torch.equal(batch["user"].nodes_mask[users], batch[BUYS].edges_mask)
        assert torch.equal(batch["item"].nodes_mask[items], batch[BUYS].edges_mask)


@pytest.mark.parametrize(("nodes", "edges", "what"), [(8, 30, "nodes"), (30, 17, "edges")])
def test_a_batch_that_is_too_large_is_an_error(graphs, nodes, edges, what):
    with pytest.raises(RuntimeError, match=f"Raise num_{what}"):
        FixedSizeCollater(FixedSizeOptions(nodes, edges, 3))(graphs[:2])


def test_trimmed_edges_still_join_their_own_nodes():
    edges = torch.cartesian_prod(torch.arange(8), torch.arange(8))
    graph = Data(x=torch.arange(8).unsqueeze(1), edge_index=edges.T, edge_attr=edges)
    batch = FixedSizeCollater(FixedSizeOptions(6, 10), True, True, True)([graph])
    assert (int(batch.nodes_mask.sum()), int(batch.edges_mask.sum())) == (5, 10)
    assert torch.equal(batch.x[batch.edge_index.T, 0], batch.edge_attr)
    assert (graph.num_nodes, graph.num_edges) == (8, 64)


def test_graphs_that_do_not_fit_can_be_skipped(graphs):
    sizes, skip = FixedSizeOptions(6, 20, 3), OverSizeStrategy.Skip
    loader = FixedSizeDataLoader(graphs[:4], 3, fixed_size_options=sizes, over_size_strategy=skip)
    assert [int(batch.nodes_mask.sum()) for batch in loader] == [3, 4]


def test_batch_size_must_be_the_number_of_graphs(graphs):
    with pytest.raises(ValueError, match="both count the padding graph"):
        FixedSizeDataLoader(graphs, 3, fixed_size_options=FixedSizeOptions(30, 60, 4))


def test_micro_batches_are_joined_along_the_first_dimension(graphs):
    alone = list(FixedSizeDataLoader(graphs, 3))
    batch, _ = FixedSizeDataLoader(graphs, 3, options=poptorch.Options().deviceIterations(3))
    for each in (batch, pickle.loads(pickle.dumps(batch))):
        assert (each.num_nodes, each.num_edges, each.num_graphs) == (13, 25, 3)
        for key in ("x", "edge_index", "batch", "y", "graphs_mask"):
            assert torch.equal(each[key], torch.cat([part[key] for part in alone[:3]]))


def test_unlike_micro_batches_are_an_error(graphs):
    with pytest.raises(RuntimeError, match="Use FixedSizeDataLoader"):
        list(DataLoader(graphs, options=poptorch.Options().deviceIterations(2)))


def test_packing_keeps_a_node_for_each_unused_slot(graphs):
    assert list(StreamPackingSampler(graphs[:4], 3, 10)) == [[0, 1], [2, 3]]
    assert list(StreamPackingSampler(graphs[:4], 3, 9)) == [[0], [1], [2], [3]]
    assert list(StreamPackingSampler(graphs[:4], 3, 7, allow_skip_data=True)) == [[0], [2], [3]]
    with pytest.raises(RuntimeError, match="Graph 1 has 6 nodes"):
        list(StreamPackingSampler(graphs, 3, 7))
    with pytest.raises(NotImplementedError):
        len(StreamPackingSampler(graphs, 3, base_sampler=RandomSampler(graphs)))


def test_a_packing_loader_gives_each_graph_once(graphs):
    sizes = FixedSizeOptions(16, 32, 5)
    loader = FixedSizeDataLoader(graphs, 5, True, sizes, FixedSizeStrategy.StreamPack)
    labels = torch.cat([batch.y[batch.graphs_mask] for batch in loader])
    assert sorted(labels.tolist()) == sorted(graph.y.item() for graph in graphs)


def ring(count):
    nodes = torch.arange(count)
    return Data(x=nodes.unsqueeze(1) + 1, y=nodes, edge_index=torch.stack([nodes, nodes.roll(-1)]))


def test_clusters_are_padded_with_the_edges_between_them(monkeypatch):
    monkeypatch.setattr(ClusterData, "_metis", lambda _, edges, count: torch.arange(count) // 2)
    options = poptorch.Options().deviceIterations(2)
    clusters = ClusterData(ring(8), 4, log=False)
    (batch,) = FixedSizeClusterLoader(clusters, FixedSizeOptions(6, 5), 2, options=options)
    assert batch.x.flatten().tolist() == [1, 2, 3, 4, 0, 0, 5, 6, 7, 8, 0, 0]
    assert batch.edge_index.tolist() == [[0, 1, 2, 4, 4], [1, 2, 3, 4, 4]] * 2
    assert batch.edges_mask.tolist() == [True, True, True, False, False] * 2


class Predecessors(BaseSampler):
    """Samples a ring of 8 nodes. PyG's own sampler needs a compiled extension."""

    sample_from_edges = None

    def sample_from_nodes(self, index):
        seeds, places = index.node, torch.arange(len(index.node))
        nodes, notes = torch.cat([seeds, (seeds - 1) % 8]), (index.input_id, None)
        return SamplerOutput(nodes, places + len(seeds), places, (seeds - 1) % 8, metadata=notes)


def test_a_neighbourhood_keeps_its_seeds_first_when_it_is_trimmed():
    loader = FixedSizeNeighborLoader(
        ring(8),
        [1],
        torch.tensor([1, 3, 5, 7]),
        batch_size=2,
        fixed_size_options=FixedSizeOptions(4, 3),
        neighbor_sampler=Predecessors(),
    )
    for batch, seeds in zip(loader, [[1, 3], [5, 7]], strict=True):
        assert batch.y[: batch.batch_size].tolist() == seeds
        assert batch.nodes_mask.tolist() == [True, True, True, False]
        source, target = batch.y[batch.edge_index[:, batch.edges_mask]]
        assert (target - source).tolist() == [1]
