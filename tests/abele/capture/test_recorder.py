import functools

import pytest
import torch
from stepping import assert_like_eager, session_for

from abele.capture import constant_value, current, rewrite, scope, trace
from abele.errors import CaptureError
from abele.ir.graph import calls

aten = torch.ops.aten


def targets(graph):
    return [node.target for node in calls(graph)]


def test_equal_work_is_merged_and_dead_work_dropped():
    graph = trace(lambda x: [x.cos(), x.sin() + x.sin()][1], torch.ones(2))
    assert targets(graph) == [aten.sin.default, aten.add.Tensor]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.long().bincount(),
    ],
)
def test_values_cannot_be_read_and_the_error_names_the_line(function):
    with pytest.raises(CaptureError, match=r"test_recorder\.py:\d+ needs a tensor's values"):
        session_for(function, torch.ones(3))


def test_constants_can_be_read():
    def function(x):
        steps = torch.arange(4) * 2
        assert constant_value(steps).tolist() == [0, 2, 4, 6]
        return x[steps > 1] * steps.max().item(), x[: int(steps[1])], steps.nonzero()

    assert_like_eager(function, torch.randn(4))


def test_a_size_stays_a_size():
    assert_like_eager(lambda x: x.new(x.shape).zero_() + x, torch.randn(2, 3))


def test_a_cached_constant_outlives_its_capture():
    @functools.cache
    def table():
        return torch.arange(3.0).cos()

    session_for(lambda x: x * table(), torch.ones(3))
    assert table().tolist() == torch.arange(3.0).cos().tolist()
    assert_like_eager(lambda x: x + table(), torch.randn(3))


def test_any_other_tensor_that_is_left_over_says_so():
    kept = []
    session_for(lambda x: kept.append(x * 2) or x, torch.ones(3))
    assert "<unavailable>" in repr(kept[0])
    with pytest.raises(CaptureError, match="holds no values"):
        kept[0] + 1
    with pytest.raises(CaptureError, match="holds no values"):
        session_for(lambda x: x + kept[0], torch.ones(3))


def test_a_real_tensor_can_be_stood_for():
    real = torch.zeros(2)

    def function(x):
        current().substitute(real, x)
        return real.sin()

    assert targets(trace(function, torch.ones(2))) == [aten.sin.default]


def test_gradients_have_the_origin_of_their_operator():
    def function(x):
        with scope("wave"):
            y = x.sin()
        return torch.autograd.grad(y.sum(), x)

    graph = trace(function, torch.ones(2, requires_grad=True))
    (cosine,) = [node for node in calls(graph) if node.target is aten.cos.default]
    assert cosine.meta["scope"] == "wave"
    assert "test_recorder.py" in cosine.meta["source"]


def test_a_rewrite_leaves_its_input_alone():
    graph = trace(lambda x: x.sin().exp(), torch.ones(2))
    changed = rewrite(graph, {aten.sin.default: lambda x: x.cos().neg()})
    assert targets(changed) == [aten.cos.default, aten.neg.default, aten.exp.default]
    assert targets(graph) == [aten.sin.default, aten.exp.default]


def test_batch_norm_updates_its_statistics():
    def function(x):
        mean, variance = torch.zeros(3), torch.ones(3)
        return torch.nn.functional.batch_norm(x, mean, variance, training=True), mean, variance

    assert_like_eager(function, torch.randn(4, 3, 2))


def test_operators_that_refuse_zeros(backend):
    def function(x, lengths):
        return [torch.segment_reduce(x, how, lengths=lengths) for how in ("sum", "max")]

    assert_like_eager(function, torch.randn(5, 2), torch.tensor([2, 3]))


def test_dynamo_does_not_compile_the_recorder():
    graphs = []
    function = torch.compile(lambda x: x.sin() * 2, backend=lambda g, _: graphs.append(g) or g)
    assert targets(trace(function, torch.ones(2))) == [aten.sin.default, aten.mul.Tensor]
    assert not graphs
