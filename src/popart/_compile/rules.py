"""A PopART optimizer in the engine's terms."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from abele.onnx import torch_dtype
from abele.step import optim
from popart._config.optimizers import SGD, Adam, Optimizer, OptimizerValue
from popart._config.options import AutomaticLossScalingSettings, SessionOptions
from popart.enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart.errors import popart_exception
from popart.reserved import LOSS_SCALING
from popart.tensorinfo import onnx_code

Values = Mapping[str, OptimizerValue]

_HYPER_NAMES = {
    "learningRate": "lr",
    "weightDecay": "weight_decay",
    "momentum": "momentum",
    "dampening": "dampening",
    "velocityScaling": "velocity_scaling",
    "beta1": "beta1",
    "beta2": "beta2",
    "alpha": "beta2",
    "eps": "eps",
    "maxWeightNorm": "max_weight_norm",
}
_ADAM_VARIANTS: dict[AdamMode, Any] = {
    AdamMode.AdaMax: "adamax",
    AdamMode.Lamb: "lamb",
    AdamMode.LambNoBias: "lamb",
}
_ADAPTIVE_VARIANTS: dict[AdaptiveMode, Any] = {
    AdaptiveMode.AdaGrad: "adagrad",
    AdaptiveMode.RMSProp: "rmsprop",
    AdaptiveMode.CenteredRMSProp: "centered",
    AdaptiveMode.AdaDelta: "adadelta",
}
_ANCHORED_AS = {
    "learningRate": "learningRate",
    "weightDecay": "weightDecay",
    "lossScaling": "lossScaling",
    "maxWeightNorm": "maxWeightNorm",
    "beta1": "adamBeta1",
    "beta2": "adamBeta2",
    "eps": "adamEps",
}


def compiled(
    optimizer: Optimizer, weights: Collection[str], options: SessionOptions
) -> optim.Optimizer:
    """The part of `optimizer` that a program is made with."""
    return optim.Optimizer(
        rules={id: _rule(optimizer, optimizer.values_for(id)) for id in weights},
        groups={id: group for group, id in enumerate(sorted(optimizer.specific), 1)},
        clips=tuple(
            optim.Clip(clip.maxNorm, None if clip.weightIds is None else frozenset(clip.weightIds))
            for clip in optimizer.clips
        ),
        accumulator_dtype=_dtype(optimizer.form["accum_type"]),
        stochastic_rounding=options.enableStochasticRounding,
        auto_scale=_auto_scale(options.automaticLossScalingSettings, optimizer),
    )


def hypers(optimizer: Optimizer) -> Sequence[optim.Hyper]:
    """The values for each of the groups that `compiled` numbers."""
    groups = [optimizer.shared, *(values for _, values in sorted(optimizer.specific.items()))]
    renamed: list[dict[str, Any]] = [
        {new: values[old].val() for old, new in _HYPER_NAMES.items() if old in values}
        for values in groups
    ]
    return [optim.Hyper(**values) for values in renamed]


def scalars(optimizer: Optimizer, divisor: int) -> dict[str, tuple[float, bool]]:
    """The optimizer's numbers that can be anchored, by id, each with whether it is float16.

    `divisor` is what an update divides the summed gradient by.
    """
    found = {}
    for suffix, is_half in [("FLOAT", False), ("FLOAT16", True)]:
        found[LOSS_SCALING + suffix] = optimizer.getLossScalingVal(), is_half
        for name, value in _derived(optimizer.shared, divisor).items():
            found[f"{name}___default___{suffix}"] = value, is_half
    for id, values in optimizer.specific.items():
        found |= {
            f"{k}___specific___{id}": (v, False) for k, v in _derived(values, divisor).items()
        }
    return found


def _derived(values: Values, divisor: int) -> dict[str, float]:
    given = {name: np.float32(value.val()) for name, value in values.items()}
    if "dampening" not in given:
        return {new: float(given[old]) for old, new in _ANCHORED_AS.items() if old in given}
    rate, decay, scale = given["learningRate"], given["weightDecay"], given["lossScaling"] * divisor
    undamped, velocity = 1 - given["dampening"], given["velocityScaling"]
    derived = {
        "scaledLearningRate0": rate * undamped / scale,
        "weightDecayScaleFactor0": 1 - rate * undamped * decay,
        "scaledLearningRate1": rate / velocity,
        "scaledWeightDecay1": undamped * decay * velocity,
        "dampeningScaleFactor1": undamped * velocity / scale,
        "scaledMomentum1": given["momentum"],
    }
    return {name: float(value) for name, value in derived.items()}


def _dtype(kind: DataType) -> torch.dtype | None:
    return None if kind == DataType.UNDEFINED else torch_dtype(onnx_code(kind))


def _rule(optimizer: Optimizer, values: Values) -> optim.Rule:
    form = optimizer.form
    has_momentum = values.get("momentum", OptimizerValue(0)) != OptimizerValue(0)
    if isinstance(optimizer, SGD):
        if not has_momentum:
            return optim.Descent()
        combined = form["accumulatorAndMomentum"] == SGDAccumulatorAndMomentum.Combined
        return optim.Momentum(bool(values["nesterov"].val()), combined, _dtype(form["accl1_type"]))
    mode, decoupled = form["mode"], form["weight_decay_mode"] == WeightDecayMode.Decay
    first, second = _dtype(form["accl1_type"]), _dtype(form["accl2_type"])
    if isinstance(optimizer, Adam):
        return optim.Adam(
            _ADAM_VARIANTS.get(mode, "adam"),
            decoupled,
            bias_correction=mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias),
            first_dtype=first,
            second_dtype=second,
            scaled=form["scaled_optimizer_state"],
        )
    return optim.Adaptive(
        _ADAPTIVE_VARIANTS[mode],
        decoupled,
        has_momentum,
        tensorflow=form["rmsprop_tf_variant"],
        square_dtype=first,
        mean_dtype=second,
        velocity_dtype=_dtype(form["accl3_type"]),
    )


def _auto_scale(
    settings: AutomaticLossScalingSettings, optimizer: Optimizer
) -> optim.AutoScale | None:
    if not settings.enabled:
        return None
    if optimizer.shared["lossScaling"].isConst():
        raise popart_exception(
            "Automatic loss scaling: The optimizer must have non-const loss scaling"
        )
    if not 0 <= settings.thresholdUpperCountProportion <= 1:
        raise popart_exception(
            "Out of range value for 'thresholdUpperCountProportion'. It must be in [0, 1]."
        )
    if not 0 <= settings.binEdgeLocation <= 1:
        raise popart_exception(
            "[AutomaticLossScale transform] Out of range value for 'binEdgeLocation'. "
            "It must be in [0, 1]."
        )
    if settings.updatePeriod < 1:
        raise popart_exception("The updatePeriod of automatic loss scaling must be at least 1.")
    return optim.AutoScale(
        settings.binEdgeLocation, settings.thresholdUpperCountProportion, settings.updatePeriod
    )
