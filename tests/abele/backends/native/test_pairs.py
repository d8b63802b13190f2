"""Bfloat16 is multiplied in pairs. A stand-in for the instruction serves any processor."""

import re

import pytest
import torch
import torch.nn.functional as F
from native_support import plan, run, with_gradients
from native_targets import HOST, building_for, parameters
from torch import nn

import abele
import poptorch
from abele.backends import native
from abele.backends.native import fusion
from abele.rules import bfloat16

random = torch.Generator().manual_seed(0)


@pytest.fixture(autouse=True)
def fast(monkeypatch):
    monkeypatch.setattr(bfloat16, "is_fast", lambda: True)


@pytest.fixture
def sources(monkeypatch):
    made, generate = [], native.generate
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.setattr(native, "generate", lambda p: made.append(generate(p)) or made[-1])
    return made


def whole(*shape):
    """Sums of products of these are exact, so a result has the bits of one rounding."""
    return torch.randint(-3, 4, shape, generator=random).bfloat16().requires_grad_()


def master(*shape):
    return (whole(*shape).detach().float() * 1.001).requires_grad_()


CASES = {
    "linear": (F.linear, whole(50, 66), whole(70, 66), whole(70)),
    "odd sides": (F.linear, whole(37, 67), whole(19, 67)),
    "packed by the whole team": (F.linear, whole(700, 451), master(75, 451)),
    "master weight": (F.linear, whole(101, 83), master(135, 83), whole(135)),
    "master weight by rows": (torch.mm, whole(18, 35), master(35, 81)),
    "several passes": (lambda a, b: a.mm(b).relu(), whole(230, 2101), whole(2101, 17)),
    "slices": (lambda a, b: a[:, 1:33].mm(b[::2, ::2]), whole(20, 34), whole(64, 40)),
    "batches": (lambda a, b: a.bmm(b.mT), whole(3, 17, 32), whole(3, 21, 32)),
    "one matrix for a batch": (
        lambda a, b: a.bmm(b.expand(2, 16, 18)),
        whole(2, 17, 16),
        whole(16, 18),
    ),
    "equal rows": (lambda a, b: a.expand(20, 33).mm(b), whole(1, 33), whole(33, 18)),
    "equal columns": (lambda a, b: a.mm(b.expand(33, 18)), whole(20, 33), whole(33, 1)),
    "pointwise": (F.conv2d, whole(2, 24, 5, 7), master(17, 24, 1, 1), whole(17)),
    "pointwise in parts": (F.conv2d, whole(2, 16, 32, 33), whole(18, 16, 1, 1)),
    "strided": (
        lambda x, w, b: F.conv2d(x, w, b, 2, 1),
        *(whole(2, 18, 17, 15), master(70, 18, 3, 3), whole(70)),
    ),
    "small images": (
        lambda x, w: F.conv2d(x, w, None, 1, 1),
        *(whole(4, 32, 6, 5), whole(32, 32, 3, 3)),
    ),
    "strided with one tap": (
        lambda x, w: F.conv2d(x, w, None, 2),
        *(whole(2, 16, 47, 45), whole(20, 16, 1, 1)),
    ),
    "an odd batch of lines": (F.conv1d, whole(3, 16, 80), whole(22, 16, 5)),
    "transposed": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2),
        *(whole(4, 16, 9, 8), whole(16, 20, 2, 2), whole(20)),
    ),
}


def in_bfloat16(function):
    return with_gradients(lambda *xs: function(*(x.bfloat16() for x in xs)))


def exactly(function):
    return with_gradients(lambda *xs: function(*(x.bfloat16().double() for x in xs)).bfloat16())


@pytest.mark.parametrize("target", parameters(HOST, "clang-AVX2", "gcc-SSE2", "clang-NEON"))
def test_products_and_convolutions_round_exact_sums_once(target, monkeypatch):
    monkeypatch.setattr(fusion, "_SHARED_CALL", 2000)
    cases = [(in_bfloat16(function), arguments) for function, *arguments in CASES.values()]
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(8)
        with building_for(target):
            outcomes = run(cases)
    finally:
        torch.set_num_threads(threads)
    for (name, (function, *arguments)), outcome in zip(CASES.items(), outcomes, strict=True):
        expected = exactly(function)(*arguments)
        torch.testing.assert_close(
            outcome.results,
            expected,
            rtol=0,
            atol=0,
            check_stride=False,
            msg=f"{name}: {{}}".format,
        )


def calls_in(source):
    return re.findall(r"\b(?:gemm|conv_\w+|attention_\w+)\(team, .*", "\n".join(source.functions))


@pytest.mark.parametrize("name", CASES)
def test_every_pass_takes_pairs(name):
    function, *arguments = CASES[name]
    calls = calls_in(native.generate(plan([(in_bfloat16(function), arguments)])[0]))
    paired = [call for call in calls if "pairs" in call.lower()]
    assert (len(calls), len(paired)) == (3, 2 if name == "an odd batch of lines" else 3)


def test_winograds_algorithm_keeps_large_images():
    case = in_bfloat16(F.conv2d), [whole(4, 64, 58, 58), whole(64, 64, 3, 3)]
    calls = native.generate(plan([case])[0]).library_calls
    assert "winograd" in calls and "bfloat16" not in calls


def test_a_nan_or_an_infinity_reaches_only_its_own_sums():
    a, b = master(17, 33).detach(), master(33, 19).detach()
    a[3, 32], b[32, 5] = torch.inf, -torch.inf
    a.view(torch.int32)[4, 0], b.view(torch.int32)[1, 0] = 0x7F800001, -1
    cases = [(in_bfloat16(torch.mm), [a, b]), (in_bfloat16(torch.mm), [a.bfloat16(), b.bfloat16()])]
    for outcome in run(cases):
        expected = exactly(torch.mm)(a, b)
        torch.testing.assert_close(outcome.results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_about_as_accurate_as_eager(backend, causal):
    def step(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        y = F.scaled_dot_product_attention(*inputs[:3], is_causal=causal)
        return y.detach(), *torch.autograd.grad(y, inputs[:3], inputs[3])

    inputs = torch.randn(4, 1, 2, 151, 65, generator=random).bfloat16()
    results = abele.compile(step, strict=True)(*inputs)
    for ours, eager, exact in zip(results, step(*inputs), step(*inputs.double()), strict=True):
        assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(16, 32, 2, 2), nn.ReLU(), nn.Conv2d(32, 64, 1))
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.layers(self.convolutions(x).flatten(2).mT.contiguous())[:, None]
            y = F.scaled_dot_product_attention(x, x, x)
        return y, poptorch.identity_loss(y.float().square(), "mean")


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
def test_autocast_uses_pairs_and_keeps_activations_in_16_bits(sources, wrap):
    torch.manual_seed(0)
    model, x = Network(), torch.randn(4, 16, 16, 16)
    expected = model(x)[0].detach()
    torch.testing.assert_close(wrap(model)(x)[0], expected, rtol=2e-2, atol=2e-3)
    calls = [call for call in calls_in(sources[0]) if "conv_pack" not in call]
    assert calls and all("pairs" in call.lower() for call in calls)
    products = [call for call in calls if call.startswith("gemm")]
    assert all(re.search(r"}, \(const float\*\)\(\(BFloat\*\)", call) for call in products)


def test_other_processors_multiply_floats(sources, monkeypatch):
    monkeypatch.setattr(bfloat16, "is_fast", lambda: False)
    function, *arguments = CASES["master weight"]
    assert "Pairs" not in native.generate(plan([(in_bfloat16(function), arguments)])[0]).code
