"""Named spans of host code for `torch.profiler`, and the place of an executor's own profile."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch

from abele.report import requested_folder
from poptorch.options import Options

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


def report_folder(options: Options, training: bool) -> Path | None:
    """Where an executor's profile goes, if `enableProfiling` or the engine options ask for one."""
    return requested_folder(
        getattr(options, "model_name", "training" if training else "inference"),
        options._Popart.options.get("engineOptions", {}),
        getattr(options, "profile_dir", None),
    )
