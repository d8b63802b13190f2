"""What the methods of lists, dicts, sets and deques read and write."""

import itertools
from collections import defaultdict
from typing import Any

from abele.jit.plan import Args, Kwargs
from abele.jit.tracing.heap import Heap, Known

_CHANGING = """pop popitem popleft appendleft extend extendleft remove insert sort reverse rotate
    move_to_end add discard update clear difference_update intersection_update __init__ __delitem__
    symmetric_difference_update __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__"""
_KEYED = ("get", "__getitem__", "__setitem__", "__delitem__", "pop", "setdefault", "__contains__")
_BLIND = (
    "append",
    "appendleft",
    "insert",
    "__len__",
    "items",
    "keys",
    "values",
    "copy",
    "__iter__",
)
_POURING = ("extend", "extendleft", "__iadd__")


def call_method(heap: Heap, container: Any, name: str, args: Args, kwargs: Kwargs) -> None:
    """A method that is written in C is about to be called."""
    if name in ("add", "index", "count", "remove", *_KEYED):
        heap.compare(*args[:1])
    if name == "add" or name in _KEYED:
        if args:
            heap.use_key(args[0])
        if name == "__setitem__" and type(args[0]) is slice:
            heap.use(args[1], deep=False)
    elif name not in _BLIND:
        for item in args:
            heap.use(item, deep=name not in _POURING and not isinstance(item, dict))
    if (known := heap.find(container)) is not None:
        _call_outside(heap, known, name, args, kwargs)
    if name in ("sort", "index", "count", "remove", "__eq__", "__ne__", "__repr__"):
        heap.use((container, args))


def _call_outside(heap: Heap, known: Known, name: str, args: Args, kwargs: Kwargs) -> None:
    container = known.item
    is_dict = isinstance(container, dict)
    if name in ("get", "__getitem__") or (is_dict and name == "__contains__"):
        subscript(heap, known, args[0], inserts=name == "__getitem__")
    elif name == "__setitem__":
        heap.write_item(known, args[0])
    elif is_dict and name in ("pop", "__delitem__"):
        heap.write_item(known, args[0], removes=True)
    elif name == "setdefault":
        heap.read_item(known, args[0])
        if args[0] not in dict.keys(container):
            heap.write_item(known, args[0])
    elif is_dict and name == "update" and all(type(item) is dict for item in args):
        for key in itertools.chain(*args, kwargs):
            heap.write_item(known, key)
    elif name == "append":
        heap.append(known, list(args))
    elif name in ("extend", "__iadd__") and type(args[0]) in (list, tuple):
        heap.append(known, list(args[0]))
    elif name in _CHANGING.split():
        heap.rewrite(known, reads=name != "clear")
    else:
        heap.use(container, deep=name not in _BLIND)


def subscript(heap: Heap, known: Known, key: Any, inserts: bool) -> None:
    """An element of a container from outside is read."""
    heap.read_item(known, key)
    container = known.item
    if inserts and isinstance(container, defaultdict) and key not in dict.keys(container):
        heap.read_attribute(known, "default_factory")
        heap.write_item(known, key)
