"""PyTorch as a PopTorch model sees it while it is compiled: IPU tensors, 32-bit dtypes, losses.

Integers that the model sees as int32 are held as int64. So every operator accepts them as indices,
and one that outgrows 32 bits is an error on its way out rather than a wrapped number.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abele import ops, torch_private
from abele.capture import Traced, current
from abele.graph import Rules, map_tensors, rule_table, tensors_of
from abele.passes.guards import checked
from abele.recurrent import RECURRENT
from poptorch._losses import LOSS_FUNCTIONS, Losses

_IPU, _CPU = torch.device("ipu", 0), torch.device("cpu")
_HELD = {torch.float64: torch.float32, torch.int32: torch.int64}

_dialect: ContextVar["Dialect | None"] = ContextVar("dialect", default=None)

_SUBSTITUTES: Rules = dict(RECURRENT)
_substitute = rule_table(_SUBSTITUTES)


def current_dialect() -> "Dialect | None":
    """The dialect in force, while an executor runs a model's `forward` in this thread."""
    return _dialect.get()


def isRunningOnIpu() -> bool:
    """Whether an executor is running the model's Python code, which it does once, to compile it."""
    return _dialect.get() is not None


def held_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a model computes with values of `dtype`."""
    return _HELD.get(dtype, dtype)


def held(tensor: Tensor) -> Tensor:
    with torch_private.without_function_modes():
        return tensor.to(held_dtype(tensor.dtype))


def returned(tensor: Tensor, name: str) -> Tensor:
    """A result in the dtype in which it leaves the model."""
    if tensor.dtype != torch.int64:
        return tensor.float() if tensor.dtype == torch.float64 else tensor
    narrow = tensor.to(torch.int32)
    message = f"An integer in {name} does not fit in 32 bits, which is the size of integer results."
    return ops.guard(narrow, narrow == tensor, message)


class Dialect(TorchFunctionMode):
    """`twins` maps the `id` of each parameter and buffer to the tensor that stands for it."""

    def __init__(self, twins: Mapping[int, Tensor]):
        super().__init__()
        self.losses = Losses()
        self._twins = dict(twins)
        self._alive: list[Tensor] = []

    @contextmanager
    def speaking(self) -> Iterator[None]:
        token = _dialect.set(self)
        try:
            with torch_private.unvalidated_distributions(), self:
                yield
        finally:
            _dialect.reset(token)

    def twin(self, tensor: Tensor) -> Tensor:
        """What the model computes with in place of `tensor`."""
        if isinstance(tensor, Traced):
            return tensor
        if id(tensor) not in self._twins:
            self._alive.append(tensor)
            self._twins[id(tensor)] = held(current().traced(tensor))
        return self._twins[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self.twin, (args, kwargs or {}))
        if func is not Tensor.view:  # It would reinterpret the bits as another dtype.
            args = tuple(_translated(item, func is Tensor.to) for item in args)
            kwargs = {key: _translated(item, key == "device") for key, item in kwargs.items()}
        if func in LOSS_FUNCTIONS:
            args, kwargs = _promoted((args, kwargs))
            return self.losses.mark(func(*args, **kwargs))
        result = _SUBSTITUTES[func](*args, **kwargs) if func in _SUBSTITUTES else NotImplemented
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if func is not Tensor.view and any(x.dtype in _HELD for x in tensors_of(result)):
            return map_tensors(held, result)
        return result


def _translated(item: Any, may_name_device: bool) -> Any:
    if isinstance(item, torch.dtype):
        return held_dtype(item)
    is_device = isinstance(item, torch.device) or (may_name_device and isinstance(item, str))
    return _CPU if is_device else item


def _promoted(arguments: Any) -> Any:
    """The arguments with all their floating-point tensors in one dtype."""
    dtypes = [x.dtype for x in tensors_of(arguments) if x.is_floating_point()]
    if len(set(dtypes)) < 2:
        return arguments
    dtype = reduce(torch.promote_types, dtypes)
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, arguments)


def _getter(name: str) -> Callable[..., Any]:
    getter: Callable[..., Any] = getattr(Tensor, name).__get__
    return getter


_SUBSTITUTES[_getter("device")] = lambda x: _IPU
_SUBSTITUTES[_getter("is_ipu")] = lambda x: True
_SUBSTITUTES[_getter("dtype")] = lambda x: torch.int32 if x.dtype == torch.int64 else x.dtype
_SUBSTITUTES[Tensor.ipu] = lambda x, *args, **kwargs: x
_SUBSTITUTES[Tensor.int] = Tensor.long
_SUBSTITUTES[Tensor.double] = Tensor.float
for _name in ("tolist", "numpy", "__repr__", "__format__"):
    _SUBSTITUTES[getattr(Tensor, _name)] = getattr(Traced, _name)


@_substitute(vars(Tensor.__base__)["data"].__set__)
def _set_data(x: Tensor, new: Tensor) -> None:
    with torch.no_grad():
        x.copy_(new)


@_substitute(functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(*_promoted((input, weight, bias))).to(input.dtype)


@_substitute(functional.one_hot)
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        labels = current().data_of(tensor, "one_hot without num_classes")
        num_classes = max(labels.flatten().tolist()) + 1
    current().tape.origin = current().origins.here()
    return (checked(tensor, num_classes).unsqueeze(-1) == torch.arange(num_classes)).long()
