"""Judges each call before it is made. Python code is watched as it runs, so it may always be called.

Code written in C cannot be watched. It may be called only if it is known to depend on its arguments
alone, and then those count as read.
"""

import builtins
import contextvars
import functools
import itertools
import operator
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor

from abele.base import torch_private
from abele.functional.substitutes import call_substituted
from abele.ir.graph import map_tensors
from abele.jit.tracing import kinds, scalars, substitutes
from abele.jit.tracing.attributes import Attributes
from abele.jit.tracing.heap import Known
from abele.jit.tracing.kinds import Kind, class_attribute, kind_of
from abele.jit.tracing.numbers import Array, Later, is_symbol, map_symbols, symbols_in
from abele.jit.wrappers import call_watched, chained

Thunk = Callable[[], Any]
Args = tuple[Any, ...]


def _named(module: Any, names: str) -> set[Any]:
    return {getattr(module, name) for name in names.split() if hasattr(module, name)}


_BLIND = _named(builtins, "isinstance issubclass callable super object slice property classmethod")
_BLIND |= {staticmethod, functools.partial, types.MethodType, types.SimpleNamespace}
_BLIND |= {contextvars.copy_context, weakref.ref, itertools.repeat, operator.is_, operator.is_not}
"""These keep their arguments, or look only at their types."""
_SHALLOW = _named(builtins, "iter next enumerate zip list tuple reversed any all bool map filter")
_SHALLOW |= {deque, *_named(itertools, "chain islice zip_longest product cycle starmap pairwise")}
_DEEP = _named(
    builtins,
    "abs ascii bin chr complex dict divmod float format frozenset hash hex int max min ord pow "
    "range repr round set sorted str sum bytes",
)
_DEEP |= {OrderedDict, defaultdict, functools.reduce}
_PURE_MODULES = {"math", "cmath", "itertools", "_bisect", "_abc", "_sre", "_struct", "_string"}
_PURE_OPERATORS = _named(
    operator,
    "add sub mul truediv floordiv mod pow neg abs matmul and_ or_ xor not_ lt le eq ne gt ge "
    "index truth contains getitem itemgetter",
)
_CALLS_BACK = {map, filter, functools.reduce, itertools.starmap, itertools.accumulate, defaultdict}
_ARITHMETIC = {abs, round, pow, min, max}
_FORMATTING = {str, repr, format, str.format, Tensor.__format__, Tensor.__repr__}
_MUTATORS = {"pop", "popitem", "popleft", "appendleft", "extendleft", "remove", "insert", "sort"}
_MUTATORS |= {"reverse", "rotate", "move_to_end", "add", "discard", "update", "__init__", "extend"}
_MUTATORS |= {"__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"}
_MUTATORS |= {f"{name}_update" for name in ("difference", "intersection", "symmetric_difference")}
_STORING = {"append", "appendleft", "insert", "__setitem__", "setdefault", "get", "__getitem__"}
_STORING |= {
    "pop",
    "__delitem__",
    "__len__",
    "items",
    "keys",
    "values",
    "copy",
    "clear",
    "__iter__",
}
_TENSOR_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "set_", "_use_count", "apply_"}
_TENSOR_MEMORY |= {"map_", "map2_", "is_set_to", "_make_subclass", "as_subclass", "_is_view"}


class Calls:
    def __init__(self, attributes: Attributes) -> None:
        self.attributes, self.heap = attributes, attributes.heap
        self.numbers, self.attempt = self.heap.numbers, self.heap.attempt
        self._tables = substitutes.engine_tables()
        self._own = {id(key): new for key, new in substitutes.SUBSTITUTES.items()}
        self._engines = {id(key) for table in self._tables for key in table}

    def judge(self, function: Any, args: Args, kwargs: dict[str, Any], used: bool) -> Thunk | None:
        """What to call instead, if anything. `used` says whether the result is."""
        function, args, kwargs = _unwrapped(function, args, kwargs)
        heap, kind = self.heap, type(function)
        if substitutes.only_shows(function, args, used):
            return lambda: self._put_off(function, args, kwargs)
        if id(function) in self._own or id(function) in self._engines:
            return self._substituted(function, args, kwargs)
        if function is torch.utils.checkpoint.checkpoint:
            return lambda: substitutes.checkpointed(heap, call_watched, *args, **kwargs)
        if kind is types.FunctionType:
            return self._formatting(function, args, kwargs) if function in _FORMATTING else None
        if kind is kinds.CACHED_FUNCTION:
            return self._aside(substitutes.cached_result, heap, function, args, kwargs)
        if isinstance(function, torch_private.STATELESS_CLASSES):
            return self._torch(function, "", args, kwargs)
        if isinstance(class_attribute(kind, "__call__")[1], types.FunctionType):
            self.attributes.read_class(kind, "__call__")
            return None
        if isinstance(function, type):
            return self._construct(function, args, kwargs)
        if kind is weakref.ref:
            known = heap.find(function)
            return None if known is None else self._aside(self._follow, known)
        if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType) and args:
            return self._method(function, args[0], args[1:], kwargs)
        return self._builtin(function, args, kwargs)

    def _aside(self, function: Callable[..., Any], *args: Any) -> Thunk:
        def run() -> Any:
            with self.attempt.aside():
                return function(*args)

        return run

    def _follow(self, reference: Known) -> Any:
        return self.heap.meet(reference.item(), f"{reference.name}()", f"{reference.label}()")

    def _put_off(self, function: Any, args: Args, kwargs: dict[str, Any]) -> None:
        with self.attempt.aside():
            as_text = "tensorboard" not in str(getattr(function, "__module__", ""))
            args, kwargs = substitutes.as_it_is_now(self.heap, (args, kwargs), as_text)
            if function is warnings.warn and (line := self.attempt.line()):
                function, args = _warn_at, (*line, *args)
        self.heap.afterwards.append((function, args, kwargs))

    def _formatting(self, function: Any, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        if any(map(substitutes.is_late, (*args, *kwargs.values()))):
            return self._aside(lambda: substitutes.formatted(self.heap, function, *args, **kwargs))
        objects = [x for x in (*args, *kwargs.values()) if kind_of(x) is Kind.OBJECT]
        if function is str.format and any(map(self.heap.find, objects)):
            self.attempt.refuse("str.format is given an object", "Use an f-string.")
        self.heap.use((args, kwargs))
        return None

    def _substituted(self, function: Any, args: Args, kwargs: dict[str, Any]) -> Thunk:
        def run() -> Any:
            own = self._own.get(id(function))
            if own and (result := own(self.heap, *args, **kwargs)) is not NotImplemented:
                return result
            if function in (float, int):
                self.heap.use(args)
                return function(*args, **kwargs)
            self.heap.use((args, kwargs))
            if id(function) not in self._engines or self._has_symbols(args, kwargs):
                name = getattr(function, "__name__", "")
                return scalars.call(self.numbers, function, name, args, kwargs)
            # Torch would read some of these straight from memory.
            traced = map_tensors(self._as_input, args)
            converts = (
                function in (torch.as_tensor, torch.tensor) and args and isinstance(args[0], Tensor)
            )
            return call_substituted(
                self._tables, function, *(args if converts else traced), **kwargs
            )

        if (
            function in (float, int)
            and args
            and kind_of(args[0]) is Kind.OBJECT
            and not is_symbol(args[0])
        ):
            return lambda: function(*args, **kwargs)
        return self._aside(run)

    def _as_input(self, tensor: Tensor) -> Tensor:
        plain = tensor.requires_grad or self.heap.find(tensor) is None
        return tensor if plain else self.heap.recorder.traced(tensor)

    def _has_symbols(self, args: Args, kwargs: dict[str, Any]) -> bool:
        return self.numbers.exist and next(symbols_in((args, kwargs)), None) is not None

    def _construct(self, kind: type, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        base = kinds.c_base(kind)
        if base is not kind:
            for name in ("__new__", "__init__"):
                self.attributes.read_class(kind, name)
                if isinstance(getattr(kind, name), types.FunctionType):
                    return None  # What it passes on to its base is judged then.
        if issubclass(base, BaseException):
            return None
        return self._builtin(base, args, kwargs, kind)

    def _builtin(self, function: Any, args: Args, kwargs: Any, real: Any = None) -> Thunk | None:
        heap, real = self.heap, real or function
        name = getattr(function, "__name__", type(function).__name__)
        module = str(getattr(function, "__module__", ""))
        hashable = kinds.is_c_function(function) or kind_of(function) is Kind.FIXED
        if not hashable:
            if known := heap.find(function):
                heap.refuse_opaque(known)
            if not isinstance(function, operator.itemgetter) and not torch_private.is_own(function):
                self.attempt.refuse(f"{name} is called, whose state cannot be followed")
            heap.use((args, kwargs))
            return None
        if function in _BLIND or (name in ("__new__", "__subclasshook__") and len(args) == 1):
            return None
        if (reflection := _REFLECTION.get(function)) is not None:
            return reflection(self, *args) if args else self.attempt.refuse(f"{name}() is called")
        if function in _FORMATTING:
            return self._formatting(function, args, kwargs)
        if name == "apply" and issubclass(function.__self__, torch.autograd.Function):
            for item in args:  # They are handed to Python code.
                heap.use(item) if isinstance(item, Tensor) else None
            return None
        if torch_private.is_own(function):
            return self._torch(function, name, args, kwargs)
        numeric = module == "math" or function in _ARITHMETIC or isinstance(function, np.ufunc)
        if numeric and not kwargs and self._has_symbols(args, {}):
            heap.use(args)
            return self._aside(self._arithmetic, function, args)
        if function == itertools.chain.from_iterable:
            return lambda: chained(*args)
        pure = function in _DEEP or function in _PURE_OPERATORS or module in _PURE_MODULES
        pure |= isinstance(function, np.ufunc) or name in ("fromkeys", "__new__")
        if not (pure or function in _SHALLOW or _is_pure_numpy(function, module)):
            self.attempt.refuse(
                f"{_qualified(function, name)} is called, whose effects cannot be followed"
            )
        for item in (*args, *kwargs.values()):
            heap.use(item, deep=function not in _SHALLOW and name != "__new__")
        if (
            function in (set, frozenset)
            and args
            and kind_of(args[0]) in (Kind.CONTAINER, Kind.TUPLE)
        ):
            heap.compare(*args[0])
        if any(type(item) is Array for item in args):
            self.attempt.refuse("NumPy computes with a tensor's values")
        if function in _CALLS_BACK or "key" in kwargs or (function is iter and len(args) == 2):
            given, options = tuple(map(_watched, args)), {k: _watched(x) for k, x in kwargs.items()}
            if function is not defaultdict:
                return lambda: real(*given, **options)
        if (module.startswith("numpy") or numeric) and self._has_symbols(args, kwargs):
            return lambda: real(*map_symbols(self.numbers.fix, args), **kwargs)
        return None

    def _arithmetic(self, function: Any, args: Args) -> Any:
        if function in (min, max) and len(args) == 1 and type(args[0]) in (list, tuple):
            args = tuple(args[0])
            if len(args) == 1:
                return args[0]
        if not all(isinstance(item, int | float | np.number) for item in args):
            return function(*map_symbols(self.numbers.fix, args))
        if function in (min, max):
            return functools.reduce(functools.partial(self.numbers.apply, function), args)
        return self.numbers.apply(
            operator.pow if function is pow and len(args) == 2 else function, *args
        )

    def _torch(self, function: Any, name: str, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        heap = self.heap
        if name in _TENSOR_MEMORY or torch_private.changes_settings(function, name):
            self.attempt.refuse(f"torch's {name} is called, whose effects cannot be followed")
        if name == "storage_offset" and (known := heap.find(args[0])):
            heap.meet(
                args[0].storage_offset(), f"{known.name}.storage_offset()", known.label, False
            )
        if name in ("detach_", "retain_grad") and (known := heap.find(args[0])):
            self.attributes.read(args[0], "is_leaf")
        heap.use((args, kwargs))
        if name == "run_backward":
            self.attributes.before_backward(args[0], kwargs.get("accumulate_grad", True))
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], Tensor):
            indexer: Any = scalars.get_item if name == "__getitem__" else scalars.set_item
            return self._aside(indexer, self.numbers, *args)
        if self._has_symbols(args, kwargs) or scalars.takes_tensor_as_number(name, args, kwargs):
            return self._aside(scalars.call, self.numbers, function, name, args, kwargs)
        return None

    def _method(self, method: Any, owner: Any, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        heap, name, defined_by = self.heap, method.__name__, method.__objclass__
        known, kind = heap.find(owner), kind_of(owner)
        if name == "__getattribute__":
            self.attributes.read(owner, args[0])
        elif name in ("__setattr__", "__delattr__"):
            self.attributes.write(owner, args[0], name == "__delattr__", generic=True)
            if setter := self.attributes.setter(owner, args[0]):
                return lambda: setter(args[1])
        elif name in ("__get__", "__set__") and not isinstance(
            owner, types.FunctionType | property
        ):
            if isinstance(owner, types.MemberDescriptorType | types.GetSetDescriptorType):
                (
                    self.attributes.read
                    if name == "__get__"
                    else functools.partial(self.attributes.write, removes=False, generic=True)
                )(args[0], owner.__name__)
        elif name == "__call__":
            return self.judge(owner, args, kwargs, True) if not isinstance(owner, type) else None
        elif method is str.format:
            return self._formatting(method, (owner, *args), kwargs)
        elif isinstance(owner, torch.Generator) or (known and kind is Kind.OPAQUE):
            if defined_by is not torch_private.Engine:
                label = known.label if known else "a generator"
                self.attempt.refuse(f"{label}.{name} is called, whose effects cannot be followed")
            return self._torch(method, name, args, kwargs)
        elif torch_private.is_own(defined_by):
            return self._torch(method, name, (owner, *args), kwargs)
        elif kind is Kind.CONTAINER and defined_by is not object:
            return self._container_method(known, name, args, kwargs)
        elif defined_by is object and name in (
            "__reduce_ex__",
            "__reduce__",
            "__getstate__",
            "__dir__",
        ):
            if known or name == "__dir__":
                self.attempt.refuse("An object is copied or listed whole")
        elif name == "join" and isinstance(owner, str):
            heap.use(args[0], deep=False)
        elif kind is not Kind.FUNCTION and name not in ("__init__", "send", "throw"):
            heap.use((args, kwargs))
            if isinstance(owner, types.MappingProxyType) and name != "__len__":
                self.attempt.refuse("A class's __dict__ is read")
        return None

    def _container_method(
        self, known: Known | None, name: str, args: Args, kwargs: Any
    ) -> Thunk | None:
        heap = self.heap
        if name in ("add", "__contains__", "index", "count", "remove", "get", "setdefault"):
            heap.compare(*args[:1])
        if name not in _STORING:
            for item in args:
                heap.use(
                    item,
                    deep=name not in ("extend", "add", "__iadd__")
                    and not (name == "update" and isinstance(item, dict)),
                )
        if known is None:
            return None
        container = known.item
        is_dict = isinstance(container, dict)
        if name in ("get", "__getitem__") or (is_dict and name == "__contains__"):
            self.subscript(known, args[0], inserts=name == "__getitem__")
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
        elif name in _MUTATORS or name in ("clear", "__delitem__"):
            heap.rewrite(known, reads=name != "clear")
        else:
            heap.use(container, deep=name not in _STORING)
        return None

    def subscript(self, known: Known, key: Any, inserts: bool) -> None:
        """An element of a container from outside is read."""
        self.heap.read_item(known, key)
        container = known.item
        if inserts and isinstance(container, defaultdict) and key not in dict.keys(container):
            self.heap.read_attribute(known, "default_factory")
            self.heap.write_item(known, key)

    def _get_attribute(self, owner: Any, name: str, *_: Any) -> None:
        self.heap.use(name)
        self.attributes.read(owner, name)

    def _set_attribute(self, owner: Any, name: str, *value: Any) -> Thunk | None:
        self.heap.use(name)
        self.attributes.write(owner, name, removes=not value)
        setter = self.attributes.setter(owner, name)
        return (lambda: setter(*value)) if setter else None

    def _length(self, item: Any) -> Thunk | None:
        known = self.heap.find(item)
        if known is None or isinstance(
            class_attribute(type(item), "__len__")[1], types.FunctionType
        ):
            self.heap.use(item, deep=False) if isinstance(item, str) else None
        elif known.kind is Kind.CONTAINER:
            length = self.heap.read_length(known)
            return lambda: length
        elif isinstance(item, np.ndarray):
            self.attributes.read(item, "shape")
        else:
            self.heap.use(item, deep=False)
        return None

    def _identity(self, item: Any) -> None:
        """A library's own use of an `id` lasts only for the call. The user's may not."""
        self.heap.compare(item)
        known, line = self.heap.find(item), self.attempt.caller_module()
        if known and not kinds.is_library(line):
            self.heap.meet(id(item), f"id({known.name})", f"id({known.label})", replace=False)


_REFLECTION: dict[Any, Callable[..., Thunk | None]] = {
    getattr: Calls._get_attribute,
    hasattr: Calls._get_attribute,
    setattr: Calls._set_attribute,
    delattr: Calls._set_attribute,
    vars: lambda calls, owner: calls._get_attribute(owner, "__dict__"),
    len: Calls._length,
    id: Calls._identity,
}


def _unwrapped(function: Any, args: Args, kwargs: dict[str, Any]) -> tuple[Any, Args, Any]:
    """The same call, of a function that is bound to nothing."""
    while True:
        kind = type(function)
        if kind is types.MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif kind is functools.partial:
            function, args, kwargs = function.func, function.args + args, function.keywords | kwargs
        elif kind is staticmethod:
            function = function.__func__
        elif kind is types.MethodWrapperType:
            method = vars(function.__objclass__)[function.__name__]
            return method, (function.__self__, *args), kwargs
        elif kind is types.BuiltinMethodType and not kinds.is_c_function(function):
            owner, name = function.__self__, function.__name__
            methods = (vars(base).get(name) for base in type(owner).__mro__)
            found = next((x for x in methods if type(x) is types.MethodDescriptorType), None)
            return (found, (owner, *args), kwargs) if found else (function, args, kwargs)
        else:
            return function, args, kwargs


def _is_pure_numpy(function: Any, module: str) -> bool:
    return (
        module.startswith("numpy")
        and not module.startswith("numpy.random")
        and function.__name__ not in ("fromfile", "frombuffer")
    )


def _qualified(function: Any, name: str) -> str:
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else name


def _warn_at(file: str, line: int, message: Any, category: Any = None, *_: Any, **__: Any) -> None:
    warnings.warn_explicit(message, category or UserWarning, file, line, registry=_WARNED)


_WARNED: dict[Any, Any] = {}


def _watched(item: Any) -> Any:
    """C code would call a function that is written in C unseen."""
    unseen = callable(item) and not isinstance(item, types.FunctionType | Later)
    return (
        functools.partial(call_watched, item)
        if (unseen and not hasattr(item, "__iter__")) or isinstance(item, type)
        else item
    )
