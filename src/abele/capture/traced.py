"""The tensors that a capture hands to the model, and the recorder that each thread is in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from abele.base import torch_private
from abele.capture.tape import Level, Tape
from abele.capture.views import View
from abele.errors import CaptureError
from abele.ir.graph import map_tensors, stand_in


class Reader(Protocol):
    """What a traced tensor needs of a recorder."""

    def data_of(self, tensor: Tensor, reader: str) -> Tensor: ...


class _Thread(threading.local):
    recorder: Reader | None = None


_thread = _Thread()


class Traced(Tensor):
    """A tensor during capture: it has a shape, strides and a dtype, but no values."""

    view_record: View
    tape: Tape
    level: Level
    __torch_function__ = torch_private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(
            *map_tensors(constant_values, args), **map_tensors(constant_values, kwargs or {})
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(<unavailable>, size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone() if active_reader() else self

    def __reduce_ex__(self, proto: Any) -> Any:
        # One that forward left in an attribute must not stop the module from being saved.
        return stand_in(tuple(self.view_record.layout.shape), self.dtype).__reduce_ex__(proto)

    @property
    def changed(self) -> bool:
        """Whether this tensor, or one that shares its memory, has been changed in place."""
        return self.view_record.root.changes > 0

    def tolist(self) -> Any:
        return self._data(".tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._data(".numpy()").numpy()

    # `torch.tensor([x])` calls these in a way that would read memory, and skip the dispatch above.
    def __float__(self) -> float:
        return Tensor.__float__(self._scalar())

    def __index__(self) -> int:
        return Tensor.__index__(self._scalar())

    def __bool__(self) -> bool:
        return Tensor.__bool__(self._scalar())

    def _scalar(self) -> Tensor:
        return self if active_reader() else constant_values(self)

    def _data(self, reader: str) -> Tensor:
        recorder = active_reader()
        return constant_values(self) if recorder is None else recorder.data_of(self, reader)


Traced.__name__ = "Tensor"  # So that torch's messages about arguments read as in eager mode.


def active_reader() -> Reader | None:
    """The recorder of the capture that this thread is in, if any."""
    return _thread.recorder


@contextmanager
def made_active(recorder: Reader | None) -> Iterator[None]:
    outer, _thread.recorder = active_reader(), recorder
    try:
        yield
    finally:
        _thread.recorder = outer


def constant_values(tensor: Tensor) -> Tensor:
    """The values of a tensor that a cache has kept from an earlier capture, if it is a constant."""
    if not isinstance(tensor, Traced):
        return tensor
    tape = tensor.tape
    if tensor.level in tape.levels and tape.is_static(node := tensor.view_record.read(tape)):
        values: Tensor = tape.evaluate(node)
        return values
    raise left_over_error()


def left_over_error() -> CaptureError:
    return CaptureError(
        "This tensor was made while a model was being compiled, and holds no values. "
        "Return it from forward, or copy it into a buffer, to see what it holds at run time."
    )
