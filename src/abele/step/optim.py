"""The optimizers' mathematics, as pure functions of a weight, its gradient and its moments.

All of it is computed in float32, and nothing branches on a tensor, so it is captured into the step
like any other code. Hyper-parameters are tensors: new values never need a new program.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Moments = dict[str, Tensor]
MOMENTS = ("velocity", "first", "second", "step", "square", "mean")
"""Every name under which a rule keeps state."""


@dataclass(frozen=True)
class Hyper:
    """The hyper-parameters of a group of weights. Each rule reads those that it has."""

    lr: float
    weight_decay: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    velocity_scaling: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.999
    """The decay of the mean square, which RMSprop calls alpha."""
    eps: float = 1e-8
    max_weight_norm: float = math.inf
    maximize: bool = False

    def pack(self) -> Tensor:
        """The vector that `Values` unpacks. Complements are taken here, in double precision."""
        values = asdict(self) | {
            "sign": -1.0 if self.maximize else 1.0,
            "undamped": 1 - self.dampening,
            "rate1": 1 - self.beta1,
            "rate2": 1 - self.beta2,
            "log_beta1": math.log(self.beta1) if self.beta1 > 0 else -math.inf,
            "log_beta2": math.log(self.beta2) if self.beta2 > 0 else -math.inf,
        }
        return torch.tensor([float(values[name]) for name in Values._fields], dtype=torch.float32)


class Values(NamedTuple):
    """Hyper-parameters as scalar tensors: `Values(*hyper.pack())`."""

    lr: Tensor
    weight_decay: Tensor
    momentum: Tensor
    undamped: Tensor
    velocity_scaling: Tensor
    beta2: Tensor
    rate1: Tensor
    rate2: Tensor
    log_beta1: Tensor
    log_beta2: Tensor
    eps: Tensor
    max_weight_norm: Tensor
    sign: Tensor


class Operands(NamedTuple):
    """What a rule knows of one weight."""

    weight: Tensor
    grad: Tensor
    moments: Moments
    hyper: Values
    scale: Tensor | float = 1.0
    """What the accumulated gradient was divided by to give `grad`."""


class Rule(Protocol):
    def initial(self, weight: Tensor, hyper: Values) -> Moments:
        """The moments before the first update, in the dtypes in which they are stored."""

    def clipped(self, of: Operands) -> Tensor:
        """The tensor whose norm clipping limits."""

    def update(self, of: Operands, clip: Tensor | None) -> tuple[Tensor, Moments]:
        """The new weight and moments. `clip` multiplies what `clipped` returned."""


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _decayed(of: Operands) -> Tensor:
    return _plus_decay(of.grad, of.weight, of.hyper.weight_decay)


def _plus_decay(x: Tensor, weight: Tensor, decay: Tensor) -> Tensor:
    """Without decay, an infinite weight must not make NaN."""
    return torch.where(decay == 0, x, torch.addcmul(x, weight, decay))


def _mean_square(old: Tensor, x: Tensor, hyper: Values) -> Tensor:
    """In torch's order, which overflows later than `lerp` does, and then stays infinite."""
    return torch.addcmul(old * hyper.beta2, x * hyper.rate2, x)


@dataclass(frozen=True)
class Descent:
    """`w -= lr (1 - dampening) (g + decay w)`. The gradient is clipped as it was accumulated."""

    def initial(self, weight: Tensor, hyper: Values) -> Moments:
        return {}

    def clipped(self, of: Operands) -> Tensor:
        return of.grad * of.scale

    def update(self, of: Operands, clip: Tensor | None) -> tuple[Tensor, Moments]:
        direction = _decayed(of._replace(grad=_times(of.grad, clip)))
        return torch.addcmul(of.weight, direction, -of.hyper.lr * of.hyper.undamped), {}


@dataclass(frozen=True)
class Momentum:
    """`v = momentum v + (1 - dampening) (g + decay w)`, then `w -= lr v`.

    The velocity is stored times `velocity_scaling`, and the step is clipped in that form. If
    `combined`, what is stored already has the next update's momentum and decay applied.
    """

    nesterov: bool = False
    combined: bool = False
    dtype: torch.dtype | None = None

    def initial(self, weight: Tensor, hyper: Values) -> Moments:
        velocity = torch.zeros_like(weight, dtype=torch.float32)
        if self.combined:
            velocity = self._ahead(velocity, weight.float(), hyper)
        return {"velocity": velocity.to(self.dtype or weight.dtype)}

    def clipped(self, of: Operands) -> Tensor:
        velocity, hyper = self._velocity(of), of.hyper
        if not self.nesterov:
            return velocity
        ahead = torch.addcmul(_decayed(of) * hyper.velocity_scaling, velocity, hyper.momentum)
        return torch.where(hyper.momentum > 0, ahead, velocity)

    def update(self, of: Operands, clip: Tensor | None) -> tuple[Tensor, Moments]:
        velocity, hyper = self._velocity(of), of.hyper
        rate = _times(-hyper.lr / hyper.velocity_scaling, clip)
        weight = torch.addcmul(of.weight, self.clipped(of), rate)
        stored = self._ahead(velocity, weight, hyper) if self.combined else velocity
        return weight, {"velocity": stored}

    def _velocity(self, of: Operands) -> Tensor:
        stored, gain = of.moments["velocity"], of.hyper.undamped * of.hyper.velocity_scaling
        if self.combined:
            return torch.addcmul(stored, of.grad, gain)
        return torch.addcmul(stored * of.hyper.momentum, _decayed(of), gain)

    def _ahead(self, velocity: Tensor, weight: Tensor, hyper: Values) -> Tensor:
        gain = hyper.undamped * hyper.velocity_scaling * hyper.weight_decay
        return _plus_decay(velocity * hyper.momentum, weight, gain)


@dataclass(frozen=True)
class Adam:
    """`w -= lr m / (sqrt(v) + eps)`, with m and v the running means of g and of its square.

    Decay is added to g, or if `decoupled` to the step. LAMB then rescales the step to the weight's
    norm; AdaMax divides by the running maximum of |g| instead.
    """

    variant: Literal["adam", "lamb", "adamax"] = "adam"
    decoupled: bool = True
    bias_correction: bool = True
    first_dtype: torch.dtype | None = torch.float32
    second_dtype: torch.dtype | None = torch.float32
    scaled: bool = False
    """Whether the moments are those of the loss-scaled gradient, to suit half precision."""

    def initial(self, weight: Tensor, hyper: Values) -> Moments:
        moments = {
            "first": torch.zeros_like(weight, dtype=self.first_dtype),
            "second": torch.zeros_like(weight, dtype=self.second_dtype),
        }
        if self.bias_correction:
            moments["step"] = weight.new_zeros((), dtype=torch.float32)
        return moments

    def clipped(self, of: Operands) -> Tensor:
        return of.grad if self.decoupled else _decayed(of)

    def update(self, of: Operands, clip: Tensor | None) -> tuple[Tensor, Moments]:
        weight, hyper = of.weight, of.hyper
        grad = _times(self.clipped(of), clip)
        first = torch.lerp(of.moments["first"], grad, hyper.rate1)
        if self.variant == "adamax":
            second = size = torch.maximum(of.moments["second"] * hyper.beta2, grad.abs())
        else:
            second = _mean_square(of.moments["second"], grad, hyper)
            size = second.sqrt()
        moments = {"first": first, "second": second}
        gain = torch.ones_like(hyper.lr)
        if self.bias_correction:
            step = moments["step"] = of.moments["step"] + 1
            gain = -(step * hyper.log_beta1).expm1().reciprocal()
            if self.variant != "adamax":
                size = size * (-(step * hyper.log_beta2).expm1()).rsqrt()
        direction = first / (size + hyper.eps)
        if self.variant == "lamb":
            direction = direction * gain
            if self.decoupled:
                direction = _plus_decay(direction, weight, hyper.weight_decay)
            rate = -hyper.lr * _trust(weight, direction, hyper.max_weight_norm)
            return torch.addcmul(weight, direction, rate), moments
        if self.decoupled:
            weight = weight * (1 - hyper.lr * hyper.weight_decay)
        return torch.addcmul(weight, direction, -hyper.lr * gain), moments


def _trust(weight: Tensor, direction: Tensor, largest: Tensor) -> Tensor:
    wanted = torch.minimum((weight * weight).sum().sqrt(), largest)
    actual = (direction * direction).sum().sqrt()
    return torch.where((wanted == 0) | (actual == 0), 1.0, wanted / actual)


@dataclass(frozen=True)
class Adaptive:
    """`w -= lr g / (sqrt(s) + eps)`, with s the running mean of g squared, or AdaGrad's sum.

    The centered variant subtracts the squared mean from s. TensorFlow's form starts s at 1, puts
    eps under the root and keeps the learning rate inside the momentum.
    """

    variant: Literal["rmsprop", "centered", "adagrad", "adadelta"] = "rmsprop"
    decoupled: bool = False
    momentum: bool = False
    tensorflow: bool = False
    square_dtype: torch.dtype | None = torch.float32
    mean_dtype: torch.dtype | None = torch.float32
    velocity_dtype: torch.dtype | None = torch.float32

    def initial(self, weight: Tensor, hyper: Values) -> Moments:
        moments = {"square": torch.full_like(weight, self.tensorflow, dtype=self.square_dtype)}
        if self.variant in ("centered", "adadelta"):
            moments["mean"] = torch.zeros_like(weight, dtype=self.mean_dtype)
        if self.momentum:
            moments["velocity"] = torch.zeros_like(weight, dtype=self.velocity_dtype)
        return moments

    def clipped(self, of: Operands) -> Tensor:
        return of.grad if self.decoupled else _decayed(of)

    def update(self, of: Operands, clip: Tensor | None) -> tuple[Tensor, Moments]:
        weight, hyper, rate = of.weight, of.hyper, of.hyper.lr
        direction, moments = self._direction(_times(self.clipped(of), clip), of.moments, hyper)
        if self.momentum:
            if self.tensorflow:
                direction, rate = direction * rate, torch.ones_like(rate)
            direction = torch.addcmul(direction, of.moments["velocity"], hyper.momentum)
            moments["velocity"] = direction
        if self.decoupled:
            weight = weight * (1 - rate * hyper.weight_decay)
        return torch.addcmul(weight, direction, -rate), moments

    def _direction(self, grad: Tensor, old: Moments, hyper: Values) -> tuple[Tensor, Moments]:
        if self.variant == "adagrad":
            square = torch.addcmul(old["square"], grad, grad)
        else:
            square = _mean_square(old["square"], grad, hyper)
        moments = {"square": square}
        if self.variant == "adadelta":
            direction = grad * (old["mean"] + hyper.eps).sqrt() / (square + hyper.eps).sqrt()
            moments["mean"] = _mean_square(old["mean"], direction, hyper)
            return direction, moments
        if self.variant == "centered":
            mean = moments["mean"] = torch.lerp(old["mean"], grad, hyper.rate2)
            square = square - mean * mean
        size = (square + hyper.eps).sqrt() if self.tensorflow else square.sqrt() + hyper.eps
        return grad / size, moments


def moments_of(rule: Rule) -> list[str]:
    """The names under which `rule` keeps state."""
    return list(rule.initial(torch.zeros(1), Values(*Hyper(lr=0).pack())))


def scale_powers(rule: Rule) -> dict[str, int]:
    """The moments that are stored times a power of the loss scale, with that power."""
    if not (isinstance(rule, Adam) and rule.scaled):
        return {}
    return {"first": 1, "second": 1 if rule.variant == "adamax" else 2}


class AutoScale(NamedTuple):
    """Every `period` updates, halve the scale if too many gradients are large, or double it.

    An update whose gradients are not finite is skipped, and halves the scale at once.
    """

    edge: float = 0.125
    """A gradient is large from this share of the greatest float16."""
    threshold: float = 1e-7
    """The greatest share of large gradients that is not too many."""
    period: int = 1


class Clip(NamedTuple):
    """Scale the steps of `weights` (all, if None) so that their joint norm is at most `limit`."""

    limit: float
    weights: frozenset[str] | None = None


@dataclass(frozen=True)
class Optimizer:
    """The part of an optimizer that is compiled. Its `Hyper`s and loss scale come at run time."""

    rules: Mapping[str, Rule]
    """The rule of each weight that may be trained."""
    groups: Mapping[str, int] = field(default_factory=dict)
    """Which `Hyper` each weight uses, if not the first."""
    clips: tuple[Clip, ...] = ()
    accumulator_dtype: torch.dtype | None = torch.float32
    """None stands for each weight's own dtype."""
    stochastic_rounding: bool = False
    auto_scale: AutoScale | None = None


def update_all(
    optimizer: Optimizer, operands: Mapping[str, Operands]
) -> dict[str, tuple[Tensor, Moments]]:
    """One update of every weight in `operands`, with clipping."""
    factors: dict[str, Tensor] = {}
    for limit, chosen in optimizer.clips:
        names = [name for name in operands if chosen is None or name in chosen]
        parts = [optimizer.rules[name].clipped(operands[name]) for name in names]
        if parts:
            norm = torch.stack([(part * part).sum() for part in parts]).sum().sqrt()
            factors |= dict.fromkeys(names, torch.where(norm <= limit, 1.0, limit / norm))
    return {
        name: optimizer.rules[name].update(of, factors.get(name)) for name, of in operands.items()
    }
