"""Works out which layer, and which of the user's lines, an operator came from."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from torch import fx

from abele.base import torch_private

_NOT_THE_USER = {"torch", "abele", "poptorch", "popart", "popdist", "contextlib", "functools"}


class Origin(NamedTuple):
    scope: str = ""
    source: str = ""
    recomputed: bool = False
    """Whether the operator repeats an earlier one on purpose, so that the two are never merged."""
    stage: int | None = None
    """The stage of a pipeline that the operator belongs to."""

    @classmethod
    def of(cls, node: fx.Node) -> "Origin":
        return cls(**{name: node.meta[name] for name in cls._fields if name in node.meta})

    def __str__(self) -> str:
        """A phrase to follow the subject of a message, such as " in layer 'fc' at net.py:12"."""
        layer = f" in layer {self.scope!r}" if self.scope else ""
        return layer + (f" at {self.source}" if self.source else "")


class Origins:
    """Follows one capture. An operator of the backward pass has its forward twin's origin."""

    def __init__(self) -> None:
        self.layers: dict[int, str] = {}
        """The path of each module, by its `id`."""
        self.layer_at: Callable[[FrameType], str] | None = None
        """Names the layer that a frame runs, for a front end that has no list of them."""
        self.stage: int | None = None
        self.scopes: list[str] = []
        """The labels in force, outermost first."""
        self._by_autograd_number: dict[int, Origin] = {}
        self._fixed: Origin | None = None
        self._outside: set[int] = set()
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if _is_users(frame):
                self._outside.add(id(frame))
            frame = frame.f_back

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self.scopes.append(name)
        try:
            yield
        finally:
            self.scopes.pop()

    @contextmanager
    def fixed(self, origin: Origin) -> Iterator[None]:
        outer, self._fixed = self._fixed, origin
        try:
            yield
        finally:
            self._fixed = outer

    def here(self) -> Origin:
        if self._fixed is not None:
            return self._fixed
        number = torch_private.running_autograd_number()
        if number is not None:
            return self._by_autograd_number.get(number, Origin())
        origin = self._from_stack()
        self._by_autograd_number.setdefault(torch_private.newest_autograd_number(), origin)
        return origin

    def _from_stack(self) -> Origin:
        layer = source = ""
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame) not in self._outside and not (layer and source):
            if not source and _is_users(frame):
                source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if self.layers and not layer and frame.f_code.co_name == "forward":
                layer = self.layers.get(id(frame.f_locals.get("self")), "")
            elif self.layer_at and not layer:
                layer = self.layer_at(frame)
            frame = frame.f_back
        return Origin("/".join(filter(None, [*self.scopes, layer])), source, stage=self.stage)


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USER
