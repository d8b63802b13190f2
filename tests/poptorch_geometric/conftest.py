import pytest
import torch
from torch_geometric.data import Data, HeteroData


@pytest.fixture
def graphs(seeded):
    """Twelve graphs of 3 to 6 nodes, each with one label."""
    return [
        Data(
            x=torch.randn(count, 4),
            edge_index=torch.randint(count, (2, 2 * count)),
            edge_attr=torch.randn(2 * count, 2),
            y=torch.randn(1),
            name=f"graph {number}",
        )
        for number, count in enumerate([3, 6, 4, 5] * 3)
    ]


@pytest.fixture
def typed_graphs(seeded):
    graphs = []
    for users, items in [(2, 5), (4, 3), (3, 4), (2, 2)]:
        graph = HeteroData()
        graph["user"].x, graph["item"].x = torch.randn(users, 4), torch.randn(items, 3)
        ends = [torch.randint(count, (6,)) for count in (users, items)]
        graph["user", "buys", "item"].edge_index = torch.stack(ends)
        graphs.append(graph)
    return graphs
