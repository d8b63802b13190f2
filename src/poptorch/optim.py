"""PyTorch's optimizers with PopTorch's extra arguments, and LAMB.

An executor reads the class and values of an optimizer, and never calls its `step()`. An argument
left as `None` takes its usual default and counts as constant in `variable_attrs`.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from abele.step import optim as rules
from poptorch._logging import logger
from poptorch._optimizer_names import LOSS_SCALES, agrees

_Tensors = dict[str, Tensor] | None
_DeviceState = tuple[_Tensors, _Tensors]

_MOMENT_TYPES = {
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class VariableAttributes:
    """Which of an optimizer's values are meant to change after compilation."""

    def __init__(self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]):
        self._variable_attributes = list(variable_attributes)
        self._allowed_attributes = list(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        """Whether `attr` is constant, as an argument left out of the constructor is at first."""
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        """Make `attr` constant."""
        self._check(attr)
        self._variable_attributes = [name for name in self._variable_attributes if name != attr]

    def markAsVariable(self, attr: str) -> None:
        """Make `attr` variable."""
        self._check(attr)
        if self.isConstant(attr):
            self._variable_attributes.append(attr)

    def _check(self, attr: str) -> None:
        if attr not in self._allowed_attributes:
            raise AssertionError(
                f"Unknown attribute {attr}. This optimizer has {self._allowed_attributes}."
            )


class Optimizer(torch.optim.Optimizer):
    """What the optimizers of this module share: `variable_attrs`, and state kept on a device."""

    # PopTorch's own arguments with their defaults. Each becomes an attribute of the optimizer.
    _extras: ClassVar[dict[str, Any]] = {}

    # The executor that trains with this optimizer sets the first, and takes the second.
    _device_state: Callable[[], _DeviceState] | None = None
    _loaded_state: _DeviceState | None = None

    variable_attrs: VariableAttributes
    loss_scaling: float

    def _take_extras(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Keep the extras among a constructor's `locals()`; return the others that were given."""
        allowed = [name for name in arguments if name not in ("self", "params", "__class__")]
        given = {name: arguments[name] for name in allowed if arguments[name] is not None}
        self.variable_attrs = VariableAttributes(given, allowed)
        for name, default in self._extras.items():
            value = given.pop(name, default)
            if name.endswith("accum_type") and value not in (torch.float32, torch.float16):
                raise AssertionError(f"{name} must be torch.float32 or torch.float16, not {value}.")
            setattr(self, name, value)
        if "betas" in given:
            given["betas"] = tuple(float(beta) for beta in given["betas"])
        return given

    def _current_state(self) -> _DeviceState:
        if self._loaded_state is not None:
            return self._loaded_state
        return self._device_state() if self._device_state else (None, None)

    def state_dict(self) -> dict[str, Any]:
        """Torch's dict, plus the device's `ipu_state` (moments) and `ipu_param` (settings)."""
        ipu_state, ipu_param = _copied(self._current_state())
        return {**super().state_dict(), "ipu_state": ipu_state, "ipu_param": ipu_param}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict()` gave. It reaches the device before the next update."""
        if "ipu_state" not in state_dict or "ipu_param" not in state_dict:
            raise RuntimeError(
                "Only IPU optimizer states can be loaded onto the IPU. "
                "This one was not made by the state_dict() of a poptorch.optim optimizer."
            )
        super().load_state_dict(state_dict)
        self._loaded_state = _unless_empty((state_dict["ipu_state"], state_dict["ipu_param"]))
        # The loss scale is in no parameter group, but the moments can depend on it.
        for name in (state_dict["ipu_param"] or {}).keys() & LOSS_SCALES:
            scale = float(state_dict["ipu_param"][name])
            if scale > 0 and not agrees(scale, self.loss_scaling):
                self.loss_scaling = scale
            self.variable_attrs.markAsVariable("loss_scaling")

    def get_state_dict(self) -> dict[str, Any]:
        """Another name for `state_dict`."""
        return Optimizer.state_dict(self)

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Another name for `load_state_dict`."""
        Optimizer.load_state_dict(self, state)

    def has_state(self) -> bool:
        """Whether it has the state of a device: from a compiled model, or from a checkpoint."""
        return all(part is not None for part in self._current_state())

    def __copy__(self) -> Self:
        """Another handle on the same state, which a deep copy would duplicate."""
        twin = object.__new__(type(self))
        names = (*self._extras, "variable_attrs", "_device_state", "_loaded_state")
        twin.__setstate__(
            {**super().__getstate__(), **{name: getattr(self, name) for name in names}}
        )
        return twin

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in (*self._extras, "variable_attrs")}
        kept["_loaded_state"] = _unless_empty(self._current_state())
        return {**super().__getstate__(), **kept}


def _copied(state: _DeviceState) -> _DeviceState:
    first, second = (
        None if part is None else {name: tensor.clone() for name, tensor in part.items()}
        for part in state
    )
    return first, second


def _unless_empty(state: _DeviceState) -> _DeviceState | None:
    return None if all(part is None for part in state) else _copied(state)


class SGD(Optimizer, torch.optim.SGD):
    """Stochastic gradient descent. On a device, `dampening` also acts on the first update."""

    _extras: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ):
        given = self._take_extras(dict(locals()))
        scaling = given.pop("velocity_scaling", 1.0)
        super().__init__(params, **given)
        if use_combined_accum:
            for group in (self.defaults, *self.param_groups):
                group.setdefault("velocity_scaling", scaling)
        elif velocity_scaling is not None:
            logger.warning("velocity_scaling is ignored, because use_combined_accum is not True.")


class Adam(Optimizer, torch.optim.Adam):
    """Adam, with weight decay added to the gradient."""

    _extras: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        **_MOMENT_TYPES,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ):
        super().__init__(params, **self._take_extras(dict(locals())))


class AdamW(Optimizer, torch.optim.AdamW):
    """Adam with decoupled weight decay. As on an IPU, `bias_correction` is always applied."""

    _extras: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        "bias_correction": True,
        **_MOMENT_TYPES,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ):
        super().__init__(params, **self._take_extras(dict(locals())))


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop. On a device, `use_tf_variant` selects TensorFlow's form of the update."""

    _extras: ClassVar[dict[str, Any]] = {
        "loss_scaling": 1.0,
        **_MOMENT_TYPES,
        "use_tf_variant": False,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ):
        super().__init__(params, **self._take_extras(dict(locals())))


class LAMB(Optimizer, torch.optim.Optimizer):
    """AdamW's step, rescaled for each tensor by its trust ratio (You et al., 2019)."""

    _extras: ClassVar[dict[str, Any]] = {
        "bias_correction": True,
        "loss_scaling": 1.0,
        **_MOMENT_TYPES,
    }

    bias_correction: bool

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ):
        given = self._take_extras(dict(locals()))
        defaults = {
            "lr": 1e-3,
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": 1e-2,
            "max_weight_norm": 65500.0,
        }
        super().__init__(params, defaults | given)
        self.max_weight_norm = self.defaults["max_weight_norm"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters on the host, from their `.grad`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        rule = rules.Adam("lamb", bias_correction=self.bias_correction)
        for group in self.param_groups:
            hyper = rules.Hyper(
                lr=float(group["lr"]),
                weight_decay=group["weight_decay"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                max_weight_norm=group["max_weight_norm"],
            ).pack()
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, rule, rules.Values(*hyper.to(weight.device)))
        return loss

    @torch.no_grad()
    def _update(self, weight: Any, rule: rules.Rule, hyper: rules.Values) -> None:
        stored = self.state[weight] or rule.initial(weight, hyper)
        moments = {name: moment.float() for name, moment in stored.items()}
        operands = rules.Operands(weight.float(), weight.grad.float(), moments, hyper)
        updated, self.state[weight] = rule.update(operands, None)
        weight.copy_(updated)
