"""`abele.compile`: the front end for ordinary PyTorch, which promises what eager would do."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from abele.jit.function import Compiled
from abele.jit.reports import check, explain
from abele.jit.wrappers import compiled_module

__all__ = ["check", "compile", "explain"]


def compile(function: Callable[..., Any] | None = None, /, *, strict: bool = False) -> Any:
    """Make a function, a method or a module run as native code, with the effects that it has now.

        @abele.compile
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(net(x), y)
            loss.backward()
            optimizer.step()
            return loss.item()

    What cannot be compiled runs eagerly, with one warning. If `strict`, it raises `CaptureError`.
    """
    if function is None:
        return partial(compile, strict=strict)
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
