"""What a capture calls in place of the functions that would look at values or at memory.

Each takes the capture's heap first. NotImplemented means to make the call as it was.
"""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import Traced, constant_value
from abele.functional import layers
from abele.functional.substitutes import eager_substitutes
from abele.ir.graph import Rules, rule_table, tensors_of
from abele.jit.places import get_contents
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import Kind, is_value, kind_of
from abele.jit.tracing.numbers import MARK, Array, Later, is_symbol

SUBSTITUTES: Rules = {}
_substitute = rule_table(SUBSTITUTES)

_LONGEST_LIST = 256
_SHOWING = {
    "logging": "debug info warning error critical log",
    "tqdm.std": "update set_description set_description_str set_postfix set_postfix_str write",
    "torch.utils.tensorboard.writer": "add_scalar add_scalars add_histogram",
}
_NOT_EAGERS = {
    *(Tensor.__repr__, Tensor.__format__, Tensor.tolist, Tensor.numpy, Tensor.__array__),
    *(Tensor.__getitem__, Tensor.__setitem__, functional.gaussian_nll_loss, functional.one_hot),
}


def engine_tables() -> list[Rules]:
    """The engine's substitutes, less those that depart from eager in some case."""
    return [
        {function: new for function, new in table.items() if function not in _NOT_EAGERS}
        for table in eager_substitutes()
    ]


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

    def __init__(self, tensor: Tensor, history: str) -> None:
        self.tensor, self.history = tensor, history

    def __repr__(self) -> str:
        return f"{self.tensor!r}"[:-1] + f", {self.history})"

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
        return Later(heap.numbers, _ShownHistory, (now, history), None)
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
    call = functools.partial(_with_keywords, function, tuple(kwargs)) if kwargs else function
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
    heap.use(item) if isinstance(item, str) else None
    return heap.numbers.fix(item)


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    count = len(args) - len(names)
    return function(*args[:count], **dict(zip(names, args[count:], strict=True)))


@_substitute(Tensor.item)
def _item(heap: Heap, x: Tensor) -> Any:
    return heap.numbers.item(x)


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(heap: Heap, *args: Any) -> Any:
        if len(args) != 1 or not (isinstance(args[0], Tensor) or is_symbol(args[0])):
            return NotImplemented
        number = heap.numbers.item(args[0]) if isinstance(args[0], Tensor) else args[0]
        return number if number.__class__ is kind else heap.numbers.apply(kind, number)

    return convert


SUBSTITUTES[float], SUBSTITUTES[int] = _conversion(float), _conversion(int)


@_substitute(Tensor.tolist, Traced.tolist)
def _tolist(heap: Heap, x: Tensor) -> Any:
    if constant_value(x) is not None or x.dtype == torch.bool or x.numel() > _LONGEST_LIST:
        values = heap.recorder.data_of(x, ".tolist()")
        with heap.recorder.paused():
            return values.tolist()
    return [_tolist(heap, row) for row in x.detach()] if x.dim() else heap.numbers.item(x)


@_substitute(Tensor.numpy, Traced.numpy)
def _numpy(heap: Heap, x: Tensor, *, force: bool = False) -> Any:
    if x.requires_grad and not force:
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")
    recorder, x = heap.recorder, x.detach()
    root, values = recorder.traced(x).view_record.root, recorder.evaluate(x)
    recorder.copied_views.append((root, root.changes, None, None))
    with recorder.paused():
        return Array(heap.numbers, Tensor.numpy, (x,), values.numpy())


@_substitute(type)
def _type(heap: Heap, *args: Any) -> Any:
    if len(args) != 1:
        heap.attempt.refuse("A class is made")
    if type(args[0]) is Traced:
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else Tensor
    return args[0].__class__ if issubclass(type(args[0]), Later) else type(args[0])


def _from_array(function: Any, shares: bool) -> Callable[..., Any]:
    def convert(heap: Heap, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        known = heap.find(data)
        if known is None or type(data) is not np.ndarray:
            return NotImplemented
        with heap.recorder.paused():
            tensor = torch.from_numpy(data)
        tensor = heap.meet(tensor, heap.checks.call(torch.from_numpy, known.name), known.label)
        if function is torch.from_numpy:
            return tensor
        if function in (torch.Tensor, torch.FloatTensor):
            return tensor.to(torch.float32)
        wanted = kwargs.pop("requires_grad", False)
        made = torch.as_tensor(tensor, *args, **kwargs)
        return made if shares else made.clone().requires_grad_(wanted)

    return convert


for _maker in (torch.from_numpy, torch.as_tensor, torch.tensor, torch.Tensor, torch.FloatTensor):
    SUBSTITUTES[_maker] = _from_array(_maker, _maker is not torch.tensor)


@_substitute(functional.one_hot)
def _one_hot(heap: Heap, tensor: Tensor, num_classes: int = -1) -> Any:
    if tensor.dtype != torch.int64 or not tensor.numel():
        return NotImplemented
    count = heap.numbers.fix(num_classes)
    return layers.one_hot(tensor, int(tensor.max()) + 1 if count == -1 else count)


@_substitute(torch_private.InferenceMode)
def _inference_mode(heap: Heap, enabled: bool) -> Any:
    """Results are then ordinary tensors, which allow all that inference tensors do."""
    return torch.no_grad() if enabled else torch.enable_grad()


@_substitute(torch_private.mask_is_left_aligned)
def _left_aligned(heap: Heap, *_: Any) -> Any:
    heap.attempt.refuse(
        "TransformerEncoder is about to use nested tensors",
        "Make it with enable_nested_tensor=False.",
    )


def cached_result(heap: Heap, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call through `functools.cache`, which the checks make again. Its result is from outside."""
    names = [heap.expression(item) for item in (*args, *kwargs.values())]
    if None in names or not all(is_value(x) or kind_of(x) is not Kind.TENSOR for x in args):
        heap.attempt.refuse(f"The cached function {function.__name__} is given a new object")
    call = functools.partial(_with_keywords, function, tuple(kwargs))
    with heap.recorder.suspended():
        result = call(*map(heap.numbers.fix, (*args, *kwargs.values())))
    return heap.meet(result, heap.checks.call(call, *map(str, names)), f"{function.__name__}()")


def checkpointed(heap: Heap, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The program keeps the activations. Eager runs `function` twice, so it must change nothing."""
    for name in ("preserve_rng_state", "determinism_check", "debug", "early_stop", "context_fn"):
        kwargs.pop(name, None)
    reentrant = kwargs.pop("use_reentrant", None) is not False
    if reentrant and not any(x.requires_grad for x in tensors_of(args)):
        heap.attempt.refuse(
            "A reentrant checkpoint has no input with a gradient", "Pass use_reentrant=False."
        )
    before, result = heap.effects()[:2], function(*args, **kwargs)
    if heap.effects()[:2] != before:
        heap.attempt.refuse("A checkpointed function changes its state", "Remove the checkpoint.")
    return result
