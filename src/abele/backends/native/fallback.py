"""Runs an operator that generated code does not cover, on views of the native program's memory."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from abele.backends.native.expressions import Buffer
from abele.backends.native.tasks import Dense, Fallback
from abele.errors import AbeleError
from abele.ir.frame import Frame
from abele.ir.slots import Place


class TorchCall:
    """A `Fallback`, bound to an arena and a frame."""

    def __init__(
        self, task: Fallback, arena: Tensor, offsets: Mapping[Buffer, int], frame: Frame
    ) -> None:
        self._task, self._frame = task, frame
        # ATen's operators keep and change nothing. Others get copies, since the arena is reused.
        self._trusted = getattr(task.operator, "namespace", None) == "aten"
        self._views: dict[Dense, Tensor] = {}

        def prepare(item: Any) -> None:
            if isinstance(item, Dense) and item.buffer.slot is None:
                start = offsets[item.buffer]
                memory = arena[start : start + item.buffer.bytes]
                self._views[item] = _part(memory.view(item.dtype), item)

        fx.node.map_aggregate((task.args, task.kwargs, task.results), prepare)

    def __call__(self, place: Place) -> None:
        def argument(item: Any) -> Any:
            if not isinstance(item, Dense):
                return item
            return self._view(item, place) if self._trusted else self._view(item, place).clone()

        task = self._task
        args, kwargs = fx.node.map_aggregate((task.args, task.kwargs), argument)
        with torch.no_grad():
            self._keep(task.results, task.operator(*args, **kwargs), place)

    def _view(self, item: Dense, place: Place) -> Tensor:
        if item.buffer.slot is None:
            return self._views[item]
        return _part(self._frame.piece(item.buffer.slot, place).view(-1), item)

    def _keep(self, wanted: Any, result: Any, place: Place) -> None:
        if isinstance(wanted, list | tuple):
            for target, part in zip(wanted, result, strict=True):
                self._keep(target, part, place)
        elif isinstance(wanted, Dense):
            if result.numel() != prod(wanted.shape):
                raise AbeleError(
                    f"{self._task.operator} gave a result of shape {tuple(result.shape)}, where "
                    f"{wanted.shape} was expected. Correct the function that states its shapes."
                )
            self._view(wanted, place).copy_(result.reshape(wanted.shape))


def _part(flat: Tensor, item: Dense) -> Tensor:
    return flat[item.offset : item.offset + prod(item.shape)].view(item.shape)
