import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from abele.ops.recurrent import RECURRENT

LAYERS = {
    "lstm": nn.LSTM,
    "projected": lambda *args, **kwargs: nn.LSTM(*args, proj_size=2, **kwargs),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *args, **kwargs: nn.RNN(*args, nonlinearity="relu", **kwargs),
}


class Substituted(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in RECURRENT:
            result = RECURRENT[function](*args, **kwargs or {})
            if result is not NotImplemented:
                self.count += 1
                return result
        return function(*args, **kwargs or {})


def results_and_gradients(layer, x, state):
    results = tree_leaves(layer(x, state))
    loss = sum((result * (index + 1)).sin().sum() for index, result in enumerate(results))
    return results, torch.autograd.grad(loss, [x, *tree_leaves(state), *layer.parameters()])


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("seed", range(6))
def test_layers_and_their_gradients_match_torch(kind, seed):
    draw = random.Random(seed)
    flags = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    layer = LAYERS[kind](3, 5, num_layers=draw.randint(1, 3), **flags).double()
    x = torch.randn(draw.randint(1, 4), draw.randint(1, 4), 3).double().requires_grad_()
    parts = [torch.randn_like(part).requires_grad_() for part in tree_leaves(layer(x)[1])]
    state = tuple(parts) if len(parts) == 2 else parts[0]
    expected = results_and_gradients(layer, x, state)
    with Substituted() as mode:
        actual = results_and_gradients(layer, x, state)
    assert mode.count == 1
    torch.testing.assert_close(actual, expected)


def test_dropout_is_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 4, num_layers=2, dropout=1.0), torch.randn(5, 2, 3)
    for training in (True, False):
        expected = layer.train(training)(x)
        with Substituted():
            torch.testing.assert_close(layer(x), expected)


def test_half_precision_is_computed_in_float32():
    layer, x = nn.LSTM(3, 4).half(), torch.randn(50, 2, 3).half()
    with Substituted():
        output, _ = layer(x)
    torch.testing.assert_close(output, layer.float()(x.float())[0].half())


def test_packed_sequences_are_left_to_torch():
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 2), torch.randn(1, 2)])
    with Substituted() as mode:
        output, _ = nn.LSTM(2, 4)(packed)
    assert (mode.count, output.data.shape) == (0, (4, 4))


def test_the_graph_does_not_grow_with_time():
    def step(x, state, *weights):
        output, *_ = RECURRENT[torch.lstm](x, state, weights, True, 1, 0.0, True, False, False)
        return torch.autograd.grad(output.sum(), weights)

    def size(steps):
        inputs = torch.randn(steps, 2, 3), torch.zeros(2, 1, 2, 4).unbind()
        return len(
            make_fx(step, tracing_mode="fake")(*inputs, *nn.LSTM(3, 4).parameters()).graph.nodes
        )

    assert size(3) == size(300)
