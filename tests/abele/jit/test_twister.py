"""The fast draws give torch's bits, and leave its generator as it would."""

import random
import threading

import pytest
import torch

from abele.jit import twister

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def prepared():
    twister.prepare()
    assert "equal" in twister._kernels


def generators(seed, used=0):
    """Two alike, which have given `used` words and hold a spare normal number."""
    pair = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    for generator in pair if used else ():
        torch.randn(1, generator=generator)
        torch.rand(used, generator=generator)
    return pair


def compare(operator, x, numbers, ours, theirs):
    expected = operator(torch.empty_like(x), *numbers, generator=theirs)
    assert twister.fast(operator)(x, *numbers, generator=ours) is x
    assert x.equal(expected)
    assert ours.get_state().equal(theirs.get_state())


def test_masks_are_fast_wherever_torch_draws_a_double_for_each_element():
    first, second = generators(0)
    mask = torch.empty(5000, dtype=torch.bool).bernoulli_(0.3, generator=first)
    serial = mask.equal(torch.rand(5000, dtype=torch.float64, generator=second) < 0.3)
    assert twister.prepare() == serial


@pytest.mark.parametrize("operator", [aten.bernoulli_.float, aten.uniform_.default], ids=str)
def test_any_size_strides_and_position(operator):
    choose = random.Random(0)
    for seed in range(300):
        pair = generators(seed, choose.choice([0, 618, 619, 620, 621, choose.randrange(2000)]))
        for _ in range(2):
            shape = choose.choice([(8, 1, 312), [choose.randint(1, 40) for _ in range(3)]])
            if operator is aten.bernoulli_.float:
                dtype, numbers = torch.bool, [choose.choice([0, 1, 0.5, 1e-300, choose.random()])]
            else:
                spread = sorted(choose.gauss(0, 9) for _ in range(2))
                dtype, numbers = torch.float32, choose.choice([[], [2, 2], [1e7, 1e7 + 2], spread])
            x = torch.empty(shape, dtype=dtype).permute(choose.sample(range(3), 3))
            compare(operator, x, numbers, *pair)


def test_every_bit_of_the_probability_counts():
    first = torch.rand(1, dtype=torch.float64, generator=generators(3)[0]).item()
    for p in (first - 2**-53, first, first + 2**-54, first + 2**-53):
        compare(aten.bernoulli_.float, torch.empty(3000, dtype=torch.bool), [p], *generators(3))


def test_the_default_generator_and_only_the_masks_memory():
    whole = torch.ones(4003, dtype=torch.bool)
    torch.manual_seed(5)
    twister.bernoulli_(whole[1:3002])
    _, theirs = generators(5)
    assert whole[1:3002].equal(torch.empty(3001, dtype=torch.bool).bernoulli_(generator=theirs))
    assert whole[0] and whole[3002:].all()
    assert torch.get_rng_state().equal(theirs.get_state())


def test_what_does_not_suit_is_left_to_torch():
    for x in torch.empty(3000), torch.empty(6000, dtype=torch.bool)[::2]:
        compare(aten.bernoulli_.float, x, [0.2], *generators(0))
    with pytest.raises(RuntimeError, match="p to be in"):
        twister.bernoulli_(torch.empty(3000, dtype=torch.bool), 1.5)
    with pytest.raises(RuntimeError, match="from"):
        twister.uniform_(torch.empty(3000), 1, 0)
    assert twister.fast(aten.normal_.default) is torch.Tensor.normal_


def test_a_draw_in_the_meantime_is_not_repeated(monkeypatch):
    kernel = twister._load(None)["bernoulli"]
    ours, theirs = generators(0)

    def interrupted(*args):
        torch.rand(7, generator=ours)
        return kernel(*args)

    monkeypatch.setitem(twister._kernels, "bernoulli", interrupted)
    torch.rand(7, generator=theirs)
    compare(aten.bernoulli_.float, torch.empty(3000, dtype=torch.bool), [0.5], ours, theirs)


def test_a_kernel_that_differs_from_torch_is_dropped():
    kernels = twister._load(None)
    right = kernels["bernoulli"]
    kernels["bernoulli"] = lambda *args: right(*args[:3], args[3] // 2)
    assert "bernoulli" not in twister._agreeing(kernels)


def test_torch_draws_after_a_cancelled_build(monkeypatch, tmp_path):
    monkeypatch.setattr(twister, "_kernels", {})
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("abele.backends.native.cache._stand_ins", {})
    cancel = threading.Event()
    cancel.set()
    assert not twister.prepare(cancel)
    compare(aten.bernoulli_.float, torch.empty(3000, dtype=torch.bool), [0.5], *generators(0))
