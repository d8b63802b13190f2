"""What a capture calls in place of the functions that would look at values or at memory.

Each takes the capture's heap first. NotImplemented means to make the call as it was.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import Traced
from abele.functional import layers
from abele.functional.substitutes import eager_substitutes
from abele.ir.graph import Rules, map_tensors, rule_table, tensors_of
from abele.jit.tracing.attempt import is_users
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import UnreadTexts, is_library
from abele.jit.tracing.numbers import Array, Later, is_symbol, map_symbols
from abele.jit.tracing.recorder import CopiedView
from abele.jit.tracing.showing import with_keywords
from abele.jit.tracing.sparse import PaddedLookup
from abele.ops.recurrent import RECURRENT

SUBSTITUTES: Rules = {}
_substitute = rule_table(SUBSTITUTES)

_LONGEST_LIST = 256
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
    fixed = x.dtype == torch.bool or x.numel() > _LONGEST_LIST
    if fixed or heap.recorder.constant_value(x) is not None:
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
    recorder.copied_views.append(CopiedView(root, root.changes))
    with recorder.paused():
        return Array(heap.numbers, Tensor.numpy, (x,), values.numpy())


@_substitute(type)
def _type(heap: Heap, *args: Any) -> Any:
    if len(args) != 1:
        if (frame := heap.attempt.frame()) and is_users(frame):
            heap.attempt.refuse("A class is made")
        made = type(*args)  # As `torch.func` does for a custom function.
        heap.fresh[id(made)] = made
        return made
    if type(args[0]) is Traced:
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else Tensor
    return args[0].__class__ if issubclass(type(args[0]), Later | UnreadTexts) else type(args[0])


def _from_array(function: Any, shares: bool) -> Callable[..., Any]:
    def convert(heap: Heap, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        known = heap.find(data)
        if isinstance(data, list | tuple) and (tensors := list(tensors_of(data))):
            asked = torch.device(kwargs.get("device") or "cpu")
            if asked.type != "cpu" or not all(x.is_cpu for x in tensors):
                heap.attempt.refuse("A tensor is made of tensors on a GPU", "Use torch.stack.")
        if type(data) is not np.ndarray:
            return NotImplemented
        if known is None:
            made = function(data, *args, **kwargs)
            if shares:  # The program has a copy, so neither may change.
                data.flags.writeable = False
                heap.recorder.traced(made).view_record.read_only = "It shares a new array's memory."
            return made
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


@_substitute(torch.embedding)
def _embedding(heap: Heap, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 5 or args[3] or not args[4] or heap.numbers.fix(args[2]) < 0:
        return NotImplemented
    heap.use(args)
    return PaddedLookup.apply(heap.recorder.sparse, *args[:2], heap.numbers.fix(args[2]))


def _as_on_cpu(function: Any, autocast_dtype: torch.dtype | None) -> Callable[..., Any]:
    """For a function that has operators of its own on a GPU. A move records nothing in the graph.

    Under autocast its operands are cast to `autocast_dtype`, or else to autocast's own.
    """

    def call(heap: Heap, *args: Any, **kwargs: Any) -> Any:
        first = next(tensors_of((args, kwargs)), None)
        if first is None or first.is_cpu:
            return NotImplemented
        heap.use((args, kwargs))
        args, kwargs = map_symbols(heap.numbers.fix, args), map_symbols(heap.numbers.fix, kwargs)
        if kwargs.get("dropout_p") or any(args[4:5]):
            heap.attempt.refuse("Attention's dropout draws from a GPU's generator", "Set it to 0.")
        kind = first.device.type
        dtype = autocast_dtype or torch.get_autocast_dtype(kind)

        def moved(x: Tensor) -> Tensor:
            casts = x.is_floating_point() and x.dtype != torch.float64
            return x.to("cpu", dtype if casts and autocasting else x.dtype)

        autocasting = torch.is_autocast_enabled(kind)
        with torch_private.without_autocast():
            return function(*map_tensors(moved, args), **map_tensors(moved, kwargs)).to(
                first.device
            )

    return call


for _function, _dtype in (
    (functional.scaled_dot_product_attention, None),
    (torch.rms_norm, torch.float32),
):
    SUBSTITUTES[_function] = _as_on_cpu(_function, _dtype)


@_substitute(*RECURRENT)
def _recurrent(heap: Heap, *args: Any, **kwargs: Any) -> Any:
    first = next(tensors_of((args, kwargs)), None)
    if first is not None and not first.is_cpu and torch.is_autocast_enabled(first.device.type):
        heap.attempt.refuse("A recurrent layer is under a GPU's autocast", "Turn that off for it.")
    return NotImplemented


@_substitute(torch.sparse_coo_tensor)
def _sparse_tensor(heap: Heap, *args: Any, **kwargs: Any) -> Any:
    """Torch reads the indices straight from memory, to check them or to find a size."""
    checked = (
        kwargs.get("check_invariants") or torch.sparse.check_sparse_tensor_invariants.is_enabled()
    )
    heap.recorder.sparse.require((len(args) == 3 or kwargs.get("size")) and not checked)
    return NotImplemented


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
    attempt, name = heap.attempt, function.__name__
    if function.__module__ == "typing":  # As in `Optional[int]`. Its cache only saves time.
        with attempt.aside():
            return function(*args, **kwargs)
    call = functools.partial(with_keywords, function, tuple(kwargs))
    with attempt.aside():
        given = [heap.numbers.fix(item) for item in (*args, *kwargs.values())]
        names = list(map(heap.expression, given))
        size, used = function.cache_parameters()["maxsize"], function.cache_info().currsize
        if None in names or next(tensors_of(given), None) is not None or used == size:
            attempt.refuse(f"The cached function {name} is given a new object, or is full")
    if is_library(function.__module__):
        with attempt.aside(), heap.recorder.suspended():
            result = call(*given)
    else:
        attempt.uncached = getattr(function.__wrapped__, "__code__", None)
        result = call(*given)
    with attempt.aside():
        return heap.meet(result, heap.checks.call(call, *map(str, names)), f"{name}()")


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
