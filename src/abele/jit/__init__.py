"""`abele.compile`: the front end for ordinary PyTorch, which promises what eager would do."""

from collections.abc import Callable
from typing import Any

from torch import nn

from abele.jit.function import Compiled
from abele.jit.reports import check, explain
from abele.jit.wrappers import compiled_module

__all__ = ["check", "compile", "explain"]


def compile(function: Callable[..., Any], /, *, strict: bool = False) -> Any:
    """`abele.compile`, for a function, a method or a module."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(compile(function.__func__, strict=strict))
    if isinstance(function, type) or not callable(function):
        raise TypeError(
            f"abele.compile takes a function, a method or a module, but got {function!r}."
        )
    function = getattr(function, "_abele_compiled", function)
    function = function.__wrapped__ if isinstance(function, Compiled) else function
    compiled = Compiled(function, strict)
    return compiled_module(function, compiled) if isinstance(function, nn.Module) else compiled
