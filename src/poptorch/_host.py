"""Keeps a module in step with the executor that trains it. All the tricks that takes are here.

Training changes only the executor's copy of the weights. While the module's tensors are out of
date, each has a class that fetches the new values when they are first read, and then steps aside.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from abele import torch_private
from abele.graph import tensors_of
from abele.runtime.session import Session
from abele.signals import signals_deferred
from abele.step import names
from poptorch._errors import Error
from poptorch._logging import backend_logger, logger
from poptorch._variables import Home

_PROPERTIES = "shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_cpu is_meta"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__hash__")),
}


@contextmanager
def plain_torch() -> Iterator[None]:
    """Work on real tensors even if a garbage collection interrupts some model's compilation."""
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        yield


class Mirror:
    """The module's tensors and the session's copies of them."""

    def __init__(self, homes: Mapping[str, Home], session: Session):
        self._homes, self._session = homes, session
        step = session.step
        self._changing = [name for name in homes if name in step.trained or name in step.changed]
        self._shapes = {name: home.tensor.shape for name, home in homes.items()}
        self._watched: list[Tensor] = []
        self.stale = False
        self._marks = 0
        self.on_read: Callable[[], Callable[[], None] | None] = lambda: None
        """Gives the function that should make an implicit pull, if it still exists."""
        self.on_copy: Callable[[], None] = lambda: None
        """Called whenever the host and the session have been made equal."""

    def push(self, chosen: Iterable[str] | None = None) -> None:
        """Copy the host's tensors, as they are, to the session."""
        if chosen is None:
            backend_logger.info("Writing weights from host to IPU memory")
            self._unwatch()
        tensors = {
            name: self._homes[name].tensor for name in (self._homes if chosen is None else chosen)
        }
        for name, tensor in tensors.items():
            if tensor.shape != self._shapes[name]:
                raise Error(
                    f"{name} now has the shape {list(tensor.shape)}, but the model was compiled "
                    f"for {list(self._shapes[name])}. Call destroy() and compile it again."
                )
        with signals_deferred():
            for name, tensor in tensors.items():
                stack = self._homes[name].for_replicas(tensor.detach())
                self._session.write(names.variable(name), stack)
            self.on_copy()

    def pull(self) -> None:
        """Copy into the host's tensors whatever the step changes."""
        backend_logger.info("Writing weights from IPU to host")
        with signals_deferred(), plain_torch(), torch.no_grad():
            for name in self._changing:
                home, slot = self._homes[name], names.variable(name)
                if home.grouping is None:
                    self._session.read_into(slot, home.tensor)
                else:
                    home.tensor.copy_(home.for_host(self._session.read(slot)))
            self._unwatch()
            self.on_copy()

    def refresh(self) -> bool:
        """Pull if the host is out of date, and say whether it was."""
        if not self.stale:
            return False
        logger.debug("Implicit copyWeightsToHost()")
        marks = self._marks
        (self.on_read() or self.pull)()
        if self._marks == marks:  # Otherwise another thread may have trained since the pull.
            self._unwatch()
        return True

    def mark_stale(self) -> None:
        self._marks += 1
        if not self.stale:
            self._watch()

    @signals_deferred()
    def _watch(self) -> None:
        for name in self._changing:
            tensor = self._homes[name].tensor
            if isinstance(tensor, _Stale):  # Another executor trains it too.
                vars(tensor)["_mirror"].refresh()
            vars(tensor)["_mirror"] = self
            tensor.__class__ = _stale_class(type(tensor))
            self._watched.append(tensor)
        self.stale = True

    @signals_deferred()
    def _unwatch(self) -> None:
        while self._watched:
            tensor = self._watched.pop()
            tensor.__class__ = type(tensor).__bases__[1]
            del vars(tensor)["_mirror"]
        self.stale = False


class _Stale:
    """Mixed into the class of a host tensor whose newest value is in a session."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with torch_private.without_function_modes():
                return func(*args, **(kwargs or {}))
        for tensor in tensors_of((args, kwargs)):
            _refreshed(tensor)
        return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return repr(_refreshed(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _refreshed(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _refreshed(self).__deepcopy__(memo)


def _refreshed(tensor: Any) -> Any:
    if isinstance(tensor, _Stale):
        vars(tensor)["_mirror"].refresh()
    return tensor


@cache
def _stale_class(base: type) -> type:
    return type(base.__name__, (_Stale, base), {"__slots__": ()})


class Wrapping:
    """What a module that is wrapped for training knows about its executor."""

    def __init__(self, module: nn.Module, destroy: Callable[[], None]):
        if wrapping_of(module):
            raise RuntimeError(
                "Model has already been wrapped in 'poptorch.trainingModel'. Call model.destroy() "
                "on the model to unwrap before wrapping again."
            )
        self.mirror: Mirror | None = None
        self.copies = 0
        """How often weights have gone between the module and its trainer."""
        self._ended = False
        self._module = weakref.ref(module)
        self._destroy = weakref.WeakMethod(destroy)
        self._original = type(module)
        self._wrapper = _wrapper_class(self._original, self)
        self.wrap()

    def refresh(self) -> None:
        if self.mirror is not None:
            self.mirror.refresh()

    def count_copy(self) -> None:
        self.copies += 1

    def wrap(self) -> None:
        module = self._module()
        if module is not None and type(module) is self._original and not self._ended:
            module.__class__ = self._wrapper

    def unwrap(self) -> None:
        if (module := self._module()) is not None and type(module) is self._wrapper:
            module.__class__ = self._original

    def destroy(self) -> None:
        if destroy := self._destroy():
            destroy()
        self.end()

    def end(self) -> None:
        self.unwrap()
        self.mirror, self._ended = None, True


def wrapping_of(module: nn.Module) -> Wrapping | None:
    return vars(type(module)).get("_abele_wrapping")


def _wrapper_class(original: Any, wrapping: Wrapping) -> type:
    def named_parameters(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        wrapping.refresh()
        return original.named_parameters(self, *args, **kwargs)

    def unwrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            wrapping.refresh()
            with unwrapping(self):
                return method(self, *args, **kwargs)

        return call

    members = {
        "_abele_wrapping": wrapping,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,  # Libraries look a model up by str(type(model)).
        "destroy": lambda self: wrapping.destroy(),
        "named_parameters": named_parameters,
        "__reduce_ex__": unwrapped(_reduced),
    }
    for name in ("__deepcopy__", "save_pretrained"):  # Each puts the class into what it makes.
        if hasattr(original, name):
            members[name] = unwrapped(getattr(original, name))
    return type(original)(f"Poptorch{original.__name__}", (original,), members)


def _reduced(module: nn.Module, protocol: int) -> Any:
    # Protocol 2's form names the class in a way that pickle checks against the wrapped object.
    return module.__reduce_ex__(1)


@contextmanager
def unwrapping(module: nn.Module) -> Iterator[None]:
    """Give a module its own class for a while."""
    wrapping = wrapping_of(module)
    if wrapping:
        wrapping.unwrap()
    try:
        yield
    finally:
        if wrapping:
            wrapping.wrap()
