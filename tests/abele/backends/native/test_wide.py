"""Float64 and int64 in vectors, against eager PyTorch, for each instruction set."""

import math

import pytest
import torch
import torch.nn.functional as F
from native_support import assert_matches_eager, run, with_gradients
from native_targets import ARM, HOST, building_for, parameters

random = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, generator=random, dtype=torch.float64).requires_grad_()


def whole(low, high, *shape):
    return torch.randint(low, high, shape, generator=random)


def samples():
    """Numbers of every size, and those where functions change their method."""
    sizes = torch.cat([real(4000) * 4, real(500) * 150]).detach().exp().clamp(1e-300, 1e300)
    special = [0.0, -0.0, 1, -1, 0.5, 2.5, 709.7, 710, -700, -800, 2**52 + 1, math.inf, -math.inf]
    exact = torch.tensor([*special, math.nan], dtype=torch.float64)
    return torch.cat(
        [sizes * real(4500).detach().sign(), torch.arange(99.0).double() * math.pi / 2, exact]
    )


def each(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def divisions(x, y):
    return [x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // -3, 7 % y, 7 // y]


def second_order(x, first, bias, second, last):
    u = F.linear(F.linear(F.linear(x, first, bias).tanh(), second, bias).tanh(), last)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return (slope[:, 0] + u[:, 0] * slope[:, 1]).square().mean()


FUNCTIONS = each(
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sin, torch.cos, torch.sqrt),
    *(torch.erf, torch.atan, torch.floor, torch.ceil, torch.round, torch.trunc, lambda x: x**1.7),
)
TYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool, torch.bfloat16)

CASES = {
    "choices": (
        lambda x, y: [x.where(x < y, y * 2), x.maximum(y), x.lerp(y, 0.3), x.sigmoid(), x == y],
        *(real(3, 27), real(27)),
    ),
    "reductions": (
        lambda x: [x.sum(0), x.sum(1), x.amax(1), x.argmin(1), x.log_softmax(1), x.t() + 1],
        real(21, 37),
    ),
    "conversions": (
        lambda x, i: [*((x * 9).to(t) for t in TYPES), *(i.to(t) for t in TYPES), i.int() * x],
        *(real(21).detach(), whole(-(1 << 40), 1 << 40, 21)),
    ),
    "halves": (lambda x: (x.half() * 3).double(), real(21).detach().float()),
    "integers": (
        lambda x: [x * x + ~x, (x >> 35) ^ (x << 3), x.abs(), x.sum(1), x.amin(1), (x > 0).sum(0)],
        whole(-(1 << 62), 1 << 62, 3, 19),
    ),
    "powers of integers": (lambda x, n: [x**n, 2**n, x.int() ** 5], *whole(-3, 9, 2, 40)),
    "integer divisions": (divisions, whole(-50, 50, 43), whole(-5, 5, 43) * 2 + 1),
    "real divisions": (divisions, real(43).detach() * 9, real(43).detach()),
    "divisions of scalars": (divisions, real().detach() * 9, whole(2, 5)),
    "products": (
        lambda x, w, b: [F.linear(x, w, b).tanh(), x @ x.mT, x[0, :2] @ w.t(), w @ x[0, 0]],
        *(real(2, 29, 19), real(45, 19), real(45)),
    ),
    "large product": (torch.mm, real(250, 300), real(300, 141)),
    "integer product": (torch.bmm, whole(-(1 << 40), 1 << 40, 2, 5, 7), whole(-99, 99, 2, 7, 3)),
    "second order": (second_order, real(50, 2), real(20, 2), real(20), real(20, 20), real(1, 20)),
    "long products of narrow factors": (
        lambda x, y, b: [torch.addmm(b[:n], x.t(), y[:, :n]).tanh() for n in (3, 8, 21, 33, 43)],
        *((real(300, 7).detach() / 9).requires_grad_(), real(300, 43), real(43)),
    ),
}
SAMPLES = samples()


@pytest.fixture(scope="module", params=parameters(HOST, "gcc-AVX2", "gcc-SSE2", "clang-AVX2", *ARM))
def outcomes(request):
    cases = {name: (with_gradients(f), arguments) for name, (f, *arguments) in CASES.items()}
    cases["functions"] = FUNCTIONS, [SAMPLES]
    cases["scalars"] = FUNCTIONS, [SAMPLES[7]]
    with building_for(request.param):
        return dict(zip(cases, run(list(cases.values())), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_results_match_eager(outcomes, name):
    function, *arguments = CASES[name]
    assert_matches_eager(outcomes[name].results, with_gradients(function), arguments)
    assert not outcomes[name].left_to_torch


def test_functions_are_within_three_units_in_the_last_place(outcomes):
    for result, wanted in zip(outcomes["functions"].results, FUNCTIONS(SAMPLES), strict=True):
        unit = (wanted.abs().nextafter(wanted.abs() + math.inf) - wanted.abs()).clamp_min(1e-307)
        same = (result == wanted) | (result.isnan() & wanted.isnan())
        assert ((result - wanted).abs() / unit).where(~same, 0).max() <= 3


def test_a_scalar_gets_the_bits_that_it_would_in_a_vector(outcomes):
    lanes = [result[7] for result in outcomes["functions"].results]
    torch.testing.assert_close(outcomes["scalars"].results, lanes, rtol=0, atol=0, equal_nan=True)
