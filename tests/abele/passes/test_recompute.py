import pytest
import torch
from stepping import compiled, nodes_of, run, session_for
from torch.nn import functional

from abele.capture import checkpoint, rewrite
from abele.functional import collectives
from abele.ir.graph import calls, tensors_of, value
from abele.ops.printing import Style, printed

aten = torch.ops.aten


def network(marked, depth=6, extra=lambda x: x):
    def forward(x, w):
        shared = x.cos()
        for _ in range(depth):
            hidden = functional.dropout(functional.gelu(functional.layer_norm(x, (8,)) @ w))
            x = x + (extra(hidden).tanh() @ w.t()).sigmoid() * shared
            if marked:
                checkpoint()
        return x

    return forward


def peak(session):
    """The most elements that are alive at once, if nodes run in order."""
    nodes = nodes_of(session)
    last_user = {source: node for node in nodes for source in node.all_input_nodes}
    alive, most = set(), 0
    for node in nodes:
        alive.add(node)
        most = max(most, sum(x.numel() for x in tensors_of([value(each) for each in alive])))
        alive -= {source for source in node.all_input_nodes if last_user[source] is node}
    return most


def count(graph, target):
    return sum(node.target is target for node in calls(graph))


@pytest.fixture
def arguments():
    return torch.randn(64, 8), torch.randn(8, 8)


def test_gradients_are_unchanged_dropout_included(backend, arguments):
    plain, marked = (compiled(network(m, 2), *arguments, gradients=True) for m in (False, True))
    torch.testing.assert_close(marked, plain)


def test_memory_falls_and_each_stretch_runs_at_most_twice(arguments):
    plain, marked = (session_for(network(m, 12), *arguments, gradients=True) for m in (False, True))
    assert peak(marked) < 0.35 * peak(plain)
    assert count(marked.step.program.segments[0].graph, aten.tanh.default) == 2 * 12


def test_a_later_rewrite_does_not_merge_the_copies(arguments):
    graph = session_for(network(True), *arguments, gradients=True).step.program.segments[0].graph
    rules = {aten.tanh.default: lambda x: 2 * (2 * x).sigmoid() - 1}
    assert count(rewrite(graph, rules), aten.sigmoid.default) == 4 * 6


def test_inference_is_left_alone(arguments):
    plain, marked = (session_for(network(m), *arguments) for m in (False, True))
    assert len(nodes_of(marked)) == len(nodes_of(plain))


def test_prints_and_collectives_happen_once(arguments, capsys):
    x, w = (torch.stack([each, each * 2]) for each in arguments)
    results = []
    for marked in (False, True):
        function = network(marked, 2, lambda x: collectives.all_reduce(printed(x, "h", Style())))
        session = session_for(function, *arguments, gradients=True, replicas=2)
        results.append((run(session, x, w), len(session.step.program.segments)))
        assert capsys.readouterr().err.count("h: ") == 2 * 2
    torch.testing.assert_close(*results)
