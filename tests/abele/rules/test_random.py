import math

import pytest
import torch
from stepping import compiled, run, session_for
from torch.nn import functional

from abele.errors import Fault

COUNT = 20_000

MOMENTS = {
    "rand": (torch.rand_like, 0.5, 1 / 12),
    "randn": (torch.randn_like, 0, 1),
    "randint": (lambda x: torch.randint_like(x, 2, 6), 3.5, 1.25),
    "uniform": (lambda x: x.uniform_(-1, 3), 1, 4 / 3),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 4),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), 0.25, 0.1875),
    "exponential": (lambda x: x.exponential_(2), 0.5, 0.25),
    "geometric": (lambda x: x.geometric_(0.5), 2, 2),
    "log_normal": (lambda x: x.log_normal_(0, 0.25).log(), 0, 1 / 16),
    "dropout": (lambda x: functional.dropout(x, 0.2), 1, 0.25),
    "rrelu": (lambda x: functional.rrelu(-x, 0.25, 0.75, True), -0.5, 1 / 48),
    "poisson": (lambda x: torch.poisson(x * 3), 3, 3),
    "multinomial": (lambda x: torch.multinomial(x[:2], len(x), True), 0.5, 0.25),
}


@pytest.mark.parametrize("name", MOMENTS)
def test_mean_and_variance(name):
    draw, mean, variance = MOMENTS[name]
    values = compiled(draw, torch.ones(COUNT))[0].double()
    assert values.mean() == pytest.approx(mean, abs=5 * math.sqrt(variance / COUNT))
    assert values.var() == pytest.approx(variance, rel=0.1)


def test_a_permutation_holds_each_number_once():
    (order,) = compiled(lambda x: torch.randperm(len(x)), torch.ones(50))
    assert order.tolist() != list(range(50)) == sorted(order.tolist())


def test_half_precision_numbers_stay_below_one():
    assert compiled(torch.rand_like, torch.ones(COUNT).bfloat16())[0].max() < 1


def test_operators_replicas_and_calls_all_differ_and_a_state_replays():
    x = torch.ones(2, 1000)
    session = session_for(lambda x: [torch.rand_like(x), torch.rand_like(x)], x[0], replicas=2)
    state = session.random_state
    draws = torch.cat(run(session, x) + run(session, x))
    assert (draws.corrcoef() - torch.eye(8)).abs().max() < 0.15
    session.random_state = state
    assert torch.equal(torch.cat(run(session, x)), draws[:4])


def test_float64_draws_have_float64_resolution(backend):
    def draws(x):
        return torch.rand_like(x), torch.randn_like(x), x.clone().uniform_(), x.exponential_()

    results = compiled(draws, torch.ones(COUNT, dtype=torch.float64))
    for values, mean, variance in zip(
        results, (0.5, 0, 0.5, 1), (1 / 12, 1, 1 / 12, 1), strict=True
    ):
        assert len(values.unique()) == COUNT and (values.float() != values).all()
        assert values.mean() == pytest.approx(mean, abs=0.04)
        assert values.var() == pytest.approx(variance, rel=0.1)


def test_multinomial_follows_its_weights_and_refuses_bad_ones(backend):
    def draws(w):
        rows = w.expand(COUNT, -1)
        return rows.multinomial(1), w.multinomial(COUNT, True), rows.multinomial(3)

    weights = torch.tensor([0, 1e38, 0, 3e38, 2e38, 0])
    session = session_for(draws, weights)
    for bad, message in (-1, "element < 0"), (math.nan, "nan"), (math.inf, "inf"), (0, "sum of"):
        with pytest.raises(Fault, match=message):
            run(session, torch.tensor([0, 0, 0, 0, 0.0, bad]))
    one, many, distinct = run(session, weights)
    for drawn in one[:, 0], many, distinct[:, 0]:
        shares = drawn.bincount(minlength=6) / COUNT
        torch.testing.assert_close(shares, weights / 1e38 / 6, rtol=0.06, atol=0)
    assert (distinct.sort().values == torch.tensor([1, 3, 4])).all()


def test_multinomial_cannot_draw_more_than_there_are():
    with pytest.raises(RuntimeError, match="without replacement"):
        session_for(lambda w: w.multinomial(3), torch.ones(2))
