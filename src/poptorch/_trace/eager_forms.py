"""The dtypes and strides that a model's tensors would have in eager PyTorch.

An executor holds float64 as float32 and int32 as int64, and makes every input contiguous. Even so,
int32 arithmetic must wrap, and a cast or a `contiguous()` that copies in eager must copy.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture import Traced, current
from abele.ir.graph import map_tensors, tensors_of

HELD = {torch.float64: torch.float32, torch.int32: torch.int64}

_NAMED_CASTS = {
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
    Tensor.int: torch.int32,
    Tensor.long: torch.int64,
}
_CASTS = {*_NAMED_CASTS, Tensor.to, Tensor.type, Tensor.type_as, torch.as_tensor, torch.asarray}
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]


def stand_for(twin: Tensor, real: Tensor) -> Tensor:
    """`twin`, noted as having the dtype and the strides of `real` in eager."""
    # Strides that are all zero are those of an example without data.
    with torch_private.without_function_modes():
        is_strided = real.layout == torch.strided and real.dim() == twin.dim()
        if is_strided and not real.is_contiguous() and any(real.stride()):
            vars(twin)["eager_strides"] = real.stride()
        return _noted(twin, real.dtype)


def typed_like(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """`tensors`, noted as having the eager dtypes of `others`."""
    for tensor, other in zip(tensors, others, strict=False):
        _noted(tensor, _dtype(other))
    return list(tensors)


def _noted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if HELD.get(dtype) == tensor.dtype and isinstance(tensor, Traced):
        vars(tensor)["eager_dtype"] = dtype
    return tensor


def _dtype(tensor: Tensor) -> torch.dtype:
    found: torch.dtype = vars(tensor).get("eager_dtype", tensor.dtype)
    return found


def _wrapped(tensor: Tensor) -> Tensor:
    return tensor.to(torch.int32).to(torch.int64)


def _filled(make: Callable[..., Tensor], like: Tensor) -> Tensor:
    return make(like.shape, dtype=_dtype(like))


def _strided(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, vars(tensor)["eager_strides"], dtype=_dtype(tensor))


def _keeps_order(func: Any) -> bool:
    packet = getattr(torch.ops.aten, getattr(func, "__name__", "").strip("_"), None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return func in _CASTS or any(torch.Tag.pointwise in item.tags for item in overloads)


class EagerForms:
    """Follows them through the calls of one capture."""

    def __init__(self) -> None:
        self._int32_is_ambiguous = False
        """Whether the model has read an int64 tensor's dtype, which it sees as `torch.int32`."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> "Call":
        """Begin one, with the arguments as the model gave them."""
        if func == _DTYPE and _dtype(args[0]) == torch.int64:
            self._int32_is_ambiguous = True
        asked = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)), None)
        if asked == torch.int32 and self._int32_is_ambiguous and func is not Tensor.view:
            asked = _dtype(args[0]) if args and isinstance(args[0], Tensor) else torch.int64
        if func in _CASTS and asked is None and func is not Tensor.type:
            like = list(tensors_of((args, kwargs)))
            asked = _NAMED_CASTS.get(func) or (_dtype(like[-1]) if like else None)
        return Call(func, args, kwargs, asked)


class Call:
    """One call of a torch function. `asked` is the dtype that it says its result should have."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], asked: torch.dtype | None):
        self._func, self._args, self._kwargs, self._asked = func, args, kwargs, asked
        self._operands = [x for x in tensors_of((args, kwargs)) if isinstance(x, Traced)]
        self._targets = [
            (x, x.view_record.root.changes)
            for x in tensors_of((args[:1], kwargs.get("out")))
            if isinstance(x, Traced) and _dtype(x) == torch.int32
        ]

    def wrap_changes(self) -> None:
        """Keep what the call has changed in place within 32 bits."""
        for tensor, changes in self._targets:
            if tensor.view_record.root.changes != changes:
                tensor.copy_(_wrapped(tensor))

    def finished(self, results: Sequence[Tensor], hold: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The results for the model. `hold` converts one to the dtype in which it is held."""
        trial: list[torch.dtype] = []
        if self._asked is None and any(x.dtype == torch.int64 and self._is_new(x) for x in results):
            trial = self._tried_dtypes()
        if len(trial) != len(results):
            trial = [x.dtype for x in results]
        return [
            self._finished(x, tried, hold) if isinstance(x, Traced) else hold(x)
            for x, tried in zip(results, trial, strict=True)
        ]

    def _finished(self, x: Traced, tried: torch.dtype, hold: Callable[[Tensor], Tensor]) -> Tensor:
        if x.dtype in HELD:
            return self._fresh(hold(x), x.dtype)
        is_cast, root = self._func in _CASTS, x.view_record.root
        source = next((y for y in self._operands if y.view_record.root is root), None)
        if source is not None and not (is_cast and (self._asked or tried) != _dtype(source)):
            return _noted(self._restrided(x, source), _dtype(source))
        dtype = self._asked or tried
        if self._asked is None and not is_cast and x.dtype == torch.float32:
            floats = [y for y in self._operands if y.is_floating_point()]
            deciding = [y for y in floats if y.dim()] or floats
            dtype = torch.float64 if torch.float64 in map(_dtype, deciding) else dtype
        if dtype == torch.int32 and x.dtype == torch.int64:
            return self._fresh(_wrapped(x), dtype)
        return self._fresh(x if source is None else x.clone(), dtype)

    def _fresh(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Note a result that has its own memory, which may be in the order of its operand's."""
        first = self._operands[0] if self._operands else x
        follows = first.shape == x.shape and "memory_format" not in self._kwargs
        if follows and "eager_strides" in vars(first) and _keeps_order(self._func):
            with current().paused():
                vars(x)["eager_strides"] = torch.empty_like(_strided(first)).stride()
        return _noted(x, dtype)

    def _is_new(self, result: Tensor) -> bool:
        roots = (x.view_record.root for x in self._operands)
        return isinstance(result, Traced) and result.view_record.root not in roots

    def _tried_dtypes(self) -> list[torch.dtype]:
        """Those of eager's results, if an operand is an int32 and the function is torch's own."""
        module = getattr(self._func, "__module__", None) or "torch"
        is_own = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
        is_own &= not isinstance(self._func, torch.ScriptMethod | torch.jit.ScriptFunction)
        if is_own and self._func not in _CASTS and torch.int32 in map(_dtype, self._operands):
            for make in (torch.ones, torch.zeros):  # Ones suit a divisor, and zeros an index.
                with current().paused(), torch.random.fork_rng([]), suppress(Exception):
                    result = self._run(partial(_filled, make))
                    return [x.dtype for x in tensors_of(result)]
        return []

    def _restrided(self, view: Tensor, source: Tensor) -> Tensor:
        """`view`, or a copy of it if eager could not have made it a view of `source`."""
        if len(vars(source).get("eager_strides", ())) != source.dim():
            vars(source).pop("eager_strides", None)  # Its rank has been changed in place.
        if "eager_strides" not in vars(source) or len(self._operands) > 1:
            return view
        if view is source and self._func not in (Tensor.contiguous, Tensor.to):
            return view
        try:
            with current().paused():
                real = _strided(source)
                result = self._run(lambda _: real)
        except Exception:  # `view` and the device `ipu` work here, and not on this tensor.
            return view
        if not isinstance(result, Tensor):
            return view
        if result.untyped_storage() is not real.untyped_storage():
            return view.clone()
        vars(view)["eager_strides"] = result.stride()
        return view

    def _run(self, real: Callable[..., Tensor]) -> Any:
        return self._func(*map_tensors(real, self._args), **map_tensors(real, self._kwargs))
