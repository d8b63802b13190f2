"""Sorts Python objects by what can change about them."""

import enum
import functools
import gc
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from abele.base import torch_private

NUMBERS = (int, float, np.float64, np.float32, np.int64)
"""The types that can become inputs of a program."""

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


class Kind(enum.Enum):
    VALUE = enum.auto()  # Cannot change, and an equal one does as well.
    FIXED = enum.auto()  # Known by its identity: a class, a module, a function written in C.
    FUNCTION = enum.auto()
    WRAPPER = enum.auto()  # Holds only its `parts`, for good.
    TUPLE = enum.auto()
    CONTAINER = enum.auto()
    OBJECT = enum.auto()  # Has all of its state in attributes.
    TENSOR = enum.auto()
    OPAQUE = enum.auto()  # Has state that only C code sees.


_KINDS: list[tuple[Any, Kind]] = [
    (enum.Enum, Kind.FIXED),
    (torch.Tensor, Kind.TENSOR),
    ((types.NoneType, int, float, complex, str, bytes, range, types.EllipsisType), Kind.VALUE),
    ((np.number, np.bool_, np.dtype, re.Pattern, PurePath, types.NotImplementedType), Kind.VALUE),
    ((torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size), Kind.VALUE),
    ((frozenset, torch.finfo, torch.iinfo, types.UnionType, types.GenericAlias), Kind.VALUE),
    (types.FunctionType, Kind.FUNCTION),
    ((types.MethodType, functools.partial, slice, staticmethod, classmethod), Kind.WRAPPER),
    ((types.BuiltinMethodType, types.MethodWrapperType), Kind.WRAPPER),
    ((type, types.ModuleType, types.CodeType, property, np.ufunc, torch.Generator), Kind.FIXED),
    ((types.MethodDescriptorType, types.WrapperDescriptorType), Kind.FIXED),
    ((types.GetSetDescriptorType, types.MemberDescriptorType), Kind.FIXED),
    ((types.ClassMethodDescriptorType, *torch_private.STATELESS_CLASSES), Kind.FIXED),
    (tuple, Kind.TUPLE),
]
_BY_BASE: dict[Any, Kind] = dict.fromkeys(
    (dict, OrderedDict, defaultdict, list, deque, set), Kind.CONTAINER
)
_WITH_ATTRIBUTES: Any = object, types.SimpleNamespace, threading.local, types.CellType, weakref.ref
_BY_BASE |= dict.fromkeys(_WITH_ATTRIBUTES, Kind.OBJECT)
_DISPATCHED = type(np.mean)
CACHED_FUNCTION = type(functools.cache(len))


class UnreadTexts(tuple[str, ...]):
    """Stands for a tuple of texts that changes, such as a batch's file names, until it is read."""

    __slots__ = ()
    __class__ = tuple  # type: ignore[assignment]


def is_texts(item: Any) -> bool:
    return type(item) is tuple and {*map(type, item)} == {str}


def kind_of(item: Any) -> Kind:
    kind: Any = type(item)
    return _kind_of_type(kind)


@functools.lru_cache(maxsize=1024)
def _kind_of_type(kind: type) -> Kind:
    for types_, found in _KINDS:
        if issubclass(kind, types_):
            # A subclass of a number or a string can have attributes too.
            has_state = found is Kind.VALUE and kind.__dictoffset__ and types_ is _KINDS[2][0]
            return Kind.OPAQUE if has_state else found
    if type(kind).__name__ == "pybind11_type" and hasattr(kind, "__members__"):
        return Kind.VALUE  # An extension's enumeration.
    if kind in (CACHED_FUNCTION, _DISPATCHED) or (kind.__module__ or "").startswith("typing"):
        return Kind.FIXED
    return _BY_BASE.get(c_base(kind), Kind.OPAQUE)


def is_written_in_c(kind: type) -> bool:
    if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    if type(kind).__name__ == "pybind11_type" and kind.__module__.startswith("torch._C"):
        return True
    # An extension's class is mutable too, but its instances hold more than their slots.
    base: Any = kind.__base__
    slots = sum(isinstance(item, types.MemberDescriptorType) for item in vars(kind).values())
    inner = (kind.__weakrefoffset__ > 0 >= base.__weakrefoffset__) + (
        kind.__dictoffset__ > 0 >= base.__dictoffset__
    )
    return kind.__basicsize__ > base.__basicsize__ + 8 * (slots + inner)


def c_base(kind: Any) -> Any:
    """The nearest base that is written in C."""
    while not is_written_in_c(kind):
        kind = kind.__base__
    return kind


def parts(item: Any) -> tuple[str, ...]:
    """The attributes that make up a `WRAPPER`."""
    if isinstance(item, functools.partial):
        return "func", "args", "keywords"
    if isinstance(item, slice):
        return "start", "stop", "step"
    if isinstance(item, staticmethod | classmethod):
        return ("__func__",)
    return ("__func__", "__self__") if type(item) is types.MethodType else ("__name__", "__self__")


def referent(proxy: Any) -> Any:
    """The object behind a weak proxy, or None if it has gone or is a class."""
    with suppress(ReferenceError, AttributeError):
        found = proxy.__sizeof__.__self__
        return found if any(each is proxy for each in weakref.getweakrefs(found)) else None
    return None


def proxied(item: Any) -> Any:
    """The dict behind a read-only view, unless it is a class's own."""
    if type(item) is not types.MappingProxyType:
        return None
    table = gc.get_referents(item)[0]
    return table if type(table) in (dict, OrderedDict) and "__module__" not in table else None


def is_c_function(item: Any) -> bool:
    """Whether `item` is built in, and is not a method of an instance."""
    if not isinstance(item, types.BuiltinFunctionType):
        return False
    owner = item.__self__
    from_pybind = type(owner).__name__.startswith(("PyCapsule", "pybind11_"))
    return from_pybind or isinstance(owner, types.NoneType | types.ModuleType | type)


def is_value(item: Any) -> bool:
    """Whether `item` is a `VALUE`, or a plain tuple of them."""
    return all(map(is_value, item)) if type(item) is tuple else kind_of(item) is Kind.VALUE


def same(first: Any, second: Any) -> bool:
    """Whether two values would do for each other: 1 and 1.0 differ, as do 0.0 and -0.0."""
    if type(first) is not type(second):
        return False
    if type(first) in (tuple, frozenset):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float | np.floating) and (first == 0 or first != first):
        return repr(first) == repr(second)
    return bool(first == second)


def class_attribute(kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
    """The class in which `kind` finds `name`, or None, and what that holds."""
    order = kind.__mro__
    for base in order if after is None else order[order.index(after) + 1 :]:
        if name in vars(base):
            return base, vars(base)[name]
    return None, None


def is_library(module: Any) -> bool:
    """Whether the module of this name is Python's or torch's own."""
    package = str(module).partition(".")[0]
    return package == "torch" or is_standard(package)


@functools.lru_cache(maxsize=1024)
def is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return package == "typing_extensions"
    # A user's own `code.py` or `profile.py` may have taken the name.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))
