"""Keeps a module in step with the executor that trains it. All the tricks that takes are here.

Training changes only the executor's copy of the weights. While the module's tensors are out of
date, each has a class that fetches the new values when they are first read, and then steps aside.
Some readers, such as `torch.tensor(p)` and TorchScript, never ask a tensor's class. For their sake
the tensor also stands on the executor's memory meanwhile, and gets its own back with the values.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from abele.base import torch_private
from abele.base.signals import signals_deferred
from abele.capture import Traced
from abele.ir.graph import tensors_of
from abele.runtime.session import Session
from abele.step import names
from poptorch._errors import Error, translated_errors
from poptorch._logging import backend_logger, logger
from poptorch._trace.variables import HostVariable

_PROPERTIES = "shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_cpu is_meta"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__hash__")),
}
_ORDINARY = (Tensor, nn.Parameter)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Work on real tensors even if a garbage collection interrupts some model's compilation."""
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        yield


class HostWeights:
    """The module's tensors and the session's copies of them."""

    def __init__(self, variables: Mapping[str, HostVariable], session: Session):
        self._variables, self._session = variables, session
        step = session.step
        self._changing = [
            name for name in variables if name in step.trained or name in step.changed
        ]
        self._steady = variables.keys() - self._changing
        self._tensors = {name: host.tensor for name, host in variables.items()}
        """Where a pull goes. It follows the module, but only while the host is up to date."""
        self._shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self._set_aside: dict[str, Tensor] = {}
        """The own memory of each host tensor that stands on the session's for now."""
        self._missed: set[str] = set()
        self.stale = False
        self._touched = False
        """Whether a tensor that training does not change has been used since it became stale."""
        self._marks = 0
        self._stamps: dict[str, tuple[int, int]] = {}
        """The identity and the count of changes of each tensor, when it last equalled its copy."""
        self.on_read: Callable[[], Callable[[], None] | None] = lambda: None
        """Gives the function that should make an implicit pull, if it still exists."""
        self.on_copy: Callable[[], None] = lambda: None
        """Called whenever the host and the session have been made equal."""

    def push(self, chosen: Iterable[str] | None = None) -> None:
        """Copy the host's tensors to the session."""
        wanted = list(self._variables if chosen is None else chosen)
        for name in wanted:
            if self._present(name) is None:
                raise Error(f"{self._misfit(name)}. Call destroy() and compile it again.")
        if chosen is None:
            self._settle_before_push()
            backend_logger.info("Writing weights from host to IPU memory")
        with signals_deferred():
            for name in wanted:
                host = self._variables[name]
                self._session.write(names.variable(name), host.for_replicas(host.tensor.detach()))
                self._stamps[name] = _stamp(host.tensor)
            self.on_copy()

    def pull(self) -> None:
        """Copy into the host's tensors whatever the step changes."""
        backend_logger.info("Writing weights from IPU to host")
        with self._session.held(), plain_torch(), torch.no_grad():
            if not self.stale:
                self._follow_module()
            self._give_back_memory()
            for name in self._changing:
                host, slot, tensor = (
                    self._variables[name],
                    names.variable(name),
                    self._tensors[name],
                )
                if tensor.shape != self._shapes[name]:
                    continue
                if host.grouping is None:
                    self._session.read_into(slot, tensor)
                else:
                    tensor.copy_(host.for_host(self._session.read(slot)))
                self._stamps[name] = _stamp(tensor)
            self._unwatch()
            self.on_copy()

    def refresh(self) -> bool:
        """Pull if the host is out of date, and say whether it was."""
        if not self.stale:
            return False
        with translated_errors():
            self._session.check_readable()
        logger.debug("Implicit copyWeightsToHost()")
        marks = self._marks
        (self.on_read() or self.pull)()
        if self.stale and self._marks == marks:  # With more marks, another thread has trained.
            self._unwatch()
        return True

    @property
    def exposed(self) -> bool:
        """Whether anything has had the chance to change the tensors since the latest training."""
        return self._touched or not self.stale

    def difference(
        self, chosen: Iterable[str], thorough: bool, followed: "HostWeights | None"
    ) -> tuple[str, bool] | None:
        """A tensor that is newer than its copy, and whether another executor is training it.

        Unless `thorough`, values are compared only where torch has counted a change.
        """
        with torch_private.without_function_modes():
            for name in chosen:
                if (tensor := self._present(name)) is None or isinstance(tensor, Traced):
                    continue
                if (trainer := _trainer_of(tensor)) is not None:
                    if trainer is not self and trainer is not followed:
                        return name, True
                elif (stamp := _stamp(tensor)) != self._stamps.get(name) or thorough:
                    if not self._equals_copy(name, tensor) and _trainer_of(tensor) is None:
                        return name, False
                    self._stamps[name] = stamp
        return None

    def _equals_copy(self, name: str, tensor: Tensor) -> bool:
        if self._variables[name].grouping or tensor.is_meta:
            return True
        copy = self._session.live(names.variable(name))
        tensor = tensor.detach().to(copy)
        return tensor.equal(copy) or tensor.allclose(copy, 0, 0, equal_nan=True)

    def mark_stale(self) -> None:
        self._marks += 1
        if not self.stale:
            self._watch()

    def _settle_before_push(self) -> None:
        """Keep the training if the user has changed something. Otherwise a push is to undo it."""
        if not self.stale:
            return
        replaced = any(
            host.tensor is not self._tensors[name] for name, host in self._variables.items()
        )
        if self._touched or replaced:
            self.refresh()
        else:
            logger.warning(
                "copyWeightsToDevice() undoes the training since the module's weights were last "
                "read. To keep it, call copyWeightsToHost() first."
            )
            self._unwatch()

    def _present(self, name: str) -> Tensor | None:
        """The tensor that the module has under a name, if it still fits the session."""
        found = self._variables[name].find()
        return found if found is not None and found.shape == self._shapes[name] else None

    def _misfit(self, name: str) -> str:
        found = self._variables[name].find()
        now = "has been removed" if found is None else f"now has the shape {list(found.shape)}"
        return f"{name} {now}, but the model was compiled for {list(self._shapes[name])}"

    def _follow_module(self) -> None:
        for name in self._variables:
            if (found := self._present(name)) is not None:
                if not isinstance(found, Traced):  # Another thread is compiling the module.
                    self._tensors[name] = found
            elif name not in self._missed:
                self._missed.add(name)
                logger.warning(
                    "%s. It runs as it was compiled, until destroy().", self._misfit(name)
                )

    @signals_deferred()
    def _watch(self) -> None:
        with plain_torch():
            self._follow_module()
            self.stale, self._touched = True, False
            for name in self._changing:
                tensor = _used(self._tensors[name])  # Another executor may be watching it.
                self._lend_memory(name, tensor)
                _watch(tensor, self._on_use)
            for tensor in map(self._tensors.__getitem__, self._steady):
                if type(tensor) in _ORDINARY:
                    _watch(tensor, self._on_touch)
                else:
                    self._touched = True

    @signals_deferred()
    def _unwatch(self) -> None:
        self._give_back_memory()
        for name, tensor in self._tensors.items():
            _release(tensor, self._on_touch if name in self._steady else self._on_use)
        self.stale = False

    def _on_use(self, tensor: Tensor) -> None:
        self.refresh()

    def _on_touch(self, tensor: Tensor) -> None:
        self._touched = True
        _release(tensor, self._on_touch)

    def _lend_memory(self, name: str, tensor: Tensor) -> None:
        if type(tensor) not in _ORDINARY or self._variables[name].grouping or tensor.is_inference():
            return
        live = self._session.live(names.variable(name))
        if (live.device, live.dtype, live.shape) == (tensor.device, tensor.dtype, tensor.shape):
            self._set_aside[name], tensor.data = tensor.data, live

    def _give_back_memory(self) -> None:
        with plain_torch():
            for name in list(self._set_aside):
                if (own := self._set_aside.pop(name, None)) is not None:
                    self._tensors[name].data = own


class _Stale:
    """Mixed into the class of a host tensor whose next use a `HostWeights` must hear of."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with torch_private.without_function_modes():
                return func(*args, **(kwargs or {}))
        for tensor in tensors_of((args, kwargs)):
            _used(tensor)
        return func(*args, **(kwargs or {}))

    def detach(self) -> Any:
        tensor = _used(self)
        # `Parameter(p)` has seen a subclass by now, and so insists on a result of p's own class.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ and type(self) is nn.Parameter:
            return nn.Parameter(tensor, requires_grad=False)
        return tensor.detach()

    def __repr__(self) -> str:
        return repr(_used(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _used(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _used(self).__deepcopy__(memo)


def _watch(tensor: Tensor, on_use: Callable[[Tensor], None]) -> None:
    vars(tensor)["_on_use"] = on_use
    tensor.__class__ = _stale_class(type(tensor))


def _release(tensor: Tensor, on_use: Callable[[Tensor], None]) -> None:
    """Undo `_watch`, unless that has been done and someone else may be watching."""
    if vars(tensor).get("_on_use") == on_use:
        if issubclass(kind := type(tensor), _Stale):
            tensor.__class__ = kind.__bases__[1]
        vars(tensor).pop("_on_use", None)


def _trainer_of(tensor: Tensor) -> HostWeights | None:
    """Whoever has newer values than `tensor` does."""
    on_use = vars(tensor).get("_on_use")
    return on_use.__self__ if on_use and on_use.__func__ is HostWeights._on_use else None


def _stamp(tensor: Tensor) -> tuple[int, int]:
    with torch_private.without_function_modes():
        return id(tensor), torch_private.times_written(tensor)


def _used(tensor: Any) -> Any:
    if isinstance(tensor, _Stale) and (on_use := vars(tensor).get("_on_use")):
        on_use(tensor)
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
        self.host_weights: HostWeights | None = None
        self.copies = 0
        """How often weights have gone between the module and its trainer."""
        self._ended = False
        self._module = weakref.ref(module)
        self._destroy = weakref.WeakMethod(destroy)
        self._original = type(module)
        self._wrapper = _wrapper_class(self._original, self)
        self.wrap()

    def refresh(self) -> None:
        if self.host_weights is not None:
            self.host_weights.refresh()

    def count_copy(self) -> None:
        self.copies += 1

    def wrap(self) -> None:
        module = self._module()
        if module is not None and type(module) is self._original and not self._ended:
            object.__setattr__(module, "__class__", self._wrapper)

    def unwrap(self) -> None:
        if (module := self._module()) is not None and type(module) is self._wrapper:
            object.__setattr__(module, "__class__", self._original)

    def destroy(self) -> None:
        if destroy := self._destroy():
            destroy()
        self.end()

    def end(self) -> None:
        self.unwrap()
        self.host_weights, self._ended = None, True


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
