"""Only the rows that are read are computed, and they come out the same."""

import random

import pytest
import torch
import torch.nn.functional as F
from native_support import assert_matches_eager, run
from torch import fx

from abele.capture import trace
from abele.ir.graph import calls, value
from abele.passes.trim import trim

aten = torch.ops.aten
WIDTH = 8


def rows_of_products(graph):
    products = (aten.mm.default, aten.addmm.default)
    return [value(node).shape[0] for node in calls(graph) if node.target in products]


def block(x, weight, bias):
    x = x + F.gelu(F.linear(F.layer_norm(x, [WIDTH], bias, bias), weight, bias))
    return F.linear(x * x.square().mean(-1, keepdim=True).rsqrt(), weight)


def arguments(shape=(3, 5, WIDTH)):
    torch.manual_seed(0)
    return torch.randn(shape), torch.randn(WIDTH, WIDTH) / 3, torch.randn(WIDTH)


CASES = {
    "first token": (lambda *x: block(*x)[:, 0], [3, 3]),
    "last tokens": (lambda *x: block(*x)[:, -2:], [6, 6]),
    "one sample": (lambda *x: block(*x)[1], [5, 5]),
    "the same twice": (lambda *x: ((y := block(*x))[:, 0], y.tanh()[:, 0]), [3, 3]),
    "after mixing": (lambda x, *w: block(block(x, *w).softmax(1), *w)[:, 0], [15, 15, 3, 3]),
    "two tokens": (lambda *x: ((y := block(*x))[:, 0], y[:, 2]), [15, 15]),
    "also whole": (lambda *x: ((y := block(*x))[:, 0], y), [15, 15]),
    "every other": (lambda *x: block(*x)[:, ::2], [15, 15]),
    "a column": (lambda *x: block(*x)[..., 0], [15, 15]),
    "no token": (lambda *x: block(*x)[:, :0], [15, 15]),
}


@pytest.mark.parametrize("name", CASES)
def test_products_have_only_the_rows_that_are_read(name):
    function, rows = CASES[name]
    assert rows_of_products(trim(trace(function, *arguments()))) == rows


def test_native_code_gives_the_rows_of_eager():
    cases = [(function, arguments()) for function, _ in CASES.values()]
    for outcome, case in zip(run(cases), cases, strict=True):
        assert_matches_eager(outcome.results, *case)


def random_function(seed):
    def function(x, weight, bias):
        draw, earlier = random.Random(seed), x
        for _ in range(draw.randint(1, 7)):
            part = earlier.reshape(x.shape).narrow(draw.randrange(x.dim()), 0, 1)
            lead = draw.choice([(-1,), (2, -1), (-1, 3), (2, 1, 3, -1), (4, -1)])
            x, earlier = draw.choice([
                (F.linear(x, weight, bias), earlier),
                (x @ weight, x),
                (x * part + bias, earlier),
                (torch.where(x > 0, x, earlier.reshape(x.shape)), earlier),
                (x.reshape(*lead, WIDTH), earlier),
                (F.layer_norm(x, x.shape[-draw.randint(1, 2) :]), earlier),
                (x - x.mean(draw.randrange(x.dim()), keepdim=True), earlier),
                (x.double().unsqueeze(1).sin().squeeze(1).float(), earlier),
                (x.flip(0), earlier),
            ])  # fmt: skip
        y, dim = x @ weight, draw.randrange(x.dim() - 1)
        start = draw.randrange(y.shape[dim])
        stop = draw.randint(start + 1, y.shape[dim])
        return draw.choice([y.select(dim, start), y.narrow(dim, start, stop - start)])

    return function


def test_random_chains_keep_their_results():
    given, trimmed = arguments((4, 6, WIDTH)), 0
    for seed in range(150):
        graph = trace(function := random_function(seed), *given)
        trimmed += (result := trim(graph)) is not graph
        (found,) = fx.Interpreter(torch.nn.Module(), graph=result).run(*given)
        torch.testing.assert_close(found, function(*given), rtol=1e-4, atol=1e-4, msg=f"{seed=}")
    assert trimmed > 75
