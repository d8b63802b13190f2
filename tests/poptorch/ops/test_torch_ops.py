import pytest
import torch
from small_models import assert_trains_like_eager, infer
from torch import nn

import poptorch

ops = torch.ops.poptorch


def test_hooks_can_open_a_scope_around_each_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    for name, layer in model.named_children():
        layer.register_forward_pre_hook(lambda *_, name=name: ops.push_name_scope(name))
        layer.register_forward_hook(lambda *_: ops.pop_name_scope())
    assert_trains_like_eager(model, torch.randn(8, 4))


def test_the_open_scopes_appear_in_messages():
    def function(x, index):
        ops.push_name_scope("outer")
        ops.push_name_scope("closed")
        ops.pop_name_scope()
        with poptorch.NameScope("inner"):
            y = x[index]
        ops.pop_name_scope()
        return y

    with pytest.raises(poptorch.Error, match="in layer 'outer/inner'"):
        infer(function, torch.ones(2), torch.tensor([2]))


def test_a_cast_by_name(backend):
    def function(x):
        return ops.internal_cast(ops.internal_cast(x, "FLOAT") * 1e5 / 3e5, "FLOAT16")

    x = torch.randn(8).half()
    torch.testing.assert_close([function(x), infer(function, x)], [x / 3] * 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.pop_name_scope(), "no scope to close"),
        (lambda x: ops.push_name_scope(3), "must be a string"),
        (lambda x: ops.internal_cast(x, "half"), "cannot cast to 'half'"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(poptorch.Error, match=message):
        infer(function, torch.ones(2))
