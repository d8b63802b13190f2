"""Nodes that run as custom ops: those that the program has supplied, or that are built in."""

from typing import Any, Protocol

from torch import Tensor

from abele.functional.custom import registry
from abele.onnx.registry import Op


class _Call(Protocol):
    """What a custom op needs of the evaluation's `Call`."""

    @property
    def node(self) -> Any: ...
    def latest(self, position: int) -> Tensor: ...
    def store(self, position: int, value: Tensor) -> bool: ...


def find_custom_op(domain: str, name: str) -> Op | None:
    """The custom op of that name, as an entry like those of the table."""
    custom = registry.find(domain, name)
    if custom is None:
        return None

    def apply(*inputs: Tensor, call: _Call) -> tuple[Tensor, ...]:
        attributes = {k: v for k, v in call.node.attributes.items() if not k.startswith("__")}
        arguments = list(inputs)
        for position in custom.changes:
            arguments[position] = call.latest(position).detach().clone()
        results = custom(arguments, attributes)
        for position in custom.changes:
            call.store(position, arguments[position])
        return tuple(results)

    effect = bool(custom.changes)
    return Op(domain, name, 1, apply, widens=False, has_effect=effect, stores=custom.changes)
