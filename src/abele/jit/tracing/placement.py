"""Says on which device eager would have each tensor of a step, and refuses what is not certain.

The graph knows no devices. If any tensor is on a GPU, all of the graph runs there, and only the
places of its inputs and results matter.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.ir.graph import Rules, rule_table, tensors_of
from abele.jit.tracing.attempt import Attempt

aten = torch.ops.aten

CPU = torch.device("cpu")
GPU_TYPES = {"cuda"}

_HARMLESS = {
    *("is_available", "is_initialized", "is_bf16_supported", "device_count", "synchronize"),
    *("is_current_stream_capturing", "current_accelerator", "current_stream", "is_capturing"),
}
"""The functions of `torch.cuda`, `torch.accelerator` and streams that a program can do without."""


def _resolved(device: torch.device) -> torch.device:
    """The device that "cuda" means now."""
    return torch.empty(0, device=device).device


class Placement:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.gpu: torch.device | None = None
        """The one that the step has used, if any."""
        self._unindexed: dict[torch.device, torch.device] = {}
        self._gpu_call = ""

    def note(self, device: torch.device) -> torch.device:
        """Where a tensor is that the step has on `device`, or asks for there."""
        attempt = self._attempt
        if device.type in ("cpu", "meta"):
            return CPU
        if device.type not in GPU_TYPES:
            attempt.refuse(f"A tensor is on {device}", "Only the CPU and CUDA are compiled for.")
        if device.index is None:
            device = self._unindexed.get(device) or self._resolve(device)
        if self.gpu not in (None, device):
            attempt.refuse(f"Tensors are on both {self.gpu} and {device}", "Use one GPU.")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            attempt.refuse("A tensor is on a GPU in a job of several processes", "")
        self.gpu = device
        return device

    def _resolve(self, device: torch.device) -> torch.device:
        checks = self._attempt.checks
        with torch_private.without_dispatch_modes():
            found = self._unindexed[device] = _resolved(device)
        now = checks.call(_resolved, checks.constant(device))
        checks.require(f"{now} == {checks.constant(found)}", "the current GPU")
        return found

    def of_results(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], outer: torch.device | None
    ) -> torch.device:
        """Where an operator's results go. `outer` is for the one whose rule calls it, if any."""
        tensors = list(tensors_of((args, kwargs)))
        used = [self.note(x.device) for x in tensors if not x.is_cpu]
        asked = kwargs.get("device") or next((x for x in args if type(x) is torch.device), None)
        if outer is not None and not tensors and asked in (None, CPU):
            return outer  # Rules make their tensors with no thought of devices.
        device = self.note(asked) if asked else used[0] if used else CPU
        if device != CPU:
            self._require_portable(operator)
        return device

    def _require_portable(self, operator: Any) -> None:
        name, refuse = torch_private.operator_name(operator), self._attempt.refuse
        if torch.Tag.nondeterministic_seeded in operator.tags:
            refuse(f"{name} draws from a GPU's generator", "Draw outside, and pass the tensor in.")
        known = operator.namespace in ("aten", "abele") and torch_private.runs_on_cpu(operator)
        if not (known or operator in PORTABLE):
            refuse(f"The operator {name} is not compiled for a GPU")

    def note_call(self, function: Any) -> None:
        """Remember a call that asks about a GPU or acts on one, other than through tensors."""
        if type(function) is types.FunctionType:
            module = str(function.__module__)
            about = module.startswith(("torch.cuda", "torch.accelerator")) and ".amp" not in module
        else:
            is_method = type(function) is types.MethodDescriptorType
            about = is_method and issubclass(function.__objclass__, torch.Stream | torch.Event)
        if about and function.__name__ not in _HARMLESS:
            self._gpu_call = function.__qualname__

    def require_followed(self) -> None:
        """Once the step has run, refuse it if it has used a GPU in a way that is not recorded."""
        if self.gpu is not None and self._gpu_call:
            self._attempt.refuse(f"The GPU's {self._gpu_call} is called, which cannot be followed")


PORTABLE: Rules = {}
"""Rules that record operators which torch calls only for a GPU as those that it has for both."""
_rule = rule_table(PORTABLE)


@_rule(aten.cudnn_batch_norm.default)
def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *aten.native_batch_norm.default(x, *args), x.new_zeros(0, dtype=torch.uint8)


@_rule(aten.cudnn_batch_norm_backward.default)
def _batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> Any:
    *tensors, eps, _ = args
    return aten.native_batch_norm_backward.default(grad, x, *tensors, True, eps, [True] * 3)


def _from_half(forward: Any, backward: Any) -> None:
    """A GPU's softmax can take float16 and give float32."""

    def widen(x: Tensor, dim: int, widens: bool) -> Any:
        return forward(x.float(), dim, False) if widens else NotImplemented

    def narrow(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Any:
        if grad.is_cpu or dtype == grad.dtype:
            return NotImplemented
        return backward(grad, result, dim, grad.dtype).to(dtype)

    PORTABLE[forward], PORTABLE[backward] = widen, narrow


_from_half(aten._softmax.default, aten._softmax_backward_data.default)
_from_half(aten._log_softmax.default, aten._log_softmax_backward_data.default)
