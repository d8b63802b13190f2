"""Reads that a capture cannot watch, and that the checks therefore make again before each call.

Each gives NotImplemented if the checks could not get the answer that the step is about to.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from abele.ir.graph import value
from abele.jit import places
from abele.jit.plan import Args, Kwargs
from abele.jit.tracing import kinds, purity
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import Kind
from abele.jit.tracing.numbers import is_symbol
from abele.jit.tracing.showing import with_keywords

_REDUCTIONS = (sum, min, max)


def is_question(function: Any, args: Args) -> bool:
    if function is isinstance:  # A protocol searches the classes' own tables.
        return len(args) == 2 and isinstance(args[1], type) and "_is_protocol" in vars(args[1])
    if any(function is each for each in _REDUCTIONS):
        return len(args) == 1 and type(args[0]) is np.ndarray and args[0].ndim == 1
    return kinds.kind_of(function) is Kind.FUNCTION and function in purity.QUESTIONS


def answer(heap: Heap, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """The result of a call that changes nothing, and whose result is a value."""
    given = *args, *kwargs.values()
    names = list(map(heap.expression, given))
    if None in names or _has_changed(heap, given, set()):
        return NotImplemented
    call = partial(with_keywords, function, tuple(kwargs)) if kwargs else function
    try:
        with heap.recorder.suspended():
            result = call(*map(heap.numbers.fix, given))
    except Exception:  # The step may catch it, so it has to come from the step's own call.
        return NotImplemented
    expression, known = heap.checks.call(call, *map(str, names)), heap.find(given[0])
    label = f"{function.__name__}({known.label if known else ''})"
    return heap.meet(result, expression, label) if kinds.is_value(result) else NotImplemented


def element(heap: Heap, array: Any, key: Any) -> Any:
    """One number of a NumPy array from outside, such as a table of rates."""
    known, position = heap.find(array), key._value if is_symbol(key) else key
    if known is None or array.ndim != 1 or type(position) is not int:
        return NotImplemented
    if not -len(array) <= position < len(array) or _has_changed(heap, array, set()):
        return NotImplemented
    if is_symbol(key) and key._name and type(array[position]) in kinds.NUMBERS:
        return heap.numbers.early(array[position], f"{known.name}[{key._name}]", known.label)
    position = operator.index(heap.numbers.fix(key))
    if not kinds.is_value(number := array[position]):
        return NotImplemented
    return heap.meet(number, f"{known.name}[{position}]", f"{known.label}[{position}]")


def _has_changed(heap: Heap, item: Any, seen: set[int]) -> bool:
    """Whether the step has changed `item`, its attributes, or what its containers hold."""
    known, kind = heap.find(item), kinds.kind_of(item)
    if id(item) in seen:
        return False
    seen.add(id(item))
    if type(item) is np.ndarray:  # A tensor may share its memory.
        low, high = getattr(np.lib, "array_utils", np).byte_bounds(item)  # NumPy 2 moved it.
        written = [x for x in heap.recorder.regions.values() if x.root.changes]
        return any(x.begin < high and low < x.begin + value(x.placeholder).nbytes for x in written)
    if known and known.changed and kind is not Kind.TENSOR:
        return True
    if kind is Kind.OBJECT:
        table = heap.find(getattr(item, "__dict__", None))
        return bool(table and table.changed)
    parts = places.get_contents(item) if kind is Kind.CONTAINER else item
    holds = kind in (Kind.CONTAINER, Kind.TUPLE)
    return holds and any(_has_changed(heap, part, seen) for part in parts)
