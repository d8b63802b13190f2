import collections
import dataclasses
import threading
import types

import pytest
import torch
from torch.testing import assert_close

import poptorch


class Returning(torch.nn.Linear):
    def __init__(self, pack):
        super().__init__(3, 2)
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x))

    def save_pretrained(self, *, folder):
        return folder, type(self), self.weight


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    keys: torch.Tensor
    note: object = None


class Cache:
    def __init__(self, y, note=None):
        self.layers, self.updated = [Layer(y + 1, note), Layer(y * 2)], {}
        self.itself, self.device = self, y.device


class Annotated(dict):
    def __init__(self, y):
        super().__init__(y=y)
        self.extra = y + 1


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: collections.UserDict(y=y), lambda result: result["y"]),
        (lambda y: (1, collections.deque([y])), lambda result: result[1][0]),
        (Annotated, lambda result: (result["y"], result.extra)),
        (lambda y: torch.distributions.Normal(y, y.exp()), lambda result: result.stddev),
    ],
)
def test_tensors_come_back_inside_any_object(pack, unpack):
    model = Returning(pack)
    executor = poptorch.inferenceModel(model)
    for x in torch.randn(2, 4, 3):
        assert_close(unpack(executor(x)), unpack(model(x)))


def test_each_call_returns_a_new_cache_that_covers_every_micro_batch(backend):
    lock = threading.Lock()
    model = Returning(lambda y: {"y": y, "cache": Cache(y, lock)})
    executor = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    batches = torch.randn(2, 4, 3)
    caches = [executor(x)["cache"] for x in batches]
    for x, cache in zip(batches, caches, strict=True):
        expected = model(x)["cache"]
        assert_close([item.keys for item in cache.layers], [item.keys for item in expected.layers])
        assert cache.itself is cache and cache.layers[0].note is lock
        assert cache.device == expected.device
    assert caches[0].updated is not caches[1].updated


def test_a_loss_inside_an_object_is_trained_on():
    model = Returning(lambda y: types.SimpleNamespace(loss=poptorch.identity_loss(y, "sum")))
    expected = model.bias.detach() - 0.01 * 4
    poptorch.trainingModel(model)(torch.randn(4, 3))
    assert_close(model.bias, expected)


@pytest.mark.parametrize("pack", [lambda y: lambda: y, lambda y: (y + n for n in range(2))])
def test_what_cannot_be_copied_draws_a_warning(pack, caplog):
    poptorch.inferenceModel(Returning(lambda y: (y, pack(y))))(torch.randn(4, 3))
    assert "that forward returns will hold no values" in caplog.text


def test_tensors_deep_inside_an_argument_are_reported(caplog):
    class Reader(torch.nn.Module):
        def forward(self, x, cache):
            return x + cache.layers[0].keys

    executor, x = poptorch.inferenceModel(Reader()), torch.ones(2)
    executor(x, Cache(x))
    assert "the tensors in a Cache are compiled in as constants" in caplog.text
    with pytest.raises(poptorch.Error, match="registerCustomArgParser"):
        executor(x, Cache(x))


def test_a_model_in_training_shows_libraries_its_own_class():
    model = Returning(lambda y: poptorch.identity_loss(y, "sum"))
    before = model.weight.detach().clone()
    trainer = poptorch.trainingModel(model)
    trainer(torch.ones(1, 3))
    assert str(type(model)) == str(Returning) and type(model).__name__ == "PoptorchReturning"
    folder, kind, weight = trainer.save_pretrained(folder="here")
    assert (folder, kind) == ("here", Returning)
    assert_close(weight, before - 0.01)
