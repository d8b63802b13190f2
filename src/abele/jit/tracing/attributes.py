"""Follows Python's own rules for finding an attribute, to note where each one is read or written.

Properties, `__getattr__` and the like are Python code, which is watched as it runs.
"""

import enum
import logging
import types
import weakref
from collections.abc import Callable
from contextvars import Token
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.capture import Traced
from abele.jit.places import MISSING
from abele.jit.tracing import kinds, purity
from abele.jit.tracing.attempt import is_users
from abele.jit.tracing.heap import Heap, Known
from abele.jit.tracing.kinds import Kind, class_attribute, is_library, kind_of
from abele.jit.tracing.numbers import Array, Symbol

_IN_C = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, property)
_ABOUT_MEMORY = {"_version", "_cdata", "_base", "__array_interface__", "__cuda_array_interface__"}
_ABOUT_HISTORY = {"grad_fn", "is_leaf", "retains_grad", "output_nr"}
_KEEP_TEXT = {"join", "format", *(method.__name__ for method in purity.PADDING)}
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SETTLED = (logging.Logger, torch.dtype, torch.memory_format, torch.layout)
"""What else a library's globals hold that no result depends on changing."""
_UNFOLLOWED = (torch.utils.hooks.RemovableHandle,)
"""Classes whose own state no result depends on."""


class Attributes:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.checks, self.attempt = heap, heap.checks, heap.attempt
        self._seen: dict[tuple[Any, ...], None] = {}

    def read(self, owner: Any, name: str, trusted: bool = False) -> None:
        """If `trusted`, a library is reading, and is taken to find its own functions unchanged."""
        heap, kind = self.heap, type(owner)
        if kind in (Symbol, Array):
            return
        if kind is Token and name == "old_value":
            self.attempt.refuse("A context variable's old value is read")
        if kind in weakref.ProxyTypes and (target := kinds.referent(owner)) is not None:
            self.read(target, name, trusted)
        elif kind is super:
            if owner.__self_class__ is not None:
                self.read_class(owner.__self_class__, name, owner.__thisclass__)
        elif isinstance(owner, types.ModuleType):
            table = heap.root(vars(owner), owner.__name__, attributes=True)
            self.read_global(table, name, trusted and is_library(owner.__name__))
        elif isinstance(owner, type):
            self.read_class(kind, name)
            self.read_class(owner, name)
        elif isinstance(owner, Tensor):
            self._read_tensor(owner, name)
        else:
            self._read_instance(owner, name)

    def forbid_late_read(self, changeable: bool, label: str) -> None:
        """A backward pass that the caller makes would read the state of its own time."""
        if (
            self.attempt.after_the_step
            and changeable
            and (frame := self.attempt.frame())
            and is_users(frame)
        ):
            self.attempt.refuse(
                f"A hook or a custom backward reads {label}",
                "Save that in ctx, or put the backward pass inside the compiled function.",
            )

    def read_global(self, table: Known, name: str, trusted: bool) -> None:
        value = table.item.get(name, MISSING)
        self.forbid_late_read(value is not MISSING and not is_code(value), name)
        if not (trusted and (value is MISSING or is_code(value) or isinstance(value, _SETTLED))):
            self.heap.read_item(table, name)

    def read_class(self, kind: type, name: str, after: type | None = None) -> None:
        """`kind`, or one of its instances, looks for `name` among its bases."""
        if (kind, name, after) in self._seen or kind in _UNFOLLOWED or kinds.is_written_in_c(kind):
            return
        if id(kind) in self.heap.fresh:
            return
        self._seen[kind, name, after] = None
        heap, checks = self.heap, self.checks
        base, value = class_attribute(kind, name, after)
        label = f"{kind.__name__}.{name}"
        if _is_internal(kind, name) and (base is None or is_code(value)):
            return
        if isinstance(value, _METHODS) and not after and name.isidentifier() and name.isascii():
            if not hasattr(type(kind), name) or name == "__call__":
                checks.require(f"{checks.constant(kind)}.{name} is {checks.constant(value)}", label)
            return
        order = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
        for each in order:
            if not (
                kinds.is_written_in_c(each) or (each is not base and is_library(each.__module__))
            ):
                heap.read_attribute(heap.root(each, each.__name__), name)
            if each is base:
                break

    def write(self, owner: Any, name: str, removes: bool, generic: bool = False) -> None:
        """If `generic`, `object`'s own method is at work, whatever the class defines."""
        heap, kind = self.heap, type(owner)
        method = class_attribute(kind, "__delattr__" if removes else "__setattr__")[1]
        if not generic and isinstance(method, types.FunctionType):
            return
        if isinstance(owner, type):
            if owner not in _UNFOLLOWED and id(owner) not in heap.fresh:
                heap.write_attribute(heap.root(owner, owner.__name__), name)
                self._seen = {key: None for key in self._seen if key[1] != name}
            return
        known = heap.root(owner, "") if isinstance(owner, types.ModuleType) else heap.find(owner)
        if known is None and kind is types.FunctionType and id(owner) not in heap.fresh:
            known = heap.root(owner, owner.__name__)
        if known is None:
            return
        descriptor = class_attribute(kind, name)[1]
        if known.kind is Kind.OPAQUE:
            heap.refuse_opaque(known)
        elif not hasattr(type(descriptor), "__set__"):
            if hasattr(owner, "__dict__"):
                heap.write_item(heap.attributes_of(known), name, removes)
        elif type(descriptor) is types.MemberDescriptorType or name in _SETTABLE.get(
            known.kind, ()
        ):
            if known.kind is Kind.TENSOR:
                heap.use(owner, deep=False)
            if name != "requires_grad":  # It has a method too, so it is compared at the end.
                heap.write_attribute(known, name)
        elif isinstance(descriptor, _IN_C):
            self.attempt.refuse(f"{known.label}.{name} is assigned")

    def setter(self, owner: Any, name: str) -> Callable[[Any], None] | None:
        """What to call in place of assigning this attribute, if the real one must not be."""
        if name != "data" or not isinstance(owner, Tensor):
            return None

        def rebind(new: Any) -> None:
            if not isinstance(new, Tensor):
                raise TypeError(f"Variable data has to be a tensor, but got {type(new).__name__}")
            with self.attempt.aside():
                self.heap.recorder.rebind(owner, new)

        return rebind

    def before_backward(self, results: Any, accumulates: bool) -> None:
        """Autograd is about to read the gradients and hooks of what `results` depend on."""
        heap, self.attempt.ran_backward = self.heap, True
        for outside in (
            [] if self.attempt.after_the_step else heap.recorder.history_of(results).leaves
        ):
            known = heap.known[id(outside.tensor)]
            for name in _HOOKS[: 1 + accumulates]:
                if (hooks := heap.read_attribute(known, name)) is not None:
                    heap.read_all(heap.known[id(hooks)])
            if outside.tensor is not outside.real:
                if outside.real.retains_grad or any(getattr(outside.real, x) for x in _HOOKS):
                    self.attempt.refuse(f"{known.label} has a history of gradients, and hooks")
                self.checks.require(f"not {known.name}.is_leaf", known.label)
            else:
                if not isinstance(outside.real, torch.nn.Parameter):
                    self.checks.require(f"{known.name}.is_leaf", known.label)
                if accumulates:
                    self._read_grad(known)
                    heap.write_attribute(known, "grad")

    def _read_grad(self, known: Known) -> None:
        first = "grad" not in known.read and "grad" not in known.written
        unmet = first and self.heap.find(known.item.grad) is None
        if (grad := self.heap.read_attribute(known, "grad")) is not None and unmet:
            self.heap.recorder.outside[id(grad)].examined = False

    def _read_tensor(self, tensor: Tensor, name: str) -> None:
        heap = self.heap
        if name in _ABOUT_MEMORY and not (name == "_base" and isinstance(tensor, Traced)):
            self.attempt.refuse(f"A tensor's {name} is read")
        if (known := heap.find(tensor)) is None:
            return
        heap.use(tensor)
        if name in _ABOUT_HISTORY or name == "grad":
            if not heap.recorder.outside[id(tensor)].real.is_leaf:
                self.attempt.refuse(f"{known.label}.{name} is read, and it has a history")
            if name != "grad":
                self.checks.require(f"{known.name}.is_leaf", known.label)
        if name == "grad":
            self._read_grad(known)
        elif name in _HOOKS:
            heap.read_attribute(known, name)
        elif name == "__dict__":
            heap.attributes_of(known)
        elif not hasattr(Tensor, name):
            heap.read_item(heap.attributes_of(known), name)

    def _read_instance(self, owner: Any, name: str) -> None:
        heap, kind = self.heap, type(owner)
        known = heap.find(owner)
        if known is None and kind is types.FunctionType and id(owner) not in heap.fresh:
            known = heap.root(owner, owner.__name__)
        if known is not None or not is_library(kind.__module__):
            self.read_class(kind, name)
        if kind_of(owner) is Kind.VALUE and name not in _KEEP_TEXT:
            heap.use(owner)
        if known is None or name == "__class__":
            return
        base, found = class_attribute(kind, name)
        self.forbid_late_read(known.kind is not Kind.FIXED and not callable(found), known.label)
        if known.behind and not callable(found):
            self.attempt.refuse(f"{known.label}.{name} is read after an update that is put off")
        if known.kind is Kind.OPAQUE:
            self._read_opaque(known, name, found)
        elif name == "__dict__":
            if found is not None:
                heap.attributes_of(known)
        elif isinstance(found, _IN_C):
            if known.kind in (Kind.OBJECT, Kind.FUNCTION, Kind.CONTAINER):
                heap.read_attribute(known, name)
        elif kind is types.MethodType and base is None:
            self.read(owner.__func__, name)
        elif not hasattr(type(found), "__set__") and _has_attributes(known):
            own = name in heap.attributes_of(known).item
            if own or base is None or not _is_internal(base, name):
                heap.read_item(heap.attributes_of(known), name)

    def _read_opaque(self, known: Known, name: str, found: Any) -> None:
        if isinstance(known.item, np.ndarray) and name in ("shape", "ndim", "dtype", "size"):
            self.heap.read_attribute(known, name)
        elif not callable(found):  # A method is judged when it is called.
            self.heap.refuse_opaque(known)


_SETTABLE = {Kind.TENSOR: ("grad", "requires_grad"), Kind.OBJECT: ("cell_contents",)}


def _has_attributes(known: Known) -> bool:
    kind = type(known.item)
    followed = known.kind in (Kind.OBJECT, Kind.FUNCTION, Kind.CONTAINER, Kind.TUPLE, Kind.WRAPPER)
    # The methods of a built-in container are not looked for in its attributes.
    if known.kind is Kind.CONTAINER and kinds.is_written_in_c(kind):
        return False
    followed |= isinstance(known.item, enum.Enum)
    return followed and kind is not types.MethodType and hasattr(known.item, "__dict__")


def is_code(value: Any) -> bool:
    """Whether `value` is defined once, and has no state of its own."""
    fixed = kind_of(value) in (Kind.FIXED, Kind.FUNCTION) or kinds.is_c_function(value)
    return fixed or isinstance(value, staticmethod | classmethod)


def _is_internal(kind: type, name: str) -> bool:
    """Whether `name` is a private part of a library's class, which users do not replace."""
    return name.startswith("_") and is_library(kind.__module__)
