import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abele
from abele.integrations import dynamo

pytestmark = pytest.mark.filterwarnings("error::abele.errors.EagerWarning")
long = pytest.mark.long


@pytest.fixture
def graphs(monkeypatch, one_thread):
    """Each graph that the backend compiles."""
    made = []

    class Noted(dynamo.CompiledGraph):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(self)

    monkeypatch.setattr(dynamo, "CompiledGraph", Noted)
    yield made
    torch.compiler.reset()


def calls(graphs):
    """How many were compiled, and how many eager."""
    reports = list(map(abele.explain, graphs))
    return sum(x.compiled_calls for x in reports), sum(x.eager_calls for x in reports)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.first, self.last = body, nn.Linear(4, 6), nn.Linear(6, 3)
        self.middle = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3))

    def forward(self, x):
        return self.body(self, x)


def plain(net, x):
    return net.last(net.middle(net.first(x)))


def train_both(body, rows, **options):
    """The results, gradients, weights and buffers of each update must be eager's."""
    eager = Net(body)
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend=dynamo.backend, **options)
    for seed, count in enumerate(rows):
        seen = []
        for net, call in (eager, eager), (ours, compiled):
            torch.manual_seed(seed)
            x = torch.randn(count, 4, requires_grad=True)
            net.zero_grad()
            (result := call(x)).square().mean().backward()
            torch.optim.SGD(net.parameters(), 0.1).step()
            seen.append((result, x.grad, [p.grad for p in net.parameters()], net.state_dict()))
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["abele"]
    assert EntryPoint("abele", value, "torch_dynamo_backends").load() is dynamo.backend


@long
def test_training_is_compiled_from_the_first_call(graphs):
    train_both(plain, [5] * 3)
    assert calls(graphs) == (3, 0)


@long
def test_the_default_setting_gives_native_code_at_once_and_for_a_second_shape(graphs, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    train_both(plain, [5, 5, 7, 7, 5])
    assert [[x.backend for x in abele.explain(g).variants] for g in graphs] == [["native"]] * 2
    train_both(plain, range(8, 14))
    assert [abele.explain(graph).captures for graph in graphs] == [1, 1]


@long
def test_graph_breaks_and_many_shapes(graphs, backend):
    def body(net, x):
        hidden = net.first(x)
        hidden = hidden.tanh() if x[0, 0] > 0 else hidden / x.shape[0]
        return net.last(hidden)

    train_both(body, [5] * 6 if backend == "native" else [5, 5, 5, 5, *[6, 7, 8] * 5])
    compiled, eager = calls(graphs)
    assert len(graphs) >= 3
    assert compiled > 2 * eager


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def custom(net, x):
    return net.last(Reversed.apply(net.first(x)))


def recomputed(net, x):
    return net.last(checkpoint(lambda x: net.first(x).tanh(), x, use_reentrant=False))


def viewing(net, x):
    hidden = net.first(x)
    torch._dynamo.graph_break()
    part, other = hidden[:, 1:].t(), hidden.cos()
    torch._dynamo.graph_break()
    return net.last(other) * part.sum(0)[:, None]


def switching_modes(net, x):
    with torch.no_grad():
        scale = net.first(x).abs().mean()
    with torch.autocast("cpu"):
        hidden = net.first(x)
    return net.last(hidden.float() * scale)


@long
@pytest.mark.parametrize("body", [custom, recomputed, viewing, switching_modes])
def test_what_dynamo_puts_in_a_graph_is_compiled(body, graphs):
    train_both(body, [5] * 4, options={"strict": True})
    assert all(abele.explain(graph).compiled_calls >= 3 for graph in graphs)
    assert graphs


@long
def test_a_whole_step_under_dynamo(graphs):
    def step(net, optimizer, x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    nets, x = [Net(plain)], torch.randn(5, 4)
    nets.append(copy.deepcopy(nets[0]))
    for net, call in zip(nets, (step, torch.compile(step, backend=dynamo.backend)), strict=True):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for _ in range(4):
            call(net, optimizer, x)
    torch.testing.assert_close(*(net.state_dict() for net in nets))
    assert not any("torch_private" in graph.name for graph in graphs)


@long
def test_an_operator_that_cannot_be_compiled_is_named(graphs):
    def body(net, x):
        return net.last(torch.cond(x.sum() > 0, torch.sin, torch.cos, (net.first(x),)))

    def run(**options):
        torch.compiler.reset()
        with torch.no_grad():
            return torch.compile(net, backend=dynamo.backend, **options)(x), net(x)

    net, x = Net(body), torch.randn(5, 4)
    with pytest.warns(abele.EagerWarning, match=r"test_dynamo.py:\d+ runs eagerly. It uses cond"):
        torch.testing.assert_close(*run())
    with pytest.raises(Exception, match=r"cannot be compiled\. It uses cond"):
        run(options={"strict": True})


@long
def test_bad_data_raises_eagers_error_and_the_model_goes_on(graphs):
    words = nn.Embedding(5, 2)
    compiled = torch.compile(lambda x: words(x), backend=dynamo.backend, mode="reduce-overhead")
    for _ in range(2):
        with pytest.raises(IndexError):
            compiled(torch.tensor([1, 5]))
        torch.testing.assert_close(compiled(torch.tensor([1, 4])), words.weight[[1, 4]])
    assert calls(graphs)[0] >= 1


@long
def test_an_unknown_option_is_an_error(graphs):
    with pytest.raises(Exception, match='one option, "strict"'):
        torch.compile(lambda x: x + 1, backend=dynamo.backend, options={"a": 1})(torch.ones(1))


@long
def test_dropout_inside_a_checkpoint_is_named(graphs):
    def body(net, x):
        return checkpoint(lambda x: net.middle[1:](net.first(x)), x, use_reentrant=False)

    with pytest.warns(abele.EagerWarning, match="dropout or another draw inside a checkpoint"):
        train_both(body, [5] * 2)
