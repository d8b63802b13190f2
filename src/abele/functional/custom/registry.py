"""Finds a custom op by its domain and name."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from abele.base.torch_private import Operator
from abele.functional.custom.builtin import built_in
from abele.functional.custom.library import LibraryOp
from abele.functional.custom.op import CustomOp, FunctionOp

Function = TypeVar("Function", bound=Callable[..., Any])

_functions: dict[tuple[str, str], tuple[Callable[..., Any], tuple[int, ...]]] = {}


def register(domain: str, name: str, changes: Sequence[int] = ()) -> Callable[[Function], Function]:
    """Make the decorated function of torch operators a custom op, in place of any earlier one.

    It takes the inputs by position and the attributes by name, and returns a tensor or several.
    `changes` lists the positions of the inputs that it changes in place.
    """

    def enter(function: Function) -> Function:
        _functions[domain, name] = function, tuple(changes)
        return function

    return enter


def find(domain: str, name: str) -> CustomOp | None:
    """The op that the program has supplied, or else the built-in one, if there is either."""
    op = _supplied(domain, name)
    if op is None:
        return built_in(domain, name)
    op.gradient = _supplied(domain, f"{name}Grad")
    return op


def namespace(domain: str) -> str:
    """The `torch.library` namespace of a domain's ops."""
    return re.sub(r"[^0-9A-Za-z]", "_", domain)


def _supplied(domain: str, name: str) -> CustomOp | None:
    if (domain, name) in _functions:
        return FunctionOp(domain, name, *_functions[domain, name])
    packet = getattr(getattr(torch.ops, namespace(domain), None), name, None)
    operator = getattr(packet, "default", None)
    return LibraryOp(domain, name, operator) if isinstance(operator, Operator) else None
