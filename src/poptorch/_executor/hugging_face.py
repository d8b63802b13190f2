"""Tells users of transformers who reach for an executor what to use instead."""

import warnings
from functools import wraps
from typing import Any

from abele.errors import EagerWarning


class NotOnTheClass:
    """A `Trainer` reads `forward` from its model's class. An executor's is its module's."""

    def __get__(self, executor: Any, owner: type) -> Any:
        if executor is not None:
            return executor.__getattr__("forward")
        raise AttributeError(
            f"{owner.__name__} is not a torch.nn.Module, and its class has no 'forward'. Give a "
            "framework's Trainer the plain model, and call abele.compile(trainer)."
        )


def warning_if_eager(generate: Any) -> Any:
    """That of transformers calls the module, and never the executor."""
    if str(getattr(generate, "__module__", "")).partition(".")[0] not in ("transformers", "peft"):
        return generate

    @wraps(generate)
    def warning(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            "generate runs eagerly, since it calls the module and not the executor. Use "
            'abele.compile(model).generate(..., cache_implementation="static").',
            EagerWarning,
            stacklevel=2,
        )
        return generate(*args, **kwargs)

    return warning
