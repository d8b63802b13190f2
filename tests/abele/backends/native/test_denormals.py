"""Denormal numbers count where zero would give infinity or NaN, and not in moments that decay."""

import pytest
import torch
from native_support import plan, run, with_gradients
from native_targets import ARM, HOST, building_for, parameters

from abele.backends import native
from abele.ir.graph import tensors_of

LOGITS = torch.tensor([0.0, -200.0, 1.0, -90.0]).repeat(3, 5)
LOW = torch.linspace(-91, -89, 60).view(3, 20)


@pytest.fixture(params=parameters(HOST, *ARM))
def target(request):
    with building_for(request.param):
        yield


def entropy(logits, eps):
    p = logits.softmax(-1)
    return -(p * (p + eps).log()).sum()


def adam(weight, mean, square, grad, eps):
    mean, square = 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad * grad
    return weight - mean / (square.sqrt() + eps), mean, square, grad


def test_what_is_finite_in_eager_is_finite(target):
    wide = torch.randn(20, 20, generator=torch.Generator().manual_seed(0))
    cases = [
        (lambda x: entropy(x, 1e-45), [LOGITS]),
        (entropy, [LOGITS, torch.tensor(1e-45)]),
        (entropy, [LOGITS, torch.tensor(1e-45, dtype=torch.float64)]),
        (lambda x: entropy(x, 1e-320), [LOGITS.double() * 8]),
        (lambda x: x.exp().clamp(min=1e-42).log(), [LOGITS]),
        (lambda x: x.softmax(-1).log(), [LOGITS.clamp(min=-90)]),
        (lambda x: x.exp().sum(-1).log(), [LOW]),
        (lambda x: x.exp().t().cos().sum(0) + x.exp().mean().log2(), [LOW]),
        (lambda x: x.exp() / x.exp().amax(0), [LOW]),
        (lambda x: x.exp().rsqrt(), [LOW]),
        (lambda x: x.pow(-0.3), [LOW.exp()]),
        (lambda x: x.prod(-1).log(), [torch.full((3, 20), 0.01)]),
        (lambda x: x / x.norm(), [torch.full((40,), 2e-20)]),
        (lambda x, y: x / y, [LOW.exp(), torch.tensor(1e-40)]),
        (lambda x, y: (x + y).log(), [LOW.exp(), torch.tensor(0.0)]),
        (lambda x, w: ((x @ w).relu() + 1e-45).log(), [LOW, wide]),
        (lambda x: x.exp().log(), [LOW.repeat(300, 9)]),
        (with_gradients(lambda x: entropy(x, 1e-38)), [LOGITS.clone().requires_grad_()]),
    ]
    for number, ((function, arguments), outcome) in enumerate(zip(cases, run(cases), strict=True)):
        expected = [x.detach() for x in tensors_of(function(*arguments))]
        assert all(x.isfinite().all() for x in expected) and not outcome.left_to_torch, number
        torch.testing.assert_close(
            outcome.results, expected, rtol=1e-4, atol=1e-5, msg=lambda m, n=number: f"{n}: {m}"
        )


def test_moments_decay_to_zero_unless_epsilon_is_tiny(target):
    def with_given_epsilon(*xs):
        return *adam(*xs), xs[-1]

    zeros = torch.zeros(40)
    state = [zeros + 1, zeros + 1.2e-38, zeros, zeros]
    cases = [
        (lambda *xs: adam(*xs, 1e-8), state),
        (with_given_epsilon, [*state, torch.tensor(1e-8)]),
        (lambda *xs: adam(*xs, 1e-40), state),
        (with_given_epsilon, [*state, torch.tensor(1e-40)]),
    ]
    outcomes = run(cases, updates=True)
    for outcome in outcomes[:2]:
        assert outcome.results[0].eq(1).all() and outcome.results[1].eq(0).all()
    for outcome in outcomes[2:]:
        torch.testing.assert_close(outcome.results[0], adam(*state, 1e-40)[0])


def test_adams_correction_may_be_of_any_size(target):
    def update(weight, mean, square, correction):
        return weight.addcdiv(mean, square.sqrt() / correction + 1e-30), mean, square, correction

    square = torch.tensor([0, 1e-30, 0.3, 7, 1e30, torch.inf]).repeat(5)
    state = [torch.zeros(30), torch.ones(30), square]
    sizes = 0.0, 1e-41, 1e-32, 0.03, -3.0, 1e32, 3e38, torch.inf
    cases = [(update, [*state, torch.tensor(size)]) for size in sizes]
    for (_, arguments), outcome in zip(cases, run(cases, updates=True), strict=True):
        expected = update(*arguments)[0]
        torch.testing.assert_close(
            outcome.results[0], expected, rtol=1e-6, atol=1e-37, equal_nan=True
        )


def test_ordinary_layers_keep_no_denormals():
    def layers(x):
        x = torch.nn.functional.layer_norm(x, [20]).sigmoid().softmax(-1)
        return torch.nn.functional.normalize(x).log_softmax(-1).mean()

    program, _ = plan([(layers, [LOW])])
    assert "Denormals" not in native.generate(program).code
