"""What is said about an optimizer when it is read: warnings, and its values at DEBUG."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from abele.base import torch_private
from abele.ir.graph import tensors_of
from poptorch import optim
from poptorch._logging import backend_logger, logger
from poptorch._optimizer.reader import KINDS, Reading

_LOGGED = {
    "lr": ["learningRate"],
    "weight_decay": ["weightDecay"],
    "momentum": ["momentum"],
    "dampening": ["dampening"],
    "velocity_scaling": ["velocityScaling"],
    "nesterov": ["nesterov"],
    "betas": ["beta1", "beta2"],
    "eps": ["eps"],
    "alpha": ["alpha"],
    "max_weight_norm": ["maxWeightNorm"],
}
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
"""What torch's schedulers keep in an optimizer's groups. They also wrap its `step`."""


class OptimizerWarnings:
    """Warns, once for each message, of what an executor ignores in the optimizers given to it."""

    def __init__(self, first: torch.optim.Optimizer, relaxed: bool):
        self._attributes = set(vars(first))
        self._group_keys = set(first.defaults).union(*first.param_groups)
        self._level = logging.DEBUG if relaxed else logging.WARNING
        self._said: set[str] = set()

    def check(self, optimizer: torch.optim.Optimizer, kind: str) -> None:
        if type(optimizer) not in KINDS[kind]:
            self.warn(
                "Poptorch does not run Python optimizer code directly, so "
                f"{type(optimizer).__name__} acts as {kind}."
            )
        self.check_unused(optimizer)
        own = {name for name in vars(optimizer) if not name.startswith("_")}
        if isinstance(optimizer, optim.Optimizer):
            own -= {"variable_attrs", *optimizer._extras}
        known = self._group_keys
        if _has_scheduler(optimizer):
            own, known = own - {"step"}, known | _SCHEDULER_KEYS
        self._unexpected("optimizer attribute", kind, own - self._attributes)
        keys = optimizer.defaults.keys() - self._group_keys
        self._unexpected("default group variable", kind, keys)
        for number, group in enumerate(optimizer.param_groups):
            self._unexpected(f"group {number} attribute", kind, group.keys() - known)

    def check_unused(self, optimizer: torch.optim.Optimizer) -> None:
        if torch_private.has_step_code(optimizer):
            self.warn(
                "An executor never calls the optimizer's step(), so its step hooks, and any step "
                "that was assigned to it, are not run. To clip gradients, use max_grad_norm of a "
                "poptorch.optim optimizer. To run any code around the step, use abele.compile."
            )
        if next(tensors_of(optimizer.state), None) is not None:
            self.warn(
                "The optimizer has moments from step() on the host, which an executor does not "
                "use. To resume training, load the state of a poptorch.optim optimizer."
            )

    def warn(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)

    def _unexpected(self, what: str, kind: str, names: Iterable[str]) -> None:
        if listed := sorted(names):
            self.warn(
                f"Ignoring unexpected {what} in {kind.upper()} optimizer: {listed}", self._level
            )


def _has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    is_wrapped = callable(vars(optimizer).get("step"))
    return is_wrapped and all("initial_lr" in group for group in optimizer.param_groups)


def described(optimizer: torch.optim.Optimizer, reading: Reading) -> list[str]:
    """A line for the whole optimizer and one for each group. Empty unless they would be logged."""
    if not backend_logger.isEnabledFor(logging.DEBUG):
        return []
    kind, variable = reading.kind.upper(), set(reading.variable)
    fixed: dict[str, Any] = {}
    if kind == "SGD":
        combined = getattr(optimizer, "use_combined_accum", False)
        kind += "1" if combined else "2"
        if not combined:
            fixed["velocity_scaling"] = reading.loss_scale
            variable.discard("velocity_scaling")
            variable |= {"velocity_scaling"} if "loss_scaling" in variable else set()
    whole = [
        f"default{item[0].upper()}{item[1:]}"
        for item in _items(optimizer.defaults | fixed, variable)
    ]
    whole.append(_item("lossScaling", reading.loss_scale, "loss_scaling" in variable))
    subjects = {"graph": whole} | {
        f"group {number}": _items(group | fixed, variable)
        for number, group in enumerate(optimizer.param_groups)
    }
    tail = _types(optimizer, reading)
    return [
        f"Updating {subject} optimizer with {', '.join([kind, *sorted(items), *tail])}"
        for subject, items in subjects.items()
    ]


def _items(group: Mapping[str, Any], variable: set[str]) -> list[str]:
    return [
        _item(name, value, key in variable)
        for key, names in _LOGGED.items()
        if key in group
        for name, value in zip(names, group[key] if key == "betas" else [group[key]], strict=True)
    ]


def _item(name: str, value: Any, is_variable: bool) -> str:
    return f"{name}={float(value):g}{'' if is_variable else ' (const)'}"


def _types(optimizer: torch.optim.Optimizer, reading: Reading) -> list[str]:
    first = "velocity" if reading.kind == "SGD" else "first_order_momentum"
    attributes = {
        "accumType": "accum_type",
        "firstOrderMomentumAccumType": f"{first}_accum_type",
        "secondOrderMomentumAccumType": "second_order_momentum_accum_type",
    }
    types = [
        f"{name}={str(getattr(optimizer, attribute, torch.float32)).removeprefix('torch.')}"
        for name, attribute in attributes.items()
    ]
    variant = int(getattr(optimizer, "use_tf_variant", False))
    return [*types, f"useTfVariant={variant}", f"maxGradNorm={reading.max_grad_norm:g}"]
