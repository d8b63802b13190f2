"""Random operators draw afresh on each call, and what eager would draw."""

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as F
from twins import Twins, batch, learner, update

import abele

DRAWS = {
    "rand": lambda x: torch.rand(3),
    "randn_like": torch.randn_like,
    "many normals": lambda x: torch.randn(40),
    "many uniforms": lambda x: torch.rand(50, 60),
    "other types": lambda x: (
        torch.randn(17, dtype=torch.float64) + torch.rand(17, dtype=torch.half)
    ),
    "transposed": lambda x: torch.randn_like(x.t()) + torch.rand_like(x.t(), dtype=torch.float64),
    "with a gradient": lambda x: torch.randn(3, requires_grad=True).detach(),
    "random_": lambda x: x.long().random_(7) + x.long().random_(-3, 4) + x.byte().random_(),
    "other fills": lambda x: (
        x.clone().cauchy_(1, 2) + x.log_normal_(0, 0.1).clone().geometric_(0.3)
    ),
    "randint": lambda x: x[torch.randint(5, (3,))],
    "randperm": lambda x: x[torch.randperm(5)],
    "bernoulli": lambda x: x.sigmoid().bernoulli(),
    "multinomial": lambda x: x.softmax(1).multinomial(2),
    "normal": lambda x: torch.normal(x, 0.5),
    "uniform_": lambda x: x.uniform_(-1, 1),
    "dropout": lambda x: F.dropout(x, 0.3),
    "gumbel": F.gumbel_softmax,
    "two alike": lambda x: torch.rand(3) - torch.rand(3),
    "one unused": lambda x: (torch.rand(3), torch.rand(3))[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_eagers(name):
    Twins(lambda w: DRAWS[name]).run(5, lambda i: batch(i)[:1]).assert_compiled()


def test_draws_are_fresh_and_a_seed_repeats_them(backend):
    step = abele.compile(lambda x: F.dropout(x, 0.5) + torch.randn(20), strict=True)

    def draws():
        torch.manual_seed(3)
        return torch.stack([step(torch.ones(20)) for _ in range(6)])

    first = draws()
    assert len(first.unique(dim=0)) == 6
    torch.testing.assert_close(draws(), first)
    assert abele.explain(step).compiled_calls == 10


def test_a_generator_of_the_users_own():
    def build(w):
        w.generator = torch.Generator().manual_seed(1)
        return lambda x, _: x + torch.randn(4, generator=w.generator) + torch.rand(4)

    twins = Twins(build).run(4)
    twins.do(lambda w: w.generator.manual_seed(2))
    twins.run(2).assert_compiled()


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_seed_that_is_set_inside_the_step():
    def step():
        torch.manual_seed(5)
        return torch.rand(3)

    twins = Twins(lambda w: step, strict=False).run(4, lambda _: ())
    assert torch.equal(twins.call(), twins.call())


DISTRIBUTIONS = {
    "Normal": lambda out: D.Normal(out, out.exp()),
    "Categorical": lambda out: D.Categorical(logits=out),
    "Categorical by probability": lambda out: D.Categorical(out.softmax(1)),
    "Bernoulli": lambda out: D.Bernoulli(logits=out),
    "Beta": lambda out: D.Beta(1 + out.exp(), 2.0),
    "Independent": lambda out: D.Independent(D.Normal(out, 1.0), 1),
    "MultivariateNormal": lambda out: D.MultivariateNormal(out, torch.diag_embed(out.exp())),
}


def policy(name):
    def build(w):
        learner(w)

        def step(x, y):
            distribution = DISTRIBUTIONS[name](w.net(x))
            action = distribution.sample()
            gain = (distribution.log_prob(action) * y.mean()).mean()
            return action, update(w.optimizer, -gain - 0.01 * distribution.entropy().mean())

        return step

    return Twins(build)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_with_its_validation(name):
    policy(name).run(5).assert_compiled()


def test_a_variational_step():
    def build(w):
        learner(w)

        def step(x, y):
            out = w.net(x)
            posterior = D.Normal(out, F.softplus(out))
            divergence = D.kl_divergence(posterior, D.Normal(0.0, 1.0)).mean()
            return update(w.optimizer, F.mse_loss(posterior.rsample(), y) + divergence)

        return step

    Twins(build).run(5).assert_compiled()


def test_validation_still_refuses_bad_parameters():
    twins = policy("Normal").run(4)
    twins.fail(ValueError, lambda w: w.step(torch.full((5, 4), torch.nan), torch.ones(5, 3)))
    twins.assert_settled()
