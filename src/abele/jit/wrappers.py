"""Stands between a caller and a compiled function. A capture watches this code like the user's."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, cast

from torch import is_grad_enabled, nn

BOUND = "bound object"
"""The keyword under which `scan` is given a method's object."""


def call_watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_back(function: Any, /, *args: Any) -> Any:
    """Call a function for C code, such as the key of `sorted`."""
    return function(*args)


def call_property(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an object whose `__call__` is a property."""
    kind: Any = type(function)
    return kind.__call__.fget(function)(*args, **kwargs)


def call_inside(compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return compiled.__wrapped__(*args, **kwargs)


def call_data_parallel(
    model: Any, broadcast: Any, expect_gradients: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The part of `DistributedDataParallel.forward` that reads and writes the user's objects."""
    before_data_parallel(model, broadcast)
    result = model.module(*args, **kwargs)
    after_data_parallel(model, expect_gradients)
    return result


def before_data_parallel(model: Any, broadcast: Any) -> None:
    if model.will_sync_module_buffers():
        named = model.module.named_buffers()
        broadcast([x for name, x in named if name not in model.parameters_to_ignore])


def after_data_parallel(model: Any, expect_gradients: Any) -> None:
    model.require_forward_param_sync = is_grad_enabled() and model.require_backward_grad_sync
    if model.require_forward_param_sync:
        expect_gradients(trained_parameters(model))


def trained_parameters(model: Any) -> list[Any]:
    named, ignored = model.module.named_parameters(), model.parameters_to_ignore
    return [x for name, x in named if x.requires_grad and name not in ignored]


def drained(iterable: Iterable[Any]) -> list[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return items


def paired(pairs: Iterable[Any]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        table[key] = value
    return table


def chained(iterables: Iterable[Iterable[Any]]) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


class CompiledMethod:
    """A compiled function that is bound to an object."""

    __slots__ = ("__func__", "__self__")

    def __init__(self, compiled: Any, owner: Any) -> None:
        self.__func__, self.__self__ = compiled, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.__func__.__wrapped__.__get__(self.__self__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)

    def scan(self, /, *stacks: Any, **kwargs: Any) -> Any:
        return self.__func__.scan(*stacks, **kwargs, **{BOUND: self.__self__})

    def repeat(self, count: int, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.repeat(count, self.__self__, *args, **kwargs)


def compiled_module(module: nn.Module, compiled: Any) -> nn.Module:
    """A module that shares all of its attributes with `module`, and whose call is `compiled`."""
    twin: nn.Module = object.__new__(_compiled_class(cast(Any, type(module))))
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "_abele_compiled", compiled)
    return twin


@cache
def _compiled_class(base: type) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._abele_compiled(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return compiled_module, (self._abele_compiled.__wrapped__, self._abele_compiled)

    members: dict[str, Any] = {
        name: property(lambda self, name=name: getattr(self._abele_compiled, name))  # type: ignore[misc]
        for name in ("scan", "repeat")
        if not hasattr(base, name)
    }
    members |= {"__slots__": ("_abele_compiled",), "__module__": base.__module__}
    return type(base)(base.__name__, (base,), members | {"__call__": call, "__reduce_ex__": reduce})
