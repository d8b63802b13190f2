"""A large gradient goes into the memory of the last one, but only if nothing can see that."""

import gc
import weakref

import pytest
import torch

import abele
from abele.jit.variant import Stopped


@pytest.fixture
def gradient(backend):
    """Gives a gradient that is all one number. The caller has cleared the last, as Trainer does."""
    weight = torch.zeros(512, 512, requires_grad=True)
    step = abele.compile(lambda x: (weight * x).sum().backward(), strict=True)

    def call(number):
        weight.grad = None
        step(torch.tensor(float(number)))
        assert (weight.grad == number).all()
        return weight.grad

    for number in range(3):
        call(number)
    assert abele.explain(step).compiled_calls == 1
    return call


def test_memory_that_was_let_go_is_used_again(gradient):
    storage = weakref.ref(gradient(1).untyped_storage())
    assert gradient(2).untyped_storage() is storage()


def test_memory_that_can_still_be_seen_is_left_alone(gradient):
    def values(kept):
        is_storage = isinstance(kept, torch.UntypedStorage)
        return torch.empty(0).set_(kept) if is_storage else torch.as_tensor(kept)

    ways = [lambda x: x, lambda x: x[1:].t(), torch.Tensor.numpy, torch.Tensor.untyped_storage]
    for number, keep in enumerate(ways, 10):
        kept = keep(gradient(number))
        gradient(0), gradient(1)
        assert (values(kept) == number).all()


def test_a_tables_gradient_is_reused_and_survives_a_call_that_fails(backend):
    table = torch.nn.Embedding(600, 16)

    @abele.compile(strict=True)
    def step(rows, others):
        table.zero_grad()
        table(rows).sum().backward()
        return table.weight[others].detach()

    for row in range(5):
        step(torch.tensor([row, row, 9]), torch.tensor([1]))
        expected = torch.zeros(600).index_add(0, torch.tensor([row, row, 9]), torch.ones(3))
        assert table.weight.grad.equal(expected[:, None].expand(600, 16))
    address = table.weight.grad.data_ptr()
    step(torch.tensor([row, row, 9]), torch.tensor([1]))
    assert table.weight.grad.data_ptr() == address

    variant, arguments = step.latest, (torch.tensor([0, 0, 0]), torch.tensor([600]))
    found = variant.match(step.__wrapped__, arguments, {})
    with pytest.raises(Stopped):
        variant.compute(found)
    assert table.weight.grad.equal(expected[:, None].expand(600, 16))


def test_the_memory_goes_with_the_function(backend):
    step = abele.compile(lambda weight: weight.square().sum().backward(), strict=True)
    for _ in range(3):
        step(weight := torch.ones(512, 512, requires_grad=True))
    storage = weakref.ref(weight.grad.untyped_storage())
    assert abele.explain(step).compiled_calls == 1
    del weight, step
    gc.collect()
    assert storage() is None
