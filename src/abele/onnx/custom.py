"""Nodes that run as custom ops: those that the program has supplied, or that are built in."""

from typing import Any, Protocol

from torch import Tensor

from abele.capture.context import updates_follow
from abele.functional.custom import registry
from abele.onnx.registry import Op


class _Call(Protocol):
    """What a custom op needs of the evaluation's `Call`."""

    @property
    def node(self) -> Any: ...
    def source(self, position: int) -> Tensor: ...
    def latest(self, position: int) -> Tensor: ...
    def store(self, position: int, value: Tensor) -> bool: ...


def find_custom_op(domain: str, name: str) -> Op | None:
    """The custom op of that name, as an entry like those of the table."""
    custom = registry.find(domain, name)
    if custom is None:
        return None

    signature = custom.signature()

    def is_own(attribute: str) -> bool:
        """PopART's annotations start with two underscores, and so do a few attributes."""
        return not attribute.startswith("__") or bool(
            signature and attribute in signature.parameters
        )

    def apply(*inputs: Tensor, call: _Call) -> tuple[Tensor, ...]:
        attributes = {k: v for k, v in call.node.attributes.items() if is_own(k)}
        if custom.per_update and updates_follow():
            custom([call.source(position) for position in range(len(inputs))], attributes)
            return tuple(inputs[position].detach() for position in custom.changes)
        arguments = list(inputs)
        for position in custom.changes:
            arguments[position] = call.latest(position).detach().clone()
        results = custom(arguments, attributes)
        for position in custom.changes:
            call.store(position, arguments[position])
        return tuple(results)

    effect = bool(custom.changes)
    return Op(domain, name, 1, apply, widens=False, has_effect=effect, stores=custom.changes)
