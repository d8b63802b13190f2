"""Judges each call before it is made. Python code is watched as it runs, so any may be called.

Code written in C cannot be watched. It may be called only if it is known to depend on its arguments
alone, and then those count as read.
"""

import functools
import inspect
import itertools
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor

from abele.base import torch_private
from abele.functional.substitutes import call_substituted
from abele.ir.graph import map_tensors
from abele.jit.plan import Args
from abele.jit.tracing import (
    containers,
    context,
    kinds,
    purity,
    questions,
    scalars,
    showing,
    substitutes,
)
from abele.jit.tracing.attempt import is_users
from abele.jit.tracing.attributes import Attributes
from abele.jit.tracing.distributed import Distributed
from abele.jit.tracing.heap import Known
from abele.jit.tracing.kinds import Kind, class_attribute, kind_of
from abele.jit.tracing.numbers import Array, is_symbol, map_symbols, symbols_in
from abele.jit.wrappers import call_back, call_property, call_watched, chained, drained, paired

Thunk = Callable[[], Any]


_NUMPY = set(map(id, purity.NUMPY))
_ABOUT_TYPES = ("__new__", "__subclasshook__", "__instancecheck__")


class Calls:
    def __init__(self, attributes: Attributes) -> None:
        self.attributes, self.heap = attributes, attributes.heap
        self.numbers, self.attempt = self.heap.numbers, self.heap.attempt
        self.distributed = Distributed(self.heap)
        self._tables = substitutes.engine_tables()
        self._own = {id(key): new for key, new in substitutes.SUBSTITUTES.items()}
        self._engines = {id(key) for table in self._tables for key in table}

    def judge(self, function: Any, args: Args, kwargs: dict[str, Any], used: bool) -> Thunk | None:
        """What to call instead, if anything. `used` says whether the result is."""
        function, args, kwargs = _unwrapped(function, args, kwargs)
        heap, kind = self.heap, type(function)
        heap.recorder.placement.note_call(function)
        if showing.only_shows(function, args, used):
            return lambda: showing.put_off(heap, function, args, kwargs)
        if id(function) in self._own or id(function) in self._engines:
            return self._substituted(function, args, kwargs)
        if (stand_in := self.distributed.stand_ins.get(id(function))) is not None:
            return lambda: stand_in(*args, **kwargs)
        if questions.is_question(function, args):
            with self.attempt.aside():
                answer = questions.answer(heap, function, args, kwargs)
            if answer is not NotImplemented:
                return lambda: answer
        if function is torch.utils.checkpoint.checkpoint:
            return lambda: substitutes.checkpointed(heap, call_watched, *args, **kwargs)
        if id(function) in _NUMPY or kind is np.ufunc:
            heap.use((args, kwargs))
            return self._aside(self._numpy, function, args, kwargs)
        if kind is types.FunctionType:
            if function.__name__ in purity.SEEDING and function.__module__ == "torch.random":
                self.attempt.refuse(f"torch.{function.__name__} is called")
            if function in purity.MOVES and not kwargs and _is_to_the_cpu(*args):
                return lambda: args[0]
            if function in purity.PARSING and not kwargs and kinds.is_value(args):
                heap.use(args)
                return self._aside(function, *args)
            if function is inspect.getfullargspec and len(args) == 1:
                return self._argument_names(*args)
            if function in purity.SEALED:
                return self._aside(functools.partial(function, *args, **kwargs))
            return (
                self._formatting(function, args, kwargs) if function in purity.FORMATTING else None
            )
        if kind is kinds.CACHED_FUNCTION:
            return lambda: substitutes.cached_result(heap, function, args, kwargs)
        if isinstance(function, torch_private.STATELESS_CLASSES):
            return self._torch(function, "", args, kwargs)
        if isinstance(class_attribute(kind, "__call__")[1], types.FunctionType):
            self.attributes.read_class(kind, "__call__")
            return None
        if type(class_attribute(kind, "__call__")[1]) is property:
            return lambda: call_property(function, *args, **kwargs)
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

    def _argument_names(self, function: Any) -> Thunk | None:
        """`inspect.getfullargspec`, which need not be watched for a plain function or method."""
        inner = function.__func__ if type(function) is types.MethodType else function
        if type(inner) is not types.FunctionType or hasattr(inner, "__signature__"):
            return None
        for name in ("__defaults__", "__kwdefaults__", "__annotations__", "__signature__"):
            self.attributes.read(inner, name)
            self.heap.use(getattr(inner, name, None), deep=False)
        return self._aside(inspect.getfullargspec, function)

    def _follow(self, reference: Known) -> Any:
        return self.heap.meet(reference.item(), f"{reference.name}()", f"{reference.label}()")

    def _formatting(self, function: Any, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        if any(map(showing.is_late, (*args, *kwargs.values()))):
            return self._aside(lambda: showing.formatted(self.heap, function, *args, **kwargs))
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
        if kind in purity.SETTING_UP:
            self.attempt.sets_up = self.attempt.refusal is None
            self.attempt.refuse(f"A {kind.__name__} is set up", "")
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
        if function in purity.BLIND or (name in _ABOUT_TYPES and len(args) == 1):
            return None
        if (reflection := _REFLECTION.get(function)) is not None:
            return reflection(self, *args) if args else self.attempt.refuse(f"{name}() is called")
        if function in purity.FORMATTING:
            return self._formatting(function, args, kwargs)
        if name == "apply" and issubclass(function.__self__, torch.autograd.Function):
            for item in args:  # They are handed to Python code.
                if isinstance(item, Tensor):
                    heap.use(item)
            return None
        if torch_private.is_own(function):
            return self._torch(function, name, args, kwargs)
        numeric = module == "math" or function in purity.ARITHMETIC
        if numeric and not kwargs and self._has_symbols(args, {}):
            heap.use(args)
            return self._aside(self._arithmetic, function, args)
        if function == itertools.chain.from_iterable:
            return lambda: chained(*args)
        if function in (dict, OrderedDict) and [*map(type, args)] == [types.GeneratorType]:
            return lambda: real(paired(*args), **kwargs)  # Its values are not looked at.
        if not purity.is_pure(function, module, name):
            self.attempt.refuse(f"{_qualified(function, name)} is called, which cannot be followed")
        for item in (*args, *kwargs.values()):
            heap.use(item, deep=function not in purity.SHALLOW and name != "__new__")
        if function in (set, frozenset) and args and type(args[0]) in (list, tuple):
            heap.compare(*args[0])
        if (
            function in purity.CALLS_BACK
            or "key" in kwargs
            or (function is iter and len(args) == 2)
        ):
            given, options = tuple(map(_watched, args)), {k: _watched(x) for k, x in kwargs.items()}
            if function not in purity.MAPPING:
                heap.use((given, options))
            return lambda: real(*given, **options)
        return None

    def _numpy(self, function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        if any(type(item) is Array or isinstance(item, Tensor) for item in args):
            self.attempt.refuse("NumPy computes with a tensor's values", "Compute it in torch.")
        if self._has_symbols(args, {}) and not kwargs and all(map(_is_number, args)):
            return self.numbers.apply(function, *args)
        return function(
            *map_symbols(self.numbers.fix, args), **map_symbols(self.numbers.fix, kwargs)
        )

    def _arithmetic(self, function: Any, args: Args) -> Any:
        if function in (min, max) and len(args) == 1 and type(args[0]) in (list, tuple):
            args = tuple(args[0])
            if len(args) == 1:
                return args[0]
        if not all(map(_is_number, args)):
            return function(*map_symbols(self.numbers.fix, args))
        if function in (min, max):
            return functools.reduce(functools.partial(self.numbers.apply, function), args)
        return self.numbers.apply(
            operator.pow if function is pow and len(args) == 2 else function, *args
        )

    def _torch(self, function: Any, name: str, args: Args, kwargs: dict[str, Any]) -> Thunk | None:
        heap = self.heap
        if name in purity.TENSOR_MEMORY or torch_private.changes_settings(function, name):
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
        elif method is str.format or (method in purity.PADDING and showing.is_late(owner)):
            return self._formatting(method, (owner, *args), kwargs)
        elif defined_by is ContextVar and name in ("get", "set", "reset") and known and not kwargs:
            return self._aside(context.call_method, heap, known, name, args)
        elif defined_by is Context and name == "run":
            self.attempt.refuse("A function is run in another context")
        elif known and type(owner) is types.MappingProxyType:
            heap.use((owner, args))
        elif isinstance(owner, torch.Generator) or (known and kind is Kind.OPAQUE):
            if defined_by is not torch_private.Engine:
                label = known.label if known else "a generator"
                self.attempt.refuse(f"{label}.{name} is called, whose effects cannot be followed")
            return self._torch(method, name, args, kwargs)
        elif torch_private.is_own(defined_by):
            return self._torch(method, name, (owner, *args), kwargs)
        elif kind is Kind.CONTAINER and defined_by is not object:
            containers.call_method(heap, owner, name, args, kwargs)
            if name == "sort" and "key" in kwargs:
                heap.use(key := _watched(kwargs["key"]))
                return lambda: method(owner, **kwargs | {"key": key})
        elif defined_by is object and name in (
            "__reduce_ex__",
            "__reduce__",
            "__getstate__",
            "__dir__",
        ):
            plain = known and known.kind is Kind.OBJECT and not hasattr(owner, "__slots__")
            if name == "__dir__" or (known and not plain):
                self.attempt.refuse("An object is copied or listed whole")
            if known:
                heap.read_all(heap.attributes_of(known))
        elif name == "join" and isinstance(owner, str):
            return lambda: owner.join(drained(*args))
        elif kind is not Kind.FUNCTION and name not in ("__init__", "send", "throw"):
            heap.use((args, kwargs))
            heap.use(owner, deep=False)
        return None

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
            if isinstance(item, str):
                self.heap.use(item, deep=False)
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
        known, frame = self.heap.find(item), self.attempt.frame()
        if known and frame and is_users(frame):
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


def _is_to_the_cpu(_: Any = None, *targets: Any) -> bool:
    return [*map(type, targets)] == [torch.device] and targets[0].type == "cpu"


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | np.number)


def _qualified(function: Any, name: str) -> str:
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else name


def _watched(item: Any) -> Any:
    """C code would call a function that is written in C unseen."""
    is_function = callable(item) and (isinstance(item, type) or not hasattr(item, "__iter__"))
    return functools.partial(call_back, item) if is_function else item
