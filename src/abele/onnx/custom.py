"""Nodes that run as custom ops: those that the program has supplied, or that are built in."""

from typing import TYPE_CHECKING

from torch import Tensor

from abele import custom_ops
from abele.onnx.registry import Op

if TYPE_CHECKING:
    from abele.onnx.evaluation import Call


def find_custom_op(domain: str, name: str) -> Op | None:
    """The custom op of that name, as an entry like those of the table."""
    custom = custom_ops.find(domain, name)
    if custom is None:
        return None

    def apply(*inputs: Tensor, call: "Call") -> tuple[Tensor, ...]:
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
