"""Questions about the nodes of a graph."""

from typing import Any

from torch import fx

_WITH_EFFECTS: set[object] = set()


def declare_effect(operator: object) -> None:
    """Say that `operator` matters even when its result is unused, so it is never pruned or merged."""
    _WITH_EFFECTS.add(operator)


def has_effect(node: fx.Node) -> bool:
    return node.target in _WITH_EFFECTS


def value(node: fx.Node) -> Any:
    """A stand-in for the node's result (a tensor, or a sequence of them): shape and dtype only."""
    return node.meta["val"]
