"""A module's parameters and buffers: where they are, and their stand-ins during compilation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from abele.base import torch_private
from abele.capture import Traced, current
from abele.ir.graph import ancestors
from abele.step import Variable
from poptorch._errors import Error
from poptorch._logging import logger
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
        return table.get(key)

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
            is_statistic = not is_parameter and isinstance(layer, torch_private.BatchNorm)
            for key, tensor in table_of(layer).items():
                if tensor is None:
                    continue
                name = f"{prefix}.{key}" if prefix else key
                if nn.parameter.is_lazy(tensor):
                    raise Error(
                        f"{name} belongs to a lazy module and has no shape yet. "
                        "Call the module once on the host before you wrap it."
                    )
                found = by_identity.setdefault(
                    id(tensor), (name, HostVariable(is_parameter, is_statistic))
                )
                found[1].places.append((table_of(layer), key))
                found[1].grouping = groupings.get(name, found[1].grouping)
    return dict(by_identity.values())


@contextmanager
def substituted(
    module: nn.Module, variables: Mapping[str, HostVariable], twins: Mapping[str, Tensor]
) -> Iterator[None]:
    """Put `twins` in place of the module's tensors, and leave the module as it was afterwards."""
    layers = list(module.modules())
    tables = [
        f(layer)
        for layer in layers
        for f in (torch_private.own_parameters, torch_private.own_buffers)
    ]
    saved_tables = [dict(table) for table in tables]
    saved_attributes = [dict(vars(layer)) for layer in layers]
    try:
        for name, host in variables.items():
            if host.is_parameter:
                torch_private.mark_as_parameter(twins[name])
            for table, key in host.places:
                table[key] = twins[name]
        yield
        for name, host in variables.items():
            _check_still_there(name, host, twins[name])
        for layer, before in zip(layers, saved_attributes, strict=True):
            _warn_of_lost_state(layer, before)
    finally:
        for table, saved in zip(tables, saved_tables, strict=True):
            table.clear()
            table.update(saved)
        for layer, before in zip(layers, saved_attributes, strict=True):
            _settle_attributes(vars(layer), before)


def _check_still_there(name: str, host: HostVariable, twin: Tensor) -> None:
    kind = "Parameter" if host.is_parameter else "Buffer"
    for table, key in host.places:
        now = table.get(key)
        if now is None:
            raise Error(f"{kind} {name} is removed from the model when calling the forward method.")
        if now is not twin and host.is_statistic:
            twin.copy_(now.detach())
        elif now is not twin:
            raise Error(
                f"{kind} {name} is reassigned within the model when calling the forward method. "
                f"This is not supported. Consider using self.{name}.copy_(src) to copy data from a "
                "source tensor, where src is the name of the source tensor."
            )


def _warn_of_lost_state(layer: nn.Module, before: Mapping[str, Any]) -> None:
    """Point out each plain attribute that `forward` updates from its old value and from data."""
    recorder = current()
    for key, real in before.items():
        old = recorder.substitute_for(real) if isinstance(real, Tensor) else None
        new = vars(layer).get(key)
        new = old if new is real else new
        if old is None or not isinstance(new, Traced) or new.level not in recorder.tape.levels:
            continue
        node = recorder.node(new)
        carries = old.changed or (new is not old and recorder.node(old) in ancestors([node]))
        if carries and not recorder.tape.is_static(node):
            logger.warning(
                "forward changes %s.%s, but every micro-batch starts from the value that it has "
                "now. To keep the change, make it a buffer and change it in place.",
                type(layer).__name__,
                key,
            )


def _settle_attributes(attributes: dict[str, Any], before: Mapping[str, Any]) -> None:
    """Give values to the tensors that forward cached in attributes, or else undo the caching."""
    recorder = current()
    for key, item in list(attributes.items()):
        if isinstance(item, Traced) and item.tape is recorder.tape:
            value = recorder.constant_value(item) if item.level in item.tape.levels else None
            attributes[key] = before.get(key, item) if value is None else value
