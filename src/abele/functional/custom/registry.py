"""Finds a custom op by its domain and name."""

import re

import torch

from abele.base.torch_private import Operator
from abele.functional.custom.builtin import built_in
from abele.functional.custom.library import LibraryOp
from abele.functional.custom.op import CustomOp, Functions
from abele.functional.custom.ports import PORTS

_functions = Functions()
register = _functions.register


def find(domain: str, name: str) -> CustomOp | None:
    """The op that the program has supplied, or else a built-in one or a port."""
    op = _supplied(domain, name)
    if op is None:
        return built_in(domain, name) or PORTS.find(domain, name)
    op.gradient = _supplied(domain, f"{name}Grad")
    return op


def namespace(domain: str) -> str:
    """The `torch.library` namespace of a domain's ops."""
    return re.sub(r"[^0-9A-Za-z]", "_", domain)


def _supplied(domain: str, name: str) -> CustomOp | None:
    if op := _functions.find(domain, name):
        return op
    packet = getattr(getattr(torch.ops, namespace(domain), None), name, None)
    operator = getattr(packet, "default", None)
    return LibraryOp(domain, name, operator) if isinstance(operator, Operator) else None
