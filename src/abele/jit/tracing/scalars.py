"""Calls torch with symbols, as scalar tensors of the program wherever that means the same.

Any other symbol is fixed, so the variant then serves only that value.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from abele.base.torch_private import is_transformed
from abele.capture import Traced
from abele.ir.graph import tensors_of
from abele.jit.tracing.numbers import Numbers, concrete, is_symbol, map_symbols, symbols_in
from abele.jit.tracing.recorder import CopiedView
from abele.rules.optimizers import FOREACH

_BINARY = """add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow
    lt le gt ge eq ne"""
_OTHER = {
    **dict.fromkeys(_BINARY.split(), ("other", "exponent")),
    **{f"__{x}__": () for x in _BINARY.split()},
    **{f"__{p}{x}__": () for p in ("", "r", "i") for x in ("add", "sub", "mul", "truediv", "mod")},
    "lerp": ("weight",),
    "fill": ("value",),
    "masked_fill": ("value",),
}
"""Methods whose number may be a tensor instead, with the keywords that it may have."""
_BOUNDS = {
    "clamp": ("min", "max"),
    "clip": ("min", "max"),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
}
_FACTORS = ("alpha", "value")
_FILLED = {"full": 1, "full_like": 1, "new_full": 2}
_OF_DATA = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 1}


def _is_scalar(item: Any) -> bool:
    is_scalar = isinstance(item, Tensor) and item.dim() == 0
    return is_scalar and not (item.requires_grad or is_transformed(item))


def takes_tensor_as_number(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch would read the value of a tensor that it is given in place of a number."""
    extra = args[2:] if name.startswith("_foreach_") else ()
    return any(map(_is_scalar, (*extra, *map(kwargs.get, _FACTORS))))


def call(numbers: Numbers, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, for a function or method of torch's that is called `name`."""
    result = NotImplemented
    if takes_tensor_as_number(name, args, kwargs):
        kwargs = {
            k: numbers.item(x) if k in _FACTORS and _is_scalar(x) else x for k, x in kwargs.items()
        }
        if name.startswith("_foreach_"):
            args = [*args[:2], *(numbers.item(x) if _is_scalar(x) else x for x in args[2:])]
    if "out" not in kwargs:
        result = _translated(numbers, function, name, list(args), dict(kwargs))
    if result is not NotImplemented:
        return result
    return function(*map_symbols(numbers.fix, args), **map_symbols(numbers.fix, kwargs))


def _translated(numbers: Numbers, function: Any, name: str, args: Any, kwargs: Any) -> Any:
    stem = name if name.endswith("__") else name.removesuffix("_")
    first = next(tensors_of((args, kwargs)), None)
    if name.startswith("_foreach_"):
        return _for_each(numbers, name.removeprefix("_foreach_"), args, kwargs)
    if stem in _FILLED or stem in _OF_DATA:
        return _made(numbers, function, stem, args, kwargs)
    if first is None:
        return NotImplemented
    if name.startswith("_fused_"):
        return _fused(numbers, name, args, kwargs)
    if stem == "where" and len(args) == 3:
        with numbers.recorder.paused():
            dtype = torch.result_type(*map(concrete, (args[function is torch.where], args[2])))
        args = [numbers.converted(x, dtype) if is_symbol(x) else x for x in args]
        return function(*args).to(dtype)
    if stem == "dropout" and len(args) == 3 and args[2] and 0 < args[1] < 1:
        kept = torch.empty_like(first, dtype=torch.float64).uniform_() < numbers.tensor(1 - args[1])
        scale = (kept.to(first.dtype) / numbers.beside(1 - args[1], first)).to(first.dtype)
        return first * scale if stem == name else first.mul_(scale)
    if name == "normal" and len(args) == 2 and args[0] is first and args[1] >= 0:
        noise = first.new_empty(first.shape).normal_(**kwargs)
        return noise * numbers.beside(args[1], noise) + first.detach()
    if stem == "batch_norm" and len(args) == 9 and args[3] is not None and args[5]:
        return _batch_norm(numbers, *args)
    if stem in ("addcmul", "addcdiv") and len(args) == 3 and is_symbol(kwargs.get("value")):
        args[1] = (args[1] * numbers.beside(kwargs.pop("value"), args[1])).to(args[1].dtype)
        return function(*args, **kwargs)
    if stem in ("add", "sub") and len(args) == 2 and is_symbol(kwargs.get("alpha")):
        if not isinstance(args[1], Tensor) or not first.is_floating_point():
            return NotImplemented
        args[1] = args[1] * numbers.beside(kwargs.pop("alpha"), args[1])
        return function(*args, **kwargs)
    if stem == "leaky_relu" and len(args) == 2:
        result = torch.where(
            first > 0, first, (first * numbers.beside(args[1], first)).to(first.dtype)
        )
        return result if stem == name else first.copy_(result)
    if stem in _BOUNDS and args and first.is_floating_point():
        return function(first, **_bounds(numbers, _BOUNDS[stem], args, kwargs))
    if stem in _OTHER:
        convert = _exactly if stem in ("lerp", "fill", "masked_fill") else Numbers.beside
        args = [convert(numbers, item, first) for item in args]
        kwargs |= {k: convert(numbers, kwargs[k], first) for k in _OTHER[stem] if k in kwargs}
        return call(numbers, function, "", args, kwargs)
    return NotImplemented


def _exactly(numbers: Numbers, item: Any, like: Tensor) -> Any:
    if not is_symbol(item):
        return item
    with numbers.recorder.paused():
        dtype = torch.result_type(like, concrete(item))
    return numbers.converted(item, dtype)


def _bounds(numbers: Numbers, names: Any, args: Any, kwargs: Any) -> dict[str, Tensor]:
    given = dict(zip(names, args[1:], strict=False)) | kwargs
    return {
        name: (bound if isinstance(bound, Tensor) else numbers.tensor(bound)).to(args[0].dtype)
        for name, bound in given.items()
        if bound is not None
    }


def _for_each(numbers: Numbers, name: str, args: Any, kwargs: Any) -> Any:
    if name.removesuffix("_") in ("addcmul", "addcdiv") and len(args) == 4:
        kwargs = {"value": args.pop()}
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    count = len(next(item for item in args if isinstance(item, list | tuple)))

    def at(item: Any, number: int) -> Any:
        return item[number] if isinstance(item, list | tuple) else item

    single = getattr(Tensor, name) if name.endswith("_") else getattr(torch, name)
    results = [
        call(
            numbers,
            single,
            name,
            [at(x, n) for x in args],
            {k: at(x, n) for k, x in kwargs.items()},
        )
        for n in range(count)
    ]
    return args[0] if name.endswith("_") else tuple(results)


def _fused(numbers: Numbers, name: str, args: Any, kwargs: Any) -> Any:
    varying = {key for key, item in kwargs.items() if is_symbol(item)} & {"lr", "beta1", "beta2"}
    options = map_symbols(numbers.fix, {k: v for k, v in kwargs.items() if k not in varying})
    options |= {key: numbers.tensor(kwargs[key]) for key in varying}
    with torch.no_grad():
        return FOREACH[getattr(torch.ops.aten, name).default](*args, **options)


def _made(numbers: Numbers, function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A tensor that is filled with a symbol, or made of a list that has some."""
    place = (_FILLED | _OF_DATA)[name]
    if len(args) != place + 1 or next(symbols_in((args[:place], kwargs)), None) is not None:
        return NotImplemented
    data, wanted = args[place], kwargs.pop("requires_grad", False)
    if next(tensors_of(data), None) is not None:
        return NotImplemented
    made = function(*args[:place], map_symbols(concrete, data), **kwargs)

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(stacked, item)))
        return numbers.tensor(item).to(made.dtype)

    return made.copy_(stacked(data)).requires_grad_(wanted)


def _batch_norm(numbers: Numbers, x: Tensor, *args: Any) -> Any:
    """With a momentum that changes, as a cumulative average's does."""
    weight, bias, mean, variance, _, momentum, eps, cudnn = args
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = torch.batch_norm(x, weight, bias, *latest, True, 1.0, numbers.fix(eps), cudnn)
    for running, new in zip((mean, variance), latest, strict=True):
        running.data.lerp_(new, numbers.tensor(momentum).to(new.dtype))
    return result


def _axes(item: Any) -> int:
    """How many axes a part of an index stands for."""
    is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
    return int(item.dim() if is_mask else item is not None)


def _is_position(item: Any) -> bool:
    is_scalar = isinstance(item, Tensor) and item.dim() == 0 and not is_transformed(item)
    return is_scalar and item.dtype in (torch.int64, torch.int32)


def _moving(numbers: Numbers, x: Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """The axis and the positions of a part of `index` that moves, and `index` for just those."""
    items = index if type(index) is tuple else (index,)
    axis = 0
    for at, item in enumerate(items):
        rest: Any = None
        if item is Ellipsis:
            axis = x.dim() - sum(map(_axes, items[at + 1 :]))
            continue
        if isinstance(item, bool) or not 0 <= axis < x.dim():
            return None
        if _is_position(item):
            item = numbers.item(item)
        if is_symbol(item) and isinstance(item, int) and -x.shape[axis] <= item < x.shape[axis]:
            start, length, rest = item + x.shape[axis] if item < 0 else item, 1, 0
        elif isinstance(item, slice) and is_symbol(item.start) and item.step is None:
            whole = isinstance(item.start, int) and isinstance(item.stop, int)
            if whole and 0 <= item.start < item.stop <= x.shape[axis]:
                start, length, rest = item.start, numbers.fix(item.stop - item.start), slice(None)
        if rest is not None:
            positions = numbers.tensor(start) + torch.arange(length)
            return axis, positions, (*items[:at], rest, *items[at + 1 :])
        axis += _axes(item)
    return None


def get_item(numbers: Numbers, x: Tensor, index: Any) -> Tensor:
    """`x[index]`. A part that moves is copied, where a view would not differ from that."""
    exact = is_transformed(x) or numbers.attempt.is_exact()
    if exact or (found := _moving(numbers, x, index)) is None:
        return x[map_symbols(numbers.fix, index)]
    axis, positions, rest = found
    part, traced = x.index_select(axis, positions), numbers.recorder.traced
    base, root = traced(x).view_record.root, traced(part).view_record.root
    copy = CopiedView(base, base.changes, root, numbers.attempt.line(), (x, index))
    numbers.recorder.copied_views.append(copy)
    return get_item(numbers, part, rest)


def set_item(numbers: Numbers, x: Tensor, index: Any, new: Any) -> None:
    new = numbers.converted(new, x.dtype) if is_symbol(new) else new
    if is_transformed(x) or (found := _moving(numbers, x, index)) is None:
        x[map_symbols(numbers.fix, index)] = new
        return
    axis, positions, rest = found
    part = x.index_select(axis, positions)
    set_item(numbers, part, rest, new)
    x.index_copy_(axis, positions, part)
    if not isinstance(new, Traced):
        return
    root = new.view_record.root
    for copy in numbers.recorder.copied_views[-1:]:
        if copy.root is root and all(map(operator.is_, copy.place, (x, index))):
            # As in `x[i] += y`, the copy and its base agree again.
            copy.changes, copy.own_changes = copy.changes + 1, root.changes


def has_moving_part(index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    scalar = any(map(_is_position, items))
    return scalar or next(symbols_in(index), None) is not None
