"""Patterns whose cost in a compiler can be far above their cost in eager PyTorch."""

import argparse
import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from arena import Call, compete, describe_machine, print_table
from torch import Tensor, nn
from torch.nn import functional as F

import abele
import poptorch

NODES, FEATURES, EDGES = 2708, 1433, 10_556
Case = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def trained(loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer) -> Callable[..., Tensor]:
    def step(*args: Tensor) -> Tensor:
        optimizer.zero_grad()
        result = loss(*args)
        result.backward()
        optimizer.step()
        return result.detach()

    return step


def row_of_a_bank() -> Case:
    bank = torch.zeros(100_000, 256)

    def step(row: Tensor, place: Tensor) -> Tensor:
        return bank.index_copy_(0, place, row)[:8].sum()

    return step, (torch.ones(1, 256), torch.tensor([3]))


def filled_in_a_loop() -> Case:
    weight = torch.eye(128)

    def step(x: Tensor) -> Tensor:
        out, h = torch.zeros_like(x), x[:, 0]
        for t in range(x.shape[1]):
            out[:, t] = h = torch.tanh(h @ weight + x[:, t])
        return out[:, -1] + out.mean(1)

    return step, (torch.randn(32, 200, 128),)


def unrolled_gru() -> Case:
    cell = nn.GRUCell(64, 64)

    def loss(x: Tensor) -> Tensor:
        h, outputs = None, []
        for t in range(x.shape[1]):
            outputs.append(h := cell(x[:, t], h))
        return torch.stack(outputs, 1).square().mean()

    return trained(loss, torch.optim.SGD(cell.parameters(), 0.1)), (torch.randn(16, 300, 64),)


def table(kind: type[nn.Module], optimizer: type[torch.optim.Optimizer]) -> Case:
    rows = kind(1_000_000, 32, sparse=True)
    step = trained(lambda ids: rows(ids).square().mean(), optimizer(rows.parameters(), 0.1))
    return step, (torch.randint(1_000_000, (64, 8)),)


def summed(messages: Tensor, target: Tensor) -> Tensor:
    index = target.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    return messages.new_zeros(NODES, *messages.shape[1:]).scatter_add_(0, index, messages)


def graph() -> tuple[Tensor, ...]:
    return torch.randn(NODES, FEATURES), *torch.randint(NODES, (2, EDGES))


def gather_and_scatter() -> Case:
    return lambda x, source, target: summed(x[source], target), graph()


class GCN(nn.Linear):
    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        scale = summed(torch.ones(EDGES), target).clamp(min=1).rsqrt()
        weights = (scale[source] * scale[target]).view(-1, 1)
        return summed(weights * F.linear(x, self.weight)[source], target) + self.bias


class SAGE(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.neighbours = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        counts = summed(torch.ones(EDGES), target).clamp(min=1).view(-1, 1)
        return super().forward(x) + self.neighbours(summed(x[source], target) / counts)


class GAT(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.attention = nn.Parameter(torch.randn(2, max(outputs // 8, 1), min(outputs, 8)) / 3)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = F.linear(x, self.weight).view(NODES, *self.attention.shape[1:])
        sending, receiving = ((x * each).sum(-1) for each in self.attention)
        scores = F.leaky_relu(sending[source] + receiving[target], 0.2).exp()
        shares = scores / summed(scores, target)[target]
        return summed(shares.unsqueeze(-1) * x[source], target).flatten(1) + self.bias


def network(layer: type[nn.Linear]) -> Case:
    first, second, labels = layer(FEATURES, 64), layer(64, 7), torch.randint(7, (NODES,))

    def loss(x: Tensor, *edges: Tensor) -> Tensor:
        return F.cross_entropy(second(first(x, *edges).relu(), *edges), labels)

    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 1e-4)
    return trained(loss, optimizer), graph()


class Lookup(nn.Embedding):
    def __init__(self) -> None:
        super().__init__(1_000_000, 32, sparse=True)
        self.args = (torch.randint(1_000_000, (64, 8)),)

    def forward(self, ids: Tensor) -> Tensor:
        return poptorch.identity_loss(super().forward(ids).square(), "mean")


class Looping(nn.Linear):
    def __init__(self) -> None:
        super().__init__(32, 32)
        self.args = (torch.randn(16, 32),)

    def forward(self, x: Tensor) -> Tensor:
        (y,) = poptorch.for_loop(100, self.trip, [x])
        return poptorch.identity_loss(y.square(), "mean")

    def trip(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return poptorch.cond(y.sum() > 0, torch.tanh, [y], torch.sin, [y])[0]


MODELS = {"table": Lookup, "loop": Looping}
"""These are trained by `poptorch`, and the cases by `abele.compile`."""
CASES = {
    "row": row_of_a_bank,
    "fill": filled_in_a_loop,
    "gru": unrolled_gru,
    "sparse-sgd": partial(table, nn.Embedding, torch.optim.SGD),
    "sparse-adagrad": partial(table, nn.Embedding, torch.optim.Adagrad),
    "sparse-adam": partial(table, nn.Embedding, torch.optim.SparseAdam),
    "sparse-bag": partial(table, nn.EmbeddingBag, torch.optim.SGD),
    "scatter": gather_and_scatter,
    **{layer.__name__.lower(): partial(network, layer) for layer in (GCN, SAGE, GAT)},
}


def prepared(name: str, compiled: bool) -> Case:
    if name in CASES:
        step, args = CASES[name]()
        return abele.compile(step, strict=True) if compiled else step, args
    model = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if compiled:
        return poptorch.trainingModel(model, optimizer=optimizer), model.args
    return trained(model, optimizer), model.args


def contender(name: str, compiled: bool) -> Call:
    """The first call makes enough calls to be running native code."""
    os.environ["ABELE_BACKEND"] = "native"
    torch.manual_seed(0)
    step, args = prepared(name, compiled)
    counts = iter([5])
    return lambda: [step(*args) for _ in range(next(counts, 1))][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES | MODELS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine())
    rows = [["Case", "Eager", "Abele", "Speed-up", "Seconds to compile"]]
    for name in options.names or CASES | MODELS:
        entries = {key: partial(contender, name, key == "abele") for key in ("eager", "abele")}
        eager, ours = compete(entries, options.rounds, 0.2).values()
        np.testing.assert_allclose(ours.first_value, eager.first_value, rtol=1e-3, atol=1e-4)
        times = [f"{result.seconds * 1e3:,.3f}" for result in (eager, ours)]
        gain = f"{eager.seconds / ours.seconds:.1f}x"
        rows.append([name, *times, gain, f"{ours.first_seconds:.1f}"])
    print_table("Milliseconds per call", rows)


if __name__ == "__main__":
    main()
