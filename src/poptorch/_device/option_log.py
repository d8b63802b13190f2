"""The lines that tell, at DEBUG, which options a model is compiled with."""

import logging
from enum import Enum
from typing import Any

from poptorch._logging import backend_logger
from poptorch.options import Options


def log_options(options: Options) -> None:
    """Log one line for each option, and for each entry of an option that is a collection."""
    if not backend_logger.isEnabledFor(logging.DEBUG):
        return
    for name, value in options.toDict().items():
        if isinstance(value, dict):
            lines = [f"set {name}[{key}] to {_text(item)}" for key, item in value.items()]
        elif isinstance(value, list | set):
            lines = [f"added {_text(item)} to {name}" for item in value]
        else:
            lines = [f"set {name} to value {_text(value)}"]
        for line in lines:
            backend_logger.debug("poptorch.Options %s", line)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value.value if isinstance(value, Enum) else value)
