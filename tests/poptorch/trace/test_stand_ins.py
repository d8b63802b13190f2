"""Compiling a module, or failing to, leaves it as it was."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from small_models import Lambda, WithLoss
from torch import nn

import poptorch

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


def block():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())


def traced(module):
    return torch.jit.trace(module, torch.randn(4, 3), check_trace=False)


@pytest.mark.parametrize("convert", [torch.jit.script, traced])
def test_torchscript_trains_and_infers_as_in_eager(convert, backend):
    inner, x = convert(block()), torch.randn(4, 3)
    model, plain = WithLoss(inner), WithLoss(block())
    plain.load_state_dict(model.state_dict())
    tensors = list(model.parameters())
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(tensors, 0.1))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := plain(x)[1]).backward()
        optimizer.step()
        torch.testing.assert_close(trainer(x)[1], loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert all(a is b for a, b in zip(tensors, model.parameters(), strict=True))
    torch.testing.assert_close(poptorch.inferenceModel(inner)(x), plain.module(x))
    torch.testing.assert_close(inner(x), plain.module(x))


def test_a_scripted_module_can_be_wrapped_for_training_and_told_what_it_lacks():
    model = torch.jit.script(block())
    with pytest.raises(poptorch.Error, match="Couldn't find a loss"):
        poptorch.trainingModel(model)(torch.randn(4, 3))
    model.destroy()
    assert model(torch.randn(4, 3)).isfinite().all()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError, poptorch.Error])
def test_a_failure_leaves_everything_as_it_was(failure):
    class Vandal(nn.Linear):
        def forward(self, x):
            self.kept, self.count = super().forward(x), self.count + 1
            self.extra = nn.Identity()
            if failure is not poptorch.Error:
                self.bias = None
                raise failure
            return self.kept  # There is no loss.

    layer = Vandal(3, 3)
    layer.count = 0
    model = nn.Sequential(torch.jit.script(block()), layer)
    attributes, state = dict(vars(layer)), copy.deepcopy(model.state_dict())
    with pytest.raises(failure):
        poptorch.trainingModel(model)(torch.randn(4, 3))
    assert vars(layer).keys() == attributes.keys() and not list(layer.children())
    assert all(vars(layer)[key] is item for key, item in attributes.items())
    torch.testing.assert_close(model.state_dict(), state)


def test_another_thread_can_use_the_module_meanwhile():
    layer, x, seen = nn.Linear(3, 2), torch.randn(4, 3), []

    def use():
        layer(x).sum().backward()
        return layer(x), copy.deepcopy(layer)(x), pickle.loads(pickle.dumps(layer))(x)

    def pause(y):
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.submit(use).result())
        return y

    result = poptorch.inferenceModel(nn.Sequential(Lambda(pause), layer))(x)
    torch.testing.assert_close([*seen, result], [layer(x)] * 4)
    assert layer.bias.grad.tolist() == [4, 4]
