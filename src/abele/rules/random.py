"""Rewrites torch's random operators to draw from the step's own generator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.base.torch_private import operator_name
from abele.capture import current
from abele.capture.context import step_context
from abele.capture.generator import Generator
from abele.ir.graph import Opaque, Rules, rule_table
from abele.ops import guard
from abele.rules.half import widened

aten = torch.ops.aten

RANDOM: Rules = {}
_rule = rule_table(RANDOM)

Size = Sequence[int]

_INVALID_WEIGHT = "probability tensor contains either `inf`, `nan` or element < 0"
_NO_WEIGHT = "invalid multinomial distribution (sum of probabilities <= 0)"


def _generator() -> Generator:
    context = step_context()
    assert context is not None, "these rules are only applied to a step"
    return context.generator


def _fractions(size: Size, bits: int) -> Tensor:
    """Float64 values in [0, 1), with `bits` random bits."""
    high = (_generator().bits(size) & (1 << bits - 26) - 1).double()
    return (high * 2.0**26 + (_generator().bits(size) & (1 << 26) - 1).double()) * 2.0**-bits


def _uniform(size: Size, dtype: torch.dtype) -> Tensor:
    """Values in [0, 1). Like the other draws they are float32, unless `dtype` is float64."""
    return _fractions(size, 53) if dtype == torch.float64 else _generator().uniform(size)


def _open_uniform(size: Size, dtype: torch.dtype) -> Tensor:
    """Values strictly between 0 and 1."""
    if dtype == torch.float64:
        return _fractions(size, 52) + 2.0**-53
    return ((_generator().bits(size) & 0x7FFFFF).float() + 0.5) * 2.0**-23


def _gaussian(size: Size, dtype: torch.dtype) -> Tensor:
    return (-2 * _open_uniform(size, dtype).log()).sqrt() * (math.tau * _uniform(size, dtype)).cos()


def _wide_bits(size: Size) -> Tensor:
    """Int64 values of 63 random bits."""
    high, low = _generator().bits(size).long(), _generator().bits(size).long()
    return ((high & 0x7FFFFFFF) << 32) | (low & 0xFFFFFFFF)


def _like(rule: Any) -> Any:
    return lambda x, *args, dtype=None, **_: rule(*args, x.shape, dtype=dtype or x.dtype)


@_rule(aten.rand.default, aten.rand.generator)
def _rand(size: Size, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype.itemsize >= 4:
        return _uniform(size, dtype).to(dtype)
    spacing = torch.finfo(dtype).eps / 2  # Rounding to nearest could give 1.
    return ((_uniform(size, dtype) / spacing).floor() * spacing).to(dtype)


@_rule(aten.randn.default, aten.randn.generator)
def _randn(size: Size, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _gaussian(size, dtype).to(dtype)


@_rule(aten.randint.low, aten.randint.low_generator)
def _randint(low: int, high: int, size: Size, *, dtype: Any = None, **_: Any) -> Tensor:
    if high <= low:
        raise RuntimeError(f"A random integer needs low < high, but they are {low} and {high}.")
    return (_wide_bits(size) % min(high - low, 2**63 - 1) + low).to(dtype or torch.int64)


@_rule(aten.randint.default, aten.randint.generator)
def _randint_below(high: int, size: Size, **options: Any) -> Tensor:
    return _randint(0, high, size, **options)


_rule(aten.rand_like.default, aten.rand_like.generator)(_like(_rand))
_rule(aten.randn_like.default, aten.randn_like.generator)(_like(_randn))
_rule(aten.randint_like.default, aten.randint_like.generator)(_like(_randint_below))
_rule(aten.randint_like.low_dtype, aten.randint_like.low_generator_dtype)(_like(_randint))


@_rule(aten.randint_like.Tensor, aten.randint_like.Tensor_generator)
def _randint_below_tensor(x: Tensor, high: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    high = high.long()
    high = guard(high.clamp(min=1), high > 0, "A random integer needs a bound above 0.")
    return (_wide_bits(x.shape) % high).to(dtype or x.dtype)


@_rule(getattr(aten.random, "from"))
def _random_from(x: Tensor, low: int, high: int | None, **_: Any) -> Tensor:
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**31)
    return _randint(low, high, x.shape, dtype=x.dtype)


@_rule(aten.random.default, aten.random.to)
def _random(x: Tensor, high: int | None = None, **_: Any) -> Tensor:
    return _random_from(x, 0, high)


@_rule(aten.randperm.default, aten.randperm.generator)
def _randperm(count: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _wide_bits([count]).argsort().to(dtype or torch.int64)


@_rule(aten.uniform.default)
def _uniform_between(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return (_uniform(x.shape, x.dtype) * (high - low) + low).to(x.dtype)


@_rule(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: Tensor, chance: Tensor | float | None = None, **_: Any) -> Tensor:
    chance = x if chance is None else chance
    dtype = chance.dtype if isinstance(chance, Tensor) else x.dtype
    return (_uniform(x.shape, dtype) < chance).to(x.dtype)


@_rule(aten.bernoulli_.float)
def _bernoulli_in_place(x: Tensor, chance: float = 0.5, **_: Any) -> Tensor:
    return x.copy_(_bernoulli(x, chance))


@_rule(aten.native_dropout.default)
def _dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x.shape, torch.float32) < 1 - rate
    return x * kept * (1 / (1 - rate) if rate < 1 else 0.0), kept


@_rule(aten.normal_functional.default)
def _normal_like(x: Tensor, mean: float = 0, deviation: float = 1, **_: Any) -> Tensor:
    return (_gaussian(x.shape, x.dtype) * deviation + mean).to(x.dtype)


@_rule(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def _normal(mean: Tensor | float, deviation: Tensor | float = 1, **_: Any) -> Tensor:
    like = torch.as_tensor(mean + deviation)
    return (_gaussian(like.shape, like.dtype) * deviation + mean).to(like.dtype)


@_rule(aten.normal.float_float)
def _normal_of_size(mean: float, deviation: float, size: Size, **options: Any) -> Tensor:
    return _randn(size, **options) * deviation + mean


@_rule(aten.log_normal.default)
def _log_normal(x: Tensor, mean: float = 1, deviation: float = 2, **_: Any) -> Tensor:
    return (_gaussian(x.shape, x.dtype) * deviation + mean).exp().to(x.dtype)


@_rule(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, **_: Any) -> Tensor:
    return (_open_uniform(x.shape, x.dtype).log() / -rate).to(x.dtype)


@_rule(aten.cauchy.default)
def _cauchy(x: Tensor, median: float = 0, scale: float = 1, **_: Any) -> Tensor:
    return ((math.pi * (_open_uniform(x.shape, x.dtype) - 0.5)).tan() * scale + median).to(x.dtype)


@_rule(aten.geometric.default)
def _geometric(x: Tensor, chance: float, **_: Any) -> Tensor:
    return (_open_uniform(x.shape, x.dtype).log() / math.log1p(-chance)).ceil().to(x.dtype)


@_rule(aten.rrelu_with_noise.default)
def _rrelu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, train: bool = False, *_: Any
) -> Tensor:
    slope = _uniform_between(x, low, high) if train else torch.full_like(x, (low + high) / 2)
    return x * noise.copy_(torch.where(x > 0, 1, slope))


@_rule(aten.rrelu_with_noise_.default)
def _rrelu_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(_rrelu(x, *args))


class _Seeded(Opaque):
    """Torch's own sampler for a distribution, started from a seed that the step draws."""

    def __init__(self, operator: Any) -> None:
        super().__init__(operator_name(operator))
        self.operator = operator

    def __call__(self, seed: Tensor, *args: Any) -> Any:
        generator = torch.Generator(seed.device).manual_seed(int(seed))
        return self.operator(*args, generator=generator)


def _sampled(operator: Any, count: int) -> None:
    """Leave `operator`, which has `count` arguments before its generator, to torch."""

    def rule(*args: Any, **_: Any) -> Any:
        return current().call(_Seeded(operator), (_wide_bits([]), *args[:count]), args[0])

    RANDOM[operator] = rule


_sampled(aten.poisson.default, 1)
_sampled(aten._standard_gamma.default, 1)
_sampled(aten._sample_dirichlet.default, 1)
_sampled(aten.binomial.default, 2)


@_rule(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    with current().paused():  # Torch judges the shape, the type and the count.
        shape = [min(n, 1) for n in weights.shape[:-1]] + list(weights.shape[-1:])
        trial = torch.ones(shape, dtype=weights.dtype)
        trial.multinomial(
            min(count, 1) if replacement else count, replacement, generator=torch.Generator()
        )
    weights = widened(weights)
    weights = ops.guard(weights, (weights >= 0) & (weights < math.inf), _INVALID_WEIGHT)
    peak = weights.amax(-1, keepdim=True)
    weights = weights / ops.guard(peak, peak > 0, _NO_WEIGHT)
    if count > 1 and replacement:
        totals = weights.double().cumsum(-1)
        points = _uniform([*weights.shape[:-1], count], totals.dtype) * totals[..., -1:]
        return torch.searchsorted(totals, points, right=True).clamp_max(weights.shape[-1] - 1)
    # A race of exponential times, each with a weight as its rate.
    speeds = weights / -_open_uniform(weights.shape, weights.dtype).log()
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
