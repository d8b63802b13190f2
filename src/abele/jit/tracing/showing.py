"""Puts off printing, logging and formatting until the program has run and the values are known."""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abele.jit.places import get_contents
from abele.jit.plan import Args, Kwargs
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import Kind, kind_of
from abele.jit.tracing.numbers import MARK, Later
from abele.jit.wrappers import call_watched

_SHOWING = {
    "logging": "debug info warning error critical log",
    "tqdm.std": "update set_description set_description_str set_postfix set_postfix_str write",
    "torch.utils.tensorboard.writer": "add_scalar add_scalars add_histogram",
}


def only_shows(function: Any, args: tuple[Any, ...], used: bool) -> bool:
    """Whether a call's one effect is out of the step's reach, so that it can be made afterwards."""
    if function is print or function is warnings.warn:
        return True
    if type(function) not in (types.FunctionType, types.MethodDescriptorType):
        return False
    name, module = function.__name__, str(getattr(function, "__module__", ""))
    if args and name in ("write", "flush") and type(args[0]).__module__ == "_io":
        return not used
    return name in _SHOWING.get(module, "").split() and not (used and name == "update")


def is_late(item: Any) -> bool:
    """Whether the text of `item` shows something that changes from call to call."""
    if isinstance(item, Tensor) or issubclass(type(item), Later):
        return True
    if kind_of(item) in (Kind.CONTAINER, Kind.TUPLE):
        return any(map(is_late, get_contents(item) if kind_of(item) is Kind.CONTAINER else item))
    return isinstance(item, str) and MARK in item


class _ShownHistory:
    """A tensor that prints with the name of the function that made it, as eager's would."""

    def __init__(self, tensor: Tensor, header: str, history: str) -> None:
        self.tensor, self.header, self.history = tensor, header, history

    def __repr__(self) -> str:
        return f"{self.header}{self.tensor!r}"[:-1] + f", {self.history})"

    def __float__(self) -> float:
        return float(self.tensor)

    def __format__(self, format_spec: str) -> str:
        return format(self.tensor, format_spec) if self.tensor.dim() == 0 else repr(self)


def as_it_is_now(heap: Heap, item: Any, as_text: bool = True) -> Any:
    """A copy of `item` that later changes do not reach, to show once the program has run."""
    if isinstance(item, Tensor):
        now = item.detach().clone()
        if not (item.requires_grad and as_text):
            return now
        history = (
            f"grad_fn=<{type(item.grad_fn).__name__}>" if item.grad_fn else "requires_grad=True"
        )
        header = "Parameter containing:\n" * isinstance(item, torch.nn.Parameter)
        return Later(heap.numbers, _ShownHistory, (now, header, history), None)
    if type(item) in (list, tuple, dict):
        heap.use(item, deep=False)
        if type(item) is dict:
            return {key: as_it_is_now(heap, part, as_text) for key, part in item.items()}
        return type(item)(as_it_is_now(heap, part, as_text) for part in item)
    if kind_of(item) is Kind.CONTAINER:
        heap.use(item)
        return (
            type(item)(item) if not is_late(item) else heap.attempt.refuse("A container is shown")
        )
    return item


def formatted(heap: Heap, function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    call = functools.partial(with_keywords, function, tuple(kwargs)) if kwargs else function
    if any(kind_of(x) is Kind.OBJECT and not is_late(x) for x in (*args, *kwargs.values())):
        heap.attempt.refuse("An object is formatted beside a changing value", "Use an f-string.")
    values = as_it_is_now(heap, (*args, *kwargs.values()))
    if not heap.attempt.is_exact():
        return heap.numbers.text(call, *values)
    fixed = _fixed(heap, values)
    with heap.recorder.suspended():
        return call(*fixed)


def _fixed(heap: Heap, item: Any) -> Any:
    if isinstance(item, Tensor):
        return heap.recorder.data_of(item, "Text")
    if type(item) is Later:
        return item._function(*_fixed(heap, item._args))
    if type(item) is dict:
        return {key: _fixed(heap, part) for key, part in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_fixed(heap, part) for part in item)
    if isinstance(item, str):
        heap.use(item)
    return heap.numbers.fix(item)


def with_keywords(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    count = len(args) - len(names)
    return function(*args[:count], **dict(zip(names, args[count:], strict=True)))


def put_off(heap: Heap, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Make a call for which `only_shows` holds afterwards, on its arguments as they are now."""
    module = str(getattr(function, "__module__", ""))
    is_method = "." in function.__qualname__
    streams = heap.find(vars(sys))
    if streams and not streams.written.keys().isdisjoint(("stdout", "stderr")):
        heap.attempt.refuse("Output is redirected")
    if heap.attempt.context_tokens:  # A filter or a stream may read the variable.
        heap.attempt.refuse("Output is made while a context variable is set")
    if function is warnings.warn and args and isinstance(args[0], Warning):
        args = (str(args[0]), type(args[0]))
    if is_method and module == "tqdm.std" and (bar := heap.find(args[0])):
        bar.behind = True
    args = (*args[:is_method], *(_text_now(item) for item in args[is_method:]))
    with heap.attempt.aside():
        args, kwargs = as_it_is_now(heap, (args, kwargs), "tensorboard" not in module)
        frame = heap.attempt.frame()
    if frame is not None and function is not print:  # It notes where it is called from.
        code = _call.__code__.replace(
            co_filename=frame.f_code.co_filename,
            co_name=frame.f_code.co_name,
            co_firstlineno=frame.f_lineno - 1,
        )
        function = functools.partial(types.FunctionType(code, frame.f_globals), function)
    heap.afterwards.append((function, args, kwargs))


def _call(function: Any, /, *args: Any, **kwargs: Any) -> None:
    function(*args, **kwargs)


def _text_now(item: Any) -> Any:
    """An object that makes its own text does so now, from the state that it has now."""
    is_object = kind_of(item) is Kind.OBJECT and not issubclass(type(item), Later)
    return call_watched(str, item) if is_object else item
