"""An optimizer's moments and settings in a session, as the dicts `ipu_state` and `ipu_param`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from abele.runtime import training
from abele.runtime.session import Session
from abele.step import names
from abele.step import optim as engine
from abele.step.tensor_ids import moment_id
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch._optimizer.reader import Reading, Values
from poptorch._optimizer_names import (
    LOSS_SCALES,
    SPECIFIC,
    UPDATE_FACTOR,
    Setting,
    agrees,
    settings_of,
)
from poptorch._trace.variables import HostVariable

Tensors = dict[str, Tensor]


class OptimizerState:
    """Reads and writes one session's optimizer by PopART's names."""

    def __init__(
        self,
        session: Session,
        variables: Mapping[str, HostVariable],
        optimized: Iterable[str],
        half_loss: bool,
    ):
        step = session.step
        assert step.optimizer is not None
        self.session, self._variables, self._optimizer = session, variables, step.optimizer
        self._scale_name = LOSS_SCALES[half_loss]
        self._resting = set(optimized).difference(step.trained)
        self._kept: Tensors = {}
        """The moments of the optimizer's weights that are not trained now, for when they are."""
        self._slots = {
            moment_id(step.optimizer.rules[weight], which, weight): (slot, variables[weight])
            for weight in step.trained
            for which, slot in training.moment_slots(session, weight).items()
        }

    def moments(self) -> Tensors:
        """A copy of `ipu_state`."""
        read = self.session.read
        found = {name: host.for_host(read(slot)) for name, (slot, host) in self._slots.items()}
        if self._optimizer.auto_scale:
            found[UPDATE_FACTOR] = torch.tensor(2.0 ** int(read(names.SCALE_EXPONENT)[0]))
        return found | self._kept

    def settings(self, values: Values, variable: frozenset[str] | None = None) -> dict[str, float]:
        """The numbers of `ipu_param`: all, or those that come from a `variable` argument."""
        divisor = values.loss_scale * self.session.step.layout.summands
        found = {
            name: setting.formula(values.hypers[group], divisor)
            for name, setting, group in self._settings()
            if variable is None or not variable.isdisjoint(setting.arguments.split())
        }
        if variable is None or "loss_scaling" in variable:
            found[self._scale_name] = values.loss_scale
        return found

    def mismatch(self, moments: Mapping[str, Tensor], settings: Mapping[str, Tensor]) -> str | None:
        """Why a saved state cannot be that of this model and optimizer, if it cannot."""
        for name in settings:
            _, specific, weight = name.partition(SPECIFIC)
            if specific and weight not in self._variables:
                return f"it has {name}, but the model has no parameter {weight}"
        for name, tensor in moments.items():
            weight = name.partition("___")[2]
            if name in self._slots:
                if list(tensor.shape) != (shape := self._shape(name)):
                    return f"its {name} has the shape {list(tensor.shape)} instead of {shape}"
            elif name == UPDATE_FACTOR:
                continue
            elif weight not in self._variables:
                return f"it has {name}, but the model has no parameter {weight}"
            elif weight in self.session.step.trained:
                return f"it has {name}, which this optimizer does not keep"
        if self._slots and self._slots.keys().isdisjoint(moments) and not self._at_rest(moments):
            return f"it has none of this optimizer's moments, such as {next(iter(self._slots))}"
        return None

    def write_moments(self, moments: Mapping[str, Tensor]) -> None:
        """Load an `ipu_state` that has no mismatch."""
        used = {*self._slots, *([UPDATE_FACTOR] if self._optimizer.auto_scale else [])}
        self._kept = self._at_rest(moments)
        unused = moments.keys() - used - self._kept.keys()
        _warn("The optimizer's state lacks these, which keep their values", used - {*moments})
        _warn("These parts of the optimizer's state are not used", unused)
        for name in self._slots.keys() & moments.keys():
            slot, host = self._slots[name]
            self.session.write(slot, host.for_replicas(moments[name]))
        if UPDATE_FACTOR in used & moments.keys():
            exponent = math.frexp(float(moments[UPDATE_FACTOR]))[1] - 1
            self.session.write(names.SCALE_EXPONENT, torch.tensor(exponent))

    def fitted(
        self, reading: Reading, loaded: Mapping[str, Tensor]
    ) -> tuple[Values, dict[str, float]]:
        """The values that a loaded `ipu_param` stands for, and its entries with gaps filled."""
        settings = {name: float(tensor) for name, tensor in loaded.items()}
        scale = next((settings[name] for name in LOSS_SCALES if name in settings), None)
        # A loss scale that is not in the state was left at its default.
        assumed = 1.0 if "loss_scaling" in reading.variable else reading.loss_scale
        start = self._rescaled(reading.values, scale or assumed)
        settings = self.settings(start, reading.variable) | settings
        values = self._fitted(start, settings)
        _warn(
            "These loaded settings differ from the optimizer's param_groups, and are used until "
            "the next setOptimizer()",
            self._differing(start, settings) - self._differing(values, settings),
        )
        _warn(
            "These loaded settings contradict others of their parameter group, and are not used",
            self._differing(values, settings),
        )
        if scale is None and assumed != reading.loss_scale:
            return self._rescaled(values, reading.loss_scale), {}
        return values, settings

    def _at_rest(self, moments: Mapping[str, Tensor]) -> Tensors:
        return {name: x for name, x in moments.items() if name.partition("___")[2] in self._resting}

    def _fitted(self, values: Values, settings: Mapping[str, float]) -> Values:
        """Each group takes the settings of its first weight."""
        hypers, done = list(values.hypers), set()
        divisor = values.loss_scale * self.session.step.layout.summands
        for name, setting, group in self._settings():
            if name in settings and (setting.name, group) not in done:
                done.add((setting.name, group))
                hypers[group] = setting.fitted(hypers[group], divisor, settings[name])
        return Values(tuple(hypers), values.loss_scale)

    def _differing(self, values: Values, settings: Mapping[str, float]) -> set[str]:
        own = self.settings(values)
        return {name for name in own.keys() & settings if not agrees(own[name], settings[name])}

    def _rescaled(self, values: Values, scale: float) -> Values:
        if agrees(scale, values.loss_scale):
            return values
        hypers: Sequence[engine.Hyper] = values.hypers
        if not any(getattr(rule, "combined", False) for rule in self._optimizer.rules.values()):
            hypers = [dataclasses.replace(hyper, velocity_scaling=scale) for hyper in hypers]
        return Values(tuple(hypers), scale)

    def _settings(self) -> Iterator[tuple[str, Setting, int]]:
        for weight in self.session.step.trained:
            for setting in settings_of(self._optimizer.rules[weight]):
                yield setting.name + SPECIFIC + weight, setting, self._optimizer.groups[weight]

    def _shape(self, name: str) -> list[int]:
        slot, host = self._slots[name]
        step = self.session.step
        rows = [max(host.grouping.rows) + 1] if host.grouping else []
        return [*rows, *step.program.slots[step.index[slot]].shape]


def _warn(text: str, names: set[str]) -> None:
    if names:
        listed = sorted(names)
        more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
        logger.warning("%s: %s%s.", text, ", ".join(listed[:5]), more)


def refusal(reason: str) -> Error:
    return Error(
        f"The loaded optimizer state is for another model or optimizer: {reason}. Load the state "
        "that belongs to this model, or start afresh by passing a new optimizer to setOptimizer()."
    )
