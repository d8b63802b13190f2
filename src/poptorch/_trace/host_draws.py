"""Notices random numbers that `forward` draws in Python, and that so become constants."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from poptorch._logging import logger

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class HostDraws:
    """Watches the global generators, and those in the attributes of `module`'s layers."""

    def __init__(self, module: nn.Module):
        self._own = {
            f"{type(layer).__name__}.{key}": item
            for layer in module.modules()
            for key, item in vars(layer).items()
            if isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom)
        }
        self._drawn: set[str] = set()
        self._before = self._states()

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """For code that does run again at every call."""
        self._note()
        yield
        self._before = self._states()

    def warn(self) -> None:
        self._note()
        if self._drawn:
            logger.warning(
                "Numbers were drawn from %s while forward was compiled. Its Python code runs only "
                "once, so every call uses those same numbers. Draw them with torch.rand and its "
                "kin, or pass them as inputs.",
                " and ".join(sorted(self._drawn)),
            )

    def _note(self) -> None:
        self._drawn |= {name for name, now in self._states().items() if now != self._before[name]}

    def _states(self) -> dict[str, bytes]:
        generators = {"random": random, "np.random": np.random, **self._own}
        return {name: pickle.dumps(_state(item)) for name, item in generators.items()}


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
