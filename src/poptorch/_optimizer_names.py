"""PopART's names for an optimizer's settings, in `state_dict()` and in anchors."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from abele.step import optim as engine

SPECIFIC = "___specific___"
UPDATE_FACTOR = "lossScaleUpdateFactor"
LOSS_SCALES = ("lossScaling_FLOAT", "lossScaling_FLOAT16")


class Setting(NamedTuple):
    """One entry of `ipu_param`."""

    name: str
    arguments: str
    """The optimizer's arguments that it is computed from."""
    field: str | None
    """The field of a `Hyper` that it stands for. It is an affine function of that field."""
    formula: Callable[[engine.Hyper, float], float]
    """Its value, given what a summed gradient is divided by."""

    def fitted(self, hyper: engine.Hyper, divisor: float, wanted: float) -> engine.Hyper:
        """`hyper`, changed if need be so that this setting is `wanted`."""
        if self.field is None or agrees(self.formula(hyper, divisor), wanted):
            return hyper

        def at(number: float) -> engine.Hyper:
            change: dict[str, Any] = {str(self.field): number}
            return dataclasses.replace(hyper, **change)

        offset = self.formula(at(0.0), divisor)
        slope = self.formula(at(1.0), divisor) - offset
        return at((wanted - offset) / slope) if slope else hyper


def agrees(first: float, second: float) -> bool:
    """Whether two settings are the same, but for the rounding to float32 that saving does."""
    return math.isclose(first, second, rel_tol=2.0**-23, abs_tol=2.0**-149)


def _plain(name: str, field: str, argument: str | None = None) -> Setting:
    return Setting(name, argument or field, field, lambda hyper, _: getattr(hyper, field))


def _gradient_scaling(family: str) -> Setting:
    return Setting(f"{family}GradientScaling", "loss_scaling", None, lambda _, by: 1 / by)


_RATE_AND_DECAY = (_plain("learningRate", "lr"), _plain("weightDecay", "weight_decay"))
_ADAM = (
    *_RATE_AND_DECAY,
    _plain("adamBeta1", "beta1", "betas"),
    _plain("adamBeta2", "beta2", "betas"),
    _plain("adamEps", "eps"),
    _gradient_scaling("adam"),
)
_LAMB = (*_ADAM, _plain("maxWeightNorm", "max_weight_norm"))
_ADAPTIVE = (
    *_RATE_AND_DECAY,
    _plain("adaptiveAlpha", "beta2", "alpha"),
    _plain("adaptiveMomentum", "momentum"),
    _plain("adaptiveEps", "eps"),
    _gradient_scaling("adaptive"),
)
_DESCENT = (
    Setting(
        "scaledLearningRate0",
        "lr dampening loss_scaling",
        "lr",
        lambda h, divisor: h.lr * (1 - h.dampening) / divisor,
    ),
    Setting(
        "weightDecayScaleFactor0",
        "lr dampening weight_decay",
        "weight_decay",
        lambda h, _: 1 - h.lr * (1 - h.dampening) * h.weight_decay,
    ),
)


def _momentum(digit: int, scaling: str) -> tuple[Setting, ...]:
    return (
        Setting(
            f"scaledLearningRate{digit}",
            f"lr {scaling}",
            "lr",
            lambda h, _: h.lr / h.velocity_scaling,
        ),
        _plain(f"scaledMomentum{digit}", "momentum"),
        Setting(
            f"dampeningScaleFactor{digit}",
            f"dampening loss_scaling {scaling}",
            "dampening",
            lambda h, divisor: (1 - h.dampening) * h.velocity_scaling / divisor,
        ),
        Setting(
            "scaledWeightDecay1",
            f"dampening weight_decay {scaling}",
            "weight_decay",
            lambda h, _: (1 - h.dampening) * h.weight_decay * h.velocity_scaling,
        ),
    )


_COMBINED, _SEPARATE = _momentum(1, "velocity_scaling"), _momentum(2, "loss_scaling")


def settings_of(rule: engine.Rule) -> tuple[Setting, ...]:
    """The settings of a rule. Each depends only on its own field and on those of earlier ones."""
    if isinstance(rule, engine.Momentum):
        return _COMBINED if rule.combined else _SEPARATE
    if isinstance(rule, engine.Adam):
        return _LAMB if rule.variant == "lamb" else _ADAM
    return _ADAPTIVE if isinstance(rule, engine.Adaptive) else _DESCENT
