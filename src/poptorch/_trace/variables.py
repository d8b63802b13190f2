"""A module's parameters and buffers: where they are, and how the engine is told of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from abele.base import torch_private
from abele.step import Variable
from poptorch._errors import Error
from poptorch._trace.dialect import held_dtype
from poptorch._trace.grouping import Grouping


@dataclass
class HostVariable:
    """A parameter or buffer, by the places in a module that hold it: several, if it is tied."""

    is_parameter: bool
    is_statistic: bool
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    grouping: Grouping | None = None

    @property
    def tensor(self) -> Tensor:
        table, key = self.places[0]
        tensor: Tensor = table[key]
        return tensor

    def find(self) -> Tensor | None:
        """The tensor, unless it has been removed from the module."""
        table, key = self.places[0]
        return table[key] if key in table else None  # noqa: SIM401 (TorchScript's has no `get`)

    def describe(self) -> Variable:
        shape, dtype = tuple(self.tensor.shape), held_dtype(self.tensor.dtype)
        if self.grouping is None:
            return Variable(shape, dtype)
        return Variable(shape[1:], dtype, self.grouping.groups)

    def for_replicas(self, tensor: Tensor) -> Tensor:
        """What to write to a session, given the host's form of this tensor or of a moment."""
        return tensor if self.grouping is None else self.grouping.spread(tensor)

    def for_host(self, stack: Tensor) -> Tensor:
        """The host's form of a stack that was read from a session."""
        return stack[0] if self.grouping is None else self.grouping.collect(stack)


class Modes(NamedTuple):
    """The flags of a module that compilation fixes, and that a program often changes afterwards."""

    training: dict[str, bool]
    requires_grad: dict[str, bool]

    @classmethod
    def of(cls, module: nn.Module) -> "Modes":
        return cls(
            {name: layer.training for name, layer in module.named_modules()},
            {name: tensor.requires_grad for name, tensor in module.named_parameters()},
        )

    def apply(self, module: nn.Module) -> None:
        for name, layer in module.named_modules():
            layer.training = self.training.get(name, layer.training)
        for name, tensor in module.named_parameters():
            tensor.requires_grad_(self.requires_grad.get(name, tensor.requires_grad))


def find_variables(
    module: nn.Module, groupings: Mapping[str, Grouping | None]
) -> dict[str, HostVariable]:
    """The parameters and buffers of `module`, each under the first of its names."""
    by_identity: dict[int, tuple[str, HostVariable]] = {}
    tables = ((torch_private.own_parameters, True), (torch_private.own_buffers, False))
    for table_of, is_parameter in tables:
        for prefix, layer in module.named_modules():
            is_statistic = not is_parameter and _keeps_statistics(layer)
            for key, tensor in table_of(layer).items():
                if tensor is None:
                    continue
                name = f"{prefix}.{key}" if prefix else key
                if nn.parameter.is_lazy(tensor):
                    raise Error(
                        f"{name} belongs to a lazy module and has no shape yet. "
                        "Call the module once on the host before you wrap it."
                    )
                if tensor.layout != torch.strided:
                    raise Error(
                        f"{name} is sparse, but parameters and buffers must be dense. Convert it "
                        "with to_dense(), or keep it in a plain attribute if it never changes."
                    )
                found = by_identity.setdefault(
                    id(tensor), (name, HostVariable(is_parameter, is_statistic))
                )
                found[1].places.append((table_of(layer), key))
                found[1].grouping = groupings.get(name, found[1].grouping)
    return dict(by_identity.values())


def _keeps_statistics(layer: nn.Module) -> bool:
    scripted = getattr(layer, "original_name", "") if isinstance(layer, ScriptModule) else ""
    return issubclass(getattr(nn, scripted, type(layer)), torch_private.BatchNorm)
