"""Compiles whole training steps: `abele.compile`, and the engine behind `poptorch` and `popart`."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(("compile", "explain"), "abele.integrations.frameworks"),
    "check": "abele.jit",
    **dict.fromkeys(
        ("AbeleError", "CaptureError", "CompilerError", "EagerWarning"), "abele.errors"
    ),
}
_MODULES = ("custom_ops", "devices", "errors")


def __getattr__(name: str) -> Any:
    """Public names are loaded on first use, so that the `abele` command starts without torch."""
    if name in _MODULES:
        return import_module(f"abele.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'abele' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_HOMES, *_MODULES]
