"""Reads a PyTorch or PopTorch optimizer's class and values. Its `step()` is never called."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.step import optim as engine
from poptorch import optim
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch._trace.variables import HostVariable
from poptorch.options import Options

# AdamW comes before Adam, which it inherits from.
KINDS: dict[str, tuple[type, ...]] = {
    "SGD": (torch.optim.SGD, optim.SGD),
    "AdamW": (torch.optim.AdamW, optim.AdamW),
    "Adam": (torch.optim.Adam, optim.Adam),
    "RMSprop": (torch.optim.RMSprop, optim.RMSprop),
    "LAMB": (optim.LAMB,),
}


class Values(NamedTuple):
    """All the numbers that an update uses."""

    hypers: tuple[engine.Hyper, ...]
    loss_scale: float


@dataclass(frozen=True)
class Reading:
    """An optimizer as it was when it was read."""

    kind: str
    rules: tuple[engine.Rule, ...]
    hypers: tuple[engine.Hyper, ...]
    members: tuple[tuple[Tensor, ...], ...]
    """These three have an item for each parameter group."""
    loss_scale: float
    max_grad_norm: float
    accumulator_dtype: torch.dtype
    variable: frozenset[str]
    """The arguments that PopTorch would not compile as constants. Here, any number can change."""

    @property
    def values(self) -> Values:
        return Values(self.hypers, self.loss_scale)

    def for_engine(
        self, variables: Mapping[str, HostVariable], options: Options
    ) -> engine.Optimizer:
        group_of = {id(x): number for number, group in enumerate(self.members) for x in group}
        trainable = {
            name: host.tensor
            for name, host in variables.items()
            if host.is_parameter and host.tensor.requires_grad
        }
        groups = {name: group_of[id(x)] for name, x in trainable.items() if id(x) in group_of}
        if left_out := [name for name in trainable if name not in groups]:
            logger.warning(
                "These parameters are in no group of the optimizer, so they are not trained: %s. "
                "Add them to it, or set their requires_grad to False.",
                ", ".join(left_out),
            )
        return engine.Optimizer(
            {name: self.rules[group] for name, group in groups.items()},
            groups,
            (engine.Clip(self.max_grad_norm),) if math.isfinite(self.max_grad_norm) else (),
            self.accumulator_dtype,
            options.Precision.stochastic_rounding,
            engine.AutoScale() if options.Training.automatic_loss_scaling else None,
        )

    def names_among(self, variables: Mapping[str, HostVariable]) -> list[str]:
        """The variables that are in any group."""
        members = {id(x) for group in self.members for x in group}
        return [name for name, host in variables.items() if id(host.tensor) in members]

    def groups_like(self, other: "Reading") -> bool:
        """Whether the same parameters are in each group."""
        mine, theirs = ([set(map(id, group)) for group in x.members] for x in (self, other))
        return mine == theirs

    def updates_like(self, other: "Reading") -> bool:
        """Whether the rules and all their numbers are the same."""
        mine, theirs = ((x.rules, x.values, x.max_grad_norm) for x in (self, other))
        return mine == theirs

    def check_replaces(self, compiled: "Reading") -> None:
        """Raise unless a program compiled for `compiled` computes this optimizer too."""
        if self.kind != compiled.kind:
            reason = f"It is {self.kind}, but the model was compiled for {compiled.kind}."
        elif len(self.rules) != len(compiled.rules):
            reason = f"It has {len(self.rules)} parameter groups, not {len(compiled.rules)}."
        elif self.max_grad_norm != compiled.max_grad_norm:
            reason = f"Its max_grad_norm is {self.max_grad_norm}, not {compiled.max_grad_norm}."
        elif self.accumulator_dtype != compiled.accumulator_dtype:
            reason = f"Its accum_type is not {compiled.accumulator_dtype}."
        elif not all(map(_computes, compiled.rules, self.rules)):
            reason = f"It needs {self.rules}, but the model was compiled for {compiled.rules}."
        else:
            return
        raise Error(
            f"New optimizer is not a valid replacement. {reason} Call destroy() to compile again."
        )


def _computes(compiled: engine.Rule, wanted: engine.Rule) -> bool:
    plain = isinstance(compiled, engine.Momentum) and isinstance(wanted, engine.Descent)
    return compiled == wanted or plain


def read_optimizer(optimizer: torch.optim.Optimizer) -> Reading:
    kind = _kind_of(optimizer)
    groups = optimizer.param_groups
    if any(group.get("amsgrad") for group in groups):
        raise ValueError("Only non-amsgrad Adam and AdamW are supported. Leave amsgrad False.")
    if len({bool(group.get("centered")) for group in groups}) > 1:
        raise AssertionError(
            "All parameter groups of RMSprop must have the same value of centered."
        )
    loss_scale = float(getattr(optimizer, "loss_scaling", 1))
    if loss_scale <= 0:
        raise ValueError(f"loss_scaling must be positive, but it is {loss_scale}.")
    return Reading(
        kind,
        tuple(_rule(kind, optimizer, group) for group in groups),
        tuple(_hyper(optimizer, group, loss_scale) for group in groups),
        tuple(tuple(group["params"]) for group in groups),
        loss_scale,
        float(getattr(optimizer, "max_grad_norm", math.inf)),
        _dtype(optimizer, "accum_type"),
        _variable(optimizer, kind),
    )


def _kind_of(optimizer: torch.optim.Optimizer) -> str:
    for kind, classes in KINDS.items():
        if isinstance(optimizer, classes):
            return kind
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}. Use one of {', '.join(KINDS)}."
    )


def _variable(optimizer: torch.optim.Optimizer, kind: str) -> frozenset[str]:
    if isinstance(optimizer, optim.Optimizer):
        return frozenset(optimizer.variable_attrs._variable_attributes)
    defaults, groups = _torch_defaults(KINDS[kind][0]), optimizer.param_groups
    changed = (name for name, usual in defaults.items() if any(g[name] != usual for g in groups))
    return frozenset(("lr", *changed))


@cache
def _torch_defaults(kind: type) -> dict[str, float]:
    parameters = inspect.signature(kind).parameters
    names = ("momentum", "dampening", "weight_decay", "eps")
    return {name: parameters[name].default for name in names if name in parameters}


def _dtype(optimizer: torch.optim.Optimizer, name: str) -> torch.dtype:
    return getattr(optimizer, name, torch.float32)


def _has_momentum(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any group has momentum, or has been told that it may be given some later."""
    variable = isinstance(optimizer, optim.Optimizer) and not optimizer.variable_attrs.isConstant(
        "momentum"
    )
    return variable or any(group["momentum"] != 0 for group in optimizer.param_groups)


def _rule(kind: str, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> engine.Rule:
    first = _dtype(optimizer, "first_order_momentum_accum_type")
    second = _dtype(optimizer, "second_order_momentum_accum_type")
    if kind == "SGD":
        if not _has_momentum(optimizer):
            return engine.Descent()
        combined = getattr(optimizer, "use_combined_accum", False)
        dtype = None if combined else _dtype(optimizer, "velocity_accum_type")
        return engine.Momentum(bool(group["nesterov"]), combined, dtype)
    if kind == "RMSprop":
        return engine.Adaptive(
            "centered" if group["centered"] else "rmsprop",
            momentum=_has_momentum(optimizer),
            tensorflow=getattr(optimizer, "use_tf_variant", False),
            square_dtype=first,
            mean_dtype=second,
        )
    if isinstance(optimizer, optim.LAMB):
        return engine.Adam("lamb", True, optimizer.bias_correction, first, second)
    decoupled = group.get("decoupled_weight_decay", kind == "AdamW")
    return engine.Adam("adam", decoupled, True, first, second)


def _hyper(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], loss_scale: float
) -> engine.Hyper:
    plain = ("lr", "weight_decay", "momentum", "dampening", "eps", "max_weight_norm")
    values: dict[str, Any] = {name: float(group[name]) for name in plain if name in group}
    if "betas" in group:
        values["beta1"], values["beta2"] = map(float, group["betas"])
    if "alpha" in group:
        values["beta2"] = float(group["alpha"])
    combined = getattr(optimizer, "use_combined_accum", False)
    values["velocity_scaling"] = float(group.get("velocity_scaling", 1)) if combined else loss_scale
    return engine.Hyper(**values, maximize=bool(group.get("maximize")))
