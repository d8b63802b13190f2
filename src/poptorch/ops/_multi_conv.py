"""`MultiConv`, which on an IPU plans independent convolutions together."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch

from abele.capture import active
from poptorch._errors import Error
from poptorch.enums import MultiConvPlanType

_inside: ContextVar[bool] = ContextVar("inside_multi_conv", default=False)


class MultiConv:
    """A block of convolutions. It is checked as on an IPU, and has no effect here.

    Its settings tune an IPU's memory, and are only stored, in `settings`.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self._before = 0

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        """The share of a tile's memory for all the convolutions, or for each."""
        return self._store("availableMemoryProportions", _each(value))

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        """The dtype of partial sums. Here they are always float32."""
        if not all(item in (torch.float32, torch.float16) for item in _each(value)):
            raise ValueError(f"Invalid partials types {value!r}: use torch.float or torch.half.")
        return self._store("partialsTypes", _each(value))

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        """Whether to vary the tiles that the convolutions start on."""
        return self._store("enableConvDithering", _each(value))

    def planType(self, value: MultiConvPlanType) -> Self:
        """Whether the convolutions run side by side or in turn."""
        if value is not None and not isinstance(value, MultiConvPlanType):
            raise AssertionError(f"Invalid plan type {value!r}: use a poptorch.MultiConvPlanType.")
        return self._store("planType", value)

    def perConvReservedTiles(self, value: int) -> Self:
        """The tiles set aside for each convolution."""
        if not isinstance(value, int):
            raise AssertionError(f"perConvReservedTiles takes an int, but was given {value!r}.")
        return self._store("perConvReservedTiles", value)

    def cycleBackOff(self, value: float) -> Self:
        """The share of time that may be traded for memory."""
        if not isinstance(value, int | float):
            raise AssertionError(f"cycleBackOff takes a number, but was given {value!r}.")
        return self._store("cycleBackOff", value)

    def __enter__(self) -> Self:
        if active() is not None:
            if _inside.get():
                raise Error("Nested poptorch.MultiConv is not supported. Remove the inner one.")
            _inside.set(True)
            self._before = _convolutions()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if active() is None:
            return
        _inside.set(False)
        if failure is None and _convolutions() == self._before:
            raise Error("Unexpected end_multi_conv: this poptorch.MultiConv holds no convolution.")

    def _store(self, name: str, value: Any) -> Self:
        self.settings[name] = value
        return self


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _convolutions() -> int:
    """How many the graph that is being captured holds."""
    recorder = active()
    assert recorder is not None
    target = torch.ops.aten.convolution.default
    return len(recorder.tape.graph.find_nodes(op="call_function", target=target, sort=False))
