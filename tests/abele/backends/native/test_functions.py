"""The rarer functions of float32, against float64, in units in the last place."""

import math

import pytest
import torch
from native_support import run
from native_targets import HOST, building_for, parameters

EDGES = [0.0, 1e-30, 1e-4, 0.5, 1, 2, 2.5, 3, 8, 89.2, 1000, 2.0**24 + 2, 3e38, math.inf, math.nan]
SINGLES = [
    "log2",
    "log10",
    "exp2",
    "tan",
    "sinh",
    "cosh",
    "atanh",
    "atan",
    "asin",
    "acos",
    "lgamma",
    "erfc",
    "asinh",
    "acosh",
]
PAIRS = ["atan2", "hypot", "pow", "fmod"]
EXACT = {"hypot", "pow", "fmod"}
POWERS = {2: torch.arange(-126.0, 128), 10: torch.arange(-37.0, 39)}


@pytest.fixture(scope="module", params=parameters(HOST, "gcc-SSE2", "clang-NEON"))
def outcomes(request):
    generator = torch.Generator().manual_seed(0)
    edges = torch.tensor([*EDGES, *(-x for x in EDGES)])
    scales = torch.tensor([1e-3, 0.5, 3, 30, 1e9]).view(-1, 1)
    drawn = (torch.randn(2, 5, 4001, generator=generator) * scales).flatten(1)
    drawn[1] = drawn[1, torch.randperm(drawn.shape[1], generator=generator)]
    pairs = torch.cat([torch.cartesian_prod(edges, edges).T, drawn], 1)
    cases = {name: (getattr(torch, name), pairs[: 1 + (name in PAIRS)]) for name in SINGLES + PAIRS}
    for base, exponents in POWERS.items():
        cases[base] = getattr(torch, f"log{base}"), (base ** exponents.double()).float()[None]
    with building_for(request.param):
        results = run([(function, [*arguments]) for function, arguments in cases.values()])
    return {
        name: (outcome.results[0], function(*arguments.double()).float())
        for (name, (function, arguments)), outcome in zip(cases.items(), results, strict=True)
    }


def test_the_sigmoid_is_accurate_far_into_its_tails():
    x = torch.cat([torch.linspace(-87, 30, 100_001), torch.tensor(EDGES), -torch.tensor(EDGES)])
    ((ours,), _), exact = run([(torch.sigmoid, [x])])[0], x.double().sigmoid()
    allowed = exact * (2.5 + x.abs().clamp(max=90) / 8) * torch.finfo().eps + torch.finfo().tiny
    assert torch.equal(ours.isnan(), x.isnan())
    assert not ((ours - exact).abs() > allowed).any()
    assert ours[x == 0].eq(0.5).all()
    assert ours[x > 18].eq(1).all()


@pytest.mark.parametrize("name", SINGLES + PAIRS)
def test_results_are_within_a_few_roundings(outcomes, name):
    ours, exact = outcomes[name]
    units = 0.5 if name in EXACT else 4 if name == "erfc" else 3
    tolerance = {"rtol": units * torch.finfo().eps, "atol": torch.finfo().tiny}
    torch.testing.assert_close(ours, exact, equal_nan=True, **tolerance)
    numbers = ~exact.isnan()
    assert torch.equal(ours.signbit()[numbers], exact.signbit()[numbers])


@pytest.mark.parametrize("base", POWERS)
def test_the_logarithm_of_a_whole_power_is_exact(outcomes, base):
    assert torch.equal(outcomes[base][0], POWERS[base])
