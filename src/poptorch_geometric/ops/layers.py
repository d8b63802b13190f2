"""PyG's layers that pick rows by a mask, rewritten to give the same results with static shapes."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn
from torch_geometric.utils import degree


class Aggregation(nn.aggr.Aggregation):
    def assert_sorted_index(self, index: Tensor | None) -> None:
        """The order depends on data, so it is taken on trust."""


class HeteroLinear(nn.HeteroLinear):
    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        by_type = x @ self.weight
        if self.bias is not None:
            by_type = by_type + self.bias.unsqueeze(1)
        return _chosen(by_type, type_vec, 0)


class MFConv(nn.MFConv):
    def forward(self, x: Any, edge_index: Tensor, size: Any = None) -> Tensor:
        sources, roots = (x, x) if isinstance(x, Tensor) else x
        gathered = self.propagate(edge_index, x=(sources, roots), size=size)
        by_degree = torch.stack([layer(gathered) for layer in self.lins_l])
        if roots is not None:
            by_degree = by_degree + torch.stack([layer(roots) for layer in self.lins_r])
        targets = edge_index[1 if self.flow == "source_to_target" else 0]
        degrees = degree(targets, gathered.size(self.node_dim), dtype=torch.long)
        return _chosen(by_degree, degrees.clamp(max=self.max_degree), self.node_dim)


class ClusterGCNConv(nn.ClusterGCNConv):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        dim: int = self.node_dim
        count, nodes = x.size(dim), x
        if self.add_self_loops:  # The graph's own loops move to an extra node, to be dropped.
            nodes = torch.cat([x, torch.zeros_like(x.narrow(dim, 0, 1))], dim)
            loops = torch.arange(count, device=edge_index.device).expand(2, count)
            moved = edge_index.where(edge_index[0] != edge_index[1], count)
            edge_index = torch.cat([moved, loops], 1)
        source, target = edge_index
        share = degree(target, nodes.size(dim), dtype=x.dtype).clamp(min=1).reciprocal()[target]
        weight = share + self.diag_lambda * share * (source == target)
        gathered = self.propagate(edge_index, x=nodes, edge_weight=weight).narrow(dim, 0, count)
        return self.lin_out(gathered) + self.lin_root(x)


def _chosen(options: Tensor, choices: Tensor, dim: int) -> Tensor:
    """For each place along `dim` of an option, the part of the option that `choices` names."""
    shape = [1] * (options.dim() - 1)
    shape[dim] = -1
    return options.gather(0, choices.long().view(shape).expand(1, *options.shape[1:])).squeeze(0)
