"""PopART's optimizers: checked descriptions of a rule and its hyper-parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from popart.debug import Debug
from popart.enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart.errors import popart_exception

_SHARED = ("lossScaling", "nesterov")
"""The keys that are spelt without `default`."""
_IN_WORDS = {
    "learningRate": "learning rate",
    "weightDecay": "weight decay",
    "velocityScaling": "velocity scaling",
    "maxWeightNorm": "max weight norm",
    "lossScaling": "loss scaling",
}
_CHOICES: dict[str, type] = {
    "accumulatorAndMomentum": SGDAccumulatorAndMomentum,
    "weight_decay_mode": WeightDecayMode,
    **dict.fromkeys(("accum_type", "accl1_type", "accl2_type", "accl3_type"), DataType),
}


class OptimizerValue:
    """A float32 hyper-parameter. Unless it is constant, `updateOptimizerFromHost` may change it."""

    def __init__(self, val: float | tuple[float, bool] = 0.0, isConst: bool = True) -> None:
        if isinstance(val, tuple | list):
            val, isConst = val
        self._value, self._constant = float(np.float32(val)), bool(isConst)

    def val(self) -> float:
        """The number."""
        return self._value

    def isConst(self) -> bool:
        """Whether a replacement optimizer must keep the number."""
        return self._constant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizerValue) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"({self._value:g}, {self._constant})"


Values = Mapping[str, tuple[float, bool] | OptimizerValue]


@dataclass
class OptimizerValueMap:
    """One hyper-parameter: its default, and its values for particular weights."""

    default: OptimizerValue
    specifics: dict[str, OptimizerValue]

    def getDefault(self) -> OptimizerValue:
        """The value for weights that have none of their own."""
        return self.default

    def get(self, id: str) -> OptimizerValue:
        """The value that applies to the weight `id`."""
        return self.specifics.get(id, self.default)


@dataclass
class ClipNormSettings:
    """Limits the joint L2 norm of some weights' gradients. `weightIds` is None for all weights."""

    weightIds: list[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        self.weightIds = None if self.weightIds is None else list(self.weightIds)
        if not self.maxNorm > 0:
            raise popart_exception(f"maxNorm is {self.maxNorm}, but must be greater than zero.")

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        """Clip the gradients of these weights together."""
        return ClipNormSettings(list(weightIds), maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        """Clip all gradients together. There can be no other group beside this one."""
        return ClipNormSettings(None, maxNorm)


class Optimizer:
    """The base of `SGD`, `Adam` and `Adaptive`."""

    defaults: ClassVar[dict[str, float]]
    """Each hyper-parameter's value when it is not given."""
    family: ClassVar[str]
    modes: ClassVar[type]

    def __init__(self, values: Values, clips: Iterable[ClipNormSettings], **form: Any) -> None:
        for name, choice in form.items():
            kind = self.modes if name == "mode" else _CHOICES.get(name, object)
            if not isinstance(choice, kind):
                raise TypeError(
                    f"The {name} of {self.family} must be a popart.{kind.__name__}, not {choice!r}."
                )
        self.form = form
        """The choices that fix the rule, such as its mode and the types of its state."""
        self.clips = list(clips)
        if len(self.clips) > 1 and any(clip.weightIds is None for clip in self.clips):
            raise popart_exception("clipAllWeights cannot be combined with other clipping groups.")
        keys = {k if k in _SHARED else f"default{k[0].upper()}{k[1:]}": k for k in self.defaults}
        unset = {name: OptimizerValue(value) for name, value in self.defaults.items()}
        self.shared = self._parsed(values, keys, unset)
        self.specific: dict[str, dict[str, OptimizerValue]] = {}

    def insertSpecific(self, id: str, values: Values) -> None:
        """Give the weight `id` its own values, keyed without `default`, as `learningRate` is."""
        if id in self.specific:
            raise popart_exception(f"Weight {id!r} already has specific optimizer values.")
        keys = {name: name for name in self.defaults if name != "lossScaling"}
        self.specific[id] = self._parsed(values, keys, self.shared)

    def values_for(self, id: str) -> dict[str, OptimizerValue]:
        """The hyper-parameters that apply to the weight `id`."""
        return self.specific.get(id, self.shared)

    def getLossScalingVal(self) -> float:
        """The factor that gradients carry until the update."""
        return self.shared["lossScaling"].val()

    def learningRates(self) -> OptimizerValueMap:
        """The learning rate, by weight."""
        return self._map("learningRate")

    def weightDecays(self) -> OptimizerValueMap:
        """The weight decay, by weight."""
        return self._map("weightDecay")

    def difference(self, new: "Optimizer") -> str | None:
        """Why `new` cannot take this optimizer's place in a session, if it cannot."""
        if self.family != new.family:
            return f"It is {new.family}, but the session was made with {self.family}."
        for name, choice in self.form.items():
            if new.form[name] != choice:
                return f"Its {name} is {new.form[name]}, but was {choice}."
        if self.clips != new.clips:
            return "Its clip norm settings are different."
        if self.specific.keys() != new.specific.keys():
            return "It has specific values for a different set of weights."
        pairs = [(values, new.specific[id]) for id, values in self.specific.items()]
        for before, after in [(self.shared, new.shared), *pairs]:
            for name, old in before.items():
                if name == "nesterov" and bool(old.val()) != bool(after[name].val()):
                    return "Nesterov momentum is compiled in, so it cannot be turned on or off."
                if old != after[name] and (old.isConst() or after[name].isConst()):
                    return (
                        f"{name} goes from {old} to {after[name]}, but only a value "
                        "that is given as (value, False) in both optimizers can change."
                    )
        return None

    def _map(self, name: str) -> OptimizerValueMap:
        specifics = {id: values[name] for id, values in self.specific.items()}
        return OptimizerValueMap(self.shared[name], specifics)

    def _parsed(
        self, given: Values, keys: Mapping[str, str], inherited: Mapping[str, OptimizerValue]
    ) -> dict[str, OptimizerValue]:
        if not isinstance(given, Mapping):
            raise TypeError(
                f"{self.family} takes a dict that maps names to (value, isConst), such as "
                f"{{{next(iter(keys))!r}: (0.01, True)}}, not {given!r}."
            )
        values = dict(inherited)
        for key, value in given.items():
            if key not in keys:
                raise popart_exception(
                    f"Invalid {self.family} key {key!r}. Choose from {', '.join(keys)}."
                )
            values[keys[key]] = (
                value if isinstance(value, OptimizerValue) else OptimizerValue(value)
            )
        self._check(values)
        return values

    def _check(self, values: Mapping[str, OptimizerValue]) -> None:
        for name, value in values.items():
            words = _IN_WORDS.get(name, name)
            if np.isnan(value.val()):
                raise popart_exception(f"The {words} of {self.family} is not a number.")
            if name == "lossScaling" and value.val() == 0:
                raise popart_exception("Loss scaling cannot be 0. Use 1 for no scaling.")
            if name in ("eps", "velocityScaling") and value.val() <= 0:
                raise popart_exception(f"Non-positive {words} ({value.val():g}) in {self.family}.")
            if value.val() < 0:
                raise popart_exception(f"Negative {words} ({value.val():g}) in {self.family}.")
        if values["learningRate"] == OptimizerValue(0):
            raise popart_exception(
                f"Constant, zero learning rate in {self.family}. Nothing would ever be trained; "
                "give (0, False) for a rate that will change."
            )


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if that is not a constant zero."""

    family = "SGD"
    defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "lossScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        pyd: Values | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: Debug = "",
    ) -> None:
        super().__init__(
            pyd or {},
            clip_norm_settings,
            accumulatorAndMomentum=accumulatorAndMomentum,
            accum_type=accumType,
            accl1_type=accl1Type,
        )

    def momentums(self) -> OptimizerValueMap:
        """The momentum, by weight."""
        return self._map("momentum")

    def dampenings(self) -> OptimizerValueMap:
        """The share of a gradient that is held back, by weight."""
        return self._map("dampening")

    def velocityScalings(self) -> OptimizerValueMap:
        """The factor that the stored velocity carries, by weight."""
        return self._map("velocityScaling")

    def nesterov(self) -> OptimizerValueMap:
        """Whether momentum is Nesterov's (1) or not (0), by weight."""
        return self._map("nesterov")

    def _check(self, values: Mapping[str, OptimizerValue]) -> None:
        super()._check(values)
        if values["nesterov"].val() and values["dampening"].val():
            raise popart_exception("Nesterov momentum needs zero dampening.")


class ConstSGD(SGD):
    """`SGD` without momentum, whose values never change."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0,
        loss_scaling: float = 1,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    """Adam, AdamW, AdaMax and LAMB."""

    family, modes = "Adam", AdamMode
    defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
        "lossScaling": 1,
    }

    def __init__(
        self,
        values: Values | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Debug = "",
    ) -> None:
        super().__init__(
            values or {},
            clip_norm_settings,
            mode=mode,
            weight_decay_mode=weight_decay_mode,
            accum_type=accum_type,
            accl1_type=accl1_type,
            accl2_type=accl2_type,
            scaled_optimizer_state=scaled_optimizer_state,
        )

    def beta1s(self) -> OptimizerValueMap:
        """The decay of the first moment, by weight."""
        return self._map("beta1")

    def beta2s(self) -> OptimizerValueMap:
        """The decay of the second moment, by weight."""
        return self._map("beta2")

    def epss(self) -> OptimizerValueMap:
        """The term that keeps the divisor from zero, by weight."""
        return self._map("eps")

    def maxWeightNorms(self) -> OptimizerValueMap:
        """The cap on the weight's norm in LAMB's trust ratio, by weight."""
        return self._map("maxWeightNorm")


class Adaptive(Optimizer):
    """AdaGrad, RMSProp and AdaDelta."""

    family, modes = "Adaptive", AdaptiveMode
    defaults: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0,
        "alpha": 0.99,
        "momentum": 0,
        "eps": 1e-6,
        "lossScaling": 1,
    }

    def __init__(
        self,
        values: Values | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: Debug = "",
    ) -> None:
        super().__init__(
            values or {},
            (),
            mode=mode,
            weight_decay_mode=weight_decay_mode,
            accum_type=accum_type,
            accl1_type=accl1_type,
            accl2_type=accl2_type,
            accl3_type=accl3_type,
            rmsprop_tf_variant=rmsprop_tf_variant,
        )
        if rmsprop_tf_variant and mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise popart_exception(f"rmsprop_tf_variant needs an RMSProp mode, not {mode.name}.")

    def alphas(self) -> OptimizerValueMap:
        """The decay of the running averages, by weight."""
        return self._map("alpha")

    def momentums(self) -> OptimizerValueMap:
        """The momentum, by weight."""
        return self._map("momentum")

    def epss(self) -> OptimizerValueMap:
        """The term that keeps the divisor from zero, by weight."""
        return self._map("eps")
