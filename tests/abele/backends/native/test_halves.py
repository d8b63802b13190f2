"""16-bit tensors are rounded as in eager PyTorch, and copied for the library only if need be."""

import pytest
import torch
import torch.nn.functional as F
from native_support import plan, run, with_gradients

from abele.backends import native
from abele.rules import bfloat16

HALVES = torch.float16, torch.bfloat16
SIZES = [(1, 70, 300), (5, 19, 33), (16, 300, 790), (40, 130, 1100), (130, 300, 21), (3, 6, 17000)]


def test_products_widen_weights_as_they_go(monkeypatch):
    monkeypatch.setattr(bfloat16, "is_fast", lambda: False)

    def products(x, weight):
        weight = weight.to(x.dtype)
        return x @ weight[:, 1:], F.linear(x[:, : weight.shape[1]], weight[:, : x.shape[1]])

    torch.manual_seed(0)
    # Sums of these are exact, so a result has the bits of one rounding. Weights are off the grid.
    cases = [
        (products, [torch.randint(-2, 3, (m, k)).to(dtype), weight.to(stored)])
        for m, n, k in SIZES
        for weight in [torch.randint(-4, 5, (k, n)) * 1.0001]
        for dtype in HALVES
        for stored in (dtype, torch.float32)
    ]
    assert native.generate(plan(cases)[0]).library_calls == {"gemm", "widening"}
    for (_, (x, weight)), outcome in zip(cases, run(cases), strict=True):
        expected = [y.to(x.dtype) for y in products(x.float(), weight.to(x.dtype))]
        torch.testing.assert_close(outcome.results, expected, rtol=0, atol=0, check_stride=False)


def test_a_weight_that_several_products_use_is_widened_before_it_is_packed():
    def twice(x, weight):
        weight = weight.t()
        return x @ weight @ weight

    torch.manual_seed(0)
    arguments = [torch.randint(-1, 2, shape).half() for shape in ((64, 32), (32, 32))]
    assert "gemm_pack" in native.generate(plan([(twice, arguments)])[0]).library_calls
    assert torch.equal(run([(twice, arguments)])[0].results[0], twice(*arguments))


@pytest.mark.parametrize("dtype", HALVES)
def test_lower_precision_adds_no_pass_over_weights_or_activations(dtype):
    def large_loops(dtype):
        def layers(x, first, second):
            return F.linear(F.gelu(F.linear(x.to(dtype), first.to(dtype))), second.to(dtype))

        weights = [torch.zeros(shape, requires_grad=True) for shape in ((512, 256), (256, 512))]
        case = with_gradients(layers), [torch.zeros(128, 256), *weights]
        source = native.generate(plan([case])[0])
        bodies = list(source.functions)
        return [x.name for x in source.steps if "gemm" not in bodies[x.function] and x.load > 1.5]

    assert large_loops(dtype) == large_loops(torch.float32)


def test_chains_of_bfloat16_arithmetic_round_as_eager_does():
    def chain(x, y, wide):
        z = wide.bfloat16()
        return (
            (x * y + x) / y - x,
            x.maximum(y) * 3 + z,
            (x - y).relu() * z * 1.7,
            x * y * torch.nan,
        )

    x = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    x = x[~(x.abs() < 1e-9) | (x == 0)]  # Denormal results would count as zero.
    y = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    y = torch.where((y.abs() > 1e9) & y.isfinite(), 1.5, y)
    wide = torch.tensor([-1, 0x7FFFFFFF, 0x3F818000]).int().view(torch.float32)
    arguments = [x, y, wide.repeat(len(x))[: len(x)]]
    (outcome,) = run([(chain, arguments)])
    torch.testing.assert_close(outcome.results, chain(*arguments), rtol=0, atol=0, equal_nan=True)


def test_rounding_to_bfloat16_between_operators():
    upper = torch.tensor([0, 1, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF, -1, -128, -129, -0x4000])
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (upper[:, None] * 65536 + lower).int().view(torch.float32)
    (outcome,) = run([(lambda x: x.bfloat16().float(), [x])])
    expected = [x.bfloat16().float()]
    torch.testing.assert_close(outcome.results, expected, rtol=0, atol=0, equal_nan=True)
