"""Named spans of host code, which appear in traces made with `torch.profiler`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Channel:
    """A family of spans, each named `<channel>.<span>`."""

    def __init__(self, name: str):
        self._name = name

    def tracepoint(self, name: str) -> AbstractContextManager[Any]:
        """A context manager that is one span."""
        return torch.profiler.record_function(f"{self._name}.{name}")

    def instrument(self, obj: T, *methods: str) -> T:
        """Make a span of each call to the named methods of `obj`, and return `obj`."""
        for name in methods:
            setattr(obj, name, functools.partial(self._call, name, getattr(obj, name)))
        return obj

    def _call(self, name: str, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self.tracepoint(name):
            return method(*args, **kwargs)
