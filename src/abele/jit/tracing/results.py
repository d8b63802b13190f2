"""Writes the Python that follows a run of the program: the step's writes, prints and result."""

import types
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture import Traced
from abele.capture.views import View
from abele.jit import places
from abele.jit.places import ATTRIBUTE, CONTENTS, ITEM, MISSING, Access, Place
from abele.jit.script import listed
from abele.jit.tracing import kinds, memory, sparse
from abele.jit.tracing.heap import Heap, Known
from abele.jit.tracing.kinds import Kind, is_value, kind_of
from abele.jit.tracing.numbers import TEXT, Later


@dataclass(eq=False)
class Output:
    """A tensor that the program fills, and that is new in each call."""

    view: View
    traced: Tensor | None
    """The tensor that it is to the step, unless it is only the memory of several."""
    device: torch.device
    replaces: str | None = None
    """The variable of the tensor whose gradient it becomes, if the old one may be used for it."""


class Results:
    """`lines` take the checks' variables that are in `needed`, and the outputs as o0, o1..."""

    def __init__(self, heap: Heap) -> None:
        self.heap, self.script = heap, heap.checks
        self.recorder, self.attempt = heap.recorder, heap.attempt
        self.lines: list[str] = []
        self.needed: dict[str, None] = {}
        self.outputs: list[Output] = []
        self.places: list[str] = []
        """An expression for each place that is written."""
        self.written: list[tuple[str, Any]] = []
        """The label of each of those places, and what the capture left there."""
        self.repeatable = True
        """Whether doing it once after several runs does as well as doing it after each."""
        self.tensors: list[tuple[str, Traced]] = []
        self._replacing: dict[str, str] = {}
        self._built: dict[int, tuple[Any, str]] = {}

    def variable(self, name: str) -> str:
        if name[0] != "c":
            self.needed[name] = None
        return name

    def index(self, name: str) -> int:
        """Where a variable is among those that the checks give."""
        self.needed[name] = None
        return list(self.needed).index(name)

    def write(self, result: Any) -> list[str]:
        """The lines that make the step's tensors, writes and prints, and return `result`."""
        self._add_writes()
        for function, args, kwargs in self.heap.afterwards:
            self.repeatable = False
            call = f"{self.script.constant(function)}(*{self.build(args)}, **{self.build(kwargs)})"
            self.lines.append(call)
        returned = self.build(result)
        return [*self._place_tensors(), *self.lines, f"return {returned}"]

    def _add_writes(self) -> None:
        for known in list({id(known): known for known in self.heap.known.values()}.values()):
            if known.changed:
                if known.sampled:
                    self.attempt.refuse(f"{known.label} is changed, and read at a moving position")
                self._write(known)
        for outside in self.recorder.outside.values():
            tensor, name = outside.tensor, outside.name
            if outside.rebound and not _is_same_place(
                self.recorder.traced(tensor), outside.original
            ):
                self._set(ATTRIBUTE, outside.label, name, "data", self.recorder.traced(tensor))
            if not outside.real.is_leaf and (tensor.grad is not None or not tensor.requires_grad):
                self.attempt.refuse(
                    f"A backward pass reaches {outside.label}, which was computed outside",
                    "Detach it, or compute it in the function.",
                )
            if tensor.requires_grad != outside.required_grad:
                self._set(ATTRIBUTE, outside.label, name, "requires_grad", tensor.requires_grad)

    def _write(self, known: Known) -> None:
        item, name = known.item, known.name
        if known.rewritten:
            self._set(CONTENTS, known.label, name, None, places.get_contents(item))
        elif known.appended:
            self._note(CONTENTS, known.label, name, "None", places.get_contents(item))
            extend, self.repeatable = places.base_of(item).extend, False
            self.lines.append(
                self.script.call(extend, name, listed(map(self.build, known.appended)))
            )
        else:
            access = ITEM if known.kind is Kind.CONTAINER else ATTRIBUTE
            order = list(places.base_of(item).__iter__(item)) if known.removed else []
            for key in sorted(known.written, key=lambda k: order.index(k) if k in order else -1):
                value = access.get(item, key)
                if key in known.removed:
                    self._set(access, self.heap.label(known, key), name, key, MISSING)
                elif key in known.read and known.read[key] is value:
                    continue
                if not (value is MISSING and key in known.removed):
                    self._set(access, self.heap.label(known, key), name, key, value, known)

    def _note(self, access: Access, label: str, owner: str, key: str, value: Any) -> None:
        self.places.append(
            self.script.call(Place, self.script.constant(access), self.variable(owner), key)
        )
        self.written.append((label, value))

    def _set(
        self,
        access: Access,
        label: str,
        owner: str,
        key: Any,
        value: Any,
        known: Known | None = None,
    ) -> None:
        count, tensor_owner = len(self.tensors), known is None or known.kind is Kind.TENSOR
        if tensor_owner and access is ATTRIBUTE:
            label = label if known else f"{label}.{key}"
        where, new = self.build(key), self.build(value)
        self._note(access, label, owner, where, value)
        if known is not None and known.kind is Kind.TENSOR and key == "grad":
            before = known.read.get("grad")
            old = self.recorder.outside.get(id(before))
            alike = key not in known.read or (before is None) == (value is None)
            self.repeatable &= alike and not (old and old.original)
        else:
            self.repeatable &= is_value(value) and (known is None or key not in known.read)
        if access is ATTRIBUTE and tensor_owner:
            self.lines.append(f"{owner}.{key} = {new}")
            if key == "grad" and len(self.tensors) > count:
                self._replacing[new] = owner
        elif access is ITEM and known and type(known.item) in (dict, list) and value is not MISSING:
            self.lines.append(f"{owner}[{where}] = {new}")
        else:
            self.lines.append(self.script.call(access.set, owner, where, new))

    def build(self, item: Any) -> str:
        """An expression for the like of `item` in a later call."""
        script = self.script
        if issubclass(type(item), Later):
            if getattr(item, "__dict__", {}).get("_name"):
                return self.variable(item._name)
            if id(item) not in self._built:
                self._bind(item, script.call(item._function, *map(self.build, item._args)))
        elif type(item) is str and len(parts := TEXT.split(item)) > 1:
            texts = self.heap.numbers.texts
            pieces = [texts[int(part)][0] if n % 2 else part for n, part in enumerate(parts)]
            return f"''.join({listed(map(self.build, pieces))})"
        elif item is MISSING or kind_of(item) is Kind.VALUE:
            return script.constant(item)
        elif known := self.heap.find(item):
            return self.variable(known.name)
        elif kind_of(item) is Kind.FIXED or kinds.is_c_function(item):
            return script.constant(item)
        elif id(item) not in self._built:
            self._make(item)
        return self._built[id(item)][1]

    def _bind(self, item: Any, expression: str | None) -> str:
        name = f"r{len(self._built)}"
        self._built[id(item)] = item, name
        if expression is not None:
            self.lines.append(f"{name} = {expression}")
        return name

    def _make(self, item: Any) -> None:
        script, kind, cls = self.script, kind_of(item), type(item)
        if isinstance(item, Tensor):
            if isinstance(item, torch.nn.Parameter):
                self.attempt.refuse("A parameter is made")
            if item.requires_grad and (item.is_leaf or item.retains_grad):
                self.attempt.refuse("A new tensor that collects a gradient is kept", "Detach it.")
            if (entries := self.recorder.sparse.find(item)) is not None:
                self.recorder.sparse.require(not item.requires_grad)
                given = entries.indices, entries.values, item.shape, entries.coalesced
                made = map(self.build, (*given, entries.has_gaps))
                name = self._bind(item, script.call(sparse.assembled, *made))
            else:
                self.tensors.append((name := self._bind(item, None), self.recorder.traced(item)))
            for key in vars(item).keys() - Traced.__annotations__.keys():
                self.lines.append(
                    f"setattr({name}, {script.constant(key)}, {self.build(vars(item)[key])})"
                )
            return
        if kind is Kind.TUPLE:
            parts = listed(map(self.build, item))
            if cls is not tuple:
                structure = hasattr(cls, "n_fields")
                maker = [cls] if structure else [tuple.__new__, script.constant(cls)]
                parts = script.call(*maker, parts)
            name = self._bind(item, parts)
        elif cls in (types.MethodType, slice):
            self._bind(
                item, script.call(cls, *(self.build(getattr(item, x)) for x in kinds.parts(item)))
            )
            return
        elif kind is Kind.FUNCTION and id(item) not in self.heap.fresh:
            self._bind(item, script.constant(item))
            return
        elif kind is Kind.CONTAINER or (kind is Kind.OBJECT and kinds.c_base(cls) in _PLAIN):
            base = kinds.c_base(cls)
            name = self._bind(item, script.call(base.__new__, script.constant(cls)))
            if base is deque:
                self.lines.append(script.call(deque.__init__, name, "()", self.build(item.maxlen)))
            if kind is Kind.CONTAINER and (contents := places.get_contents(item)):
                self.lines.append(
                    script.call(places.set_contents, name, "None", self.build(tuple(contents)))
                )
        elif cls is np.ndarray and item.dtype != object:
            self._bind(item, f"{script.constant(item.copy())}.copy()")
            return
        else:
            self.attempt.refuse(f"A new {cls.__name__} is returned or kept")
        self._copy_attributes(item, name)

    def _copy_attributes(self, item: Any, name: str) -> None:
        script = self.script
        for base in type(item).__mro__:
            for key, member in (
                vars(base).items() if base is defaultdict or not kinds.is_written_in_c(base) else ()
            ):
                if type(member) is types.MemberDescriptorType:
                    value = self.build(places.get_attribute(item, key))
                    self.lines.append(
                        script.call(places.set_attribute, name, script.constant(key), value)
                    )
        table = places.get_attribute(item, "__dict__")
        if table is not MISSING and table:
            pairs = self.build(tuple(table.items()))
            self.lines.append(
                f"{script.call(places.get_attribute, name, repr('__dict__'))}.update({pairs})"
            )

    def _place_tensors(self) -> list[str]:
        """Choose the outputs. Return the lines that make the step's tensors of them."""
        recorder, lines = self.recorder, []
        by_root: dict[View, list[tuple[str, Traced]]] = {}
        for name, traced in self.tensors:
            by_root.setdefault(traced.view_record.root, []).append((name, traced))
        for copy in recorder.copied_views:
            stale = copy.base.changes != copy.changes
            if copy.root is None:
                if stale:
                    self.attempt.refuse("A tensor is changed after .numpy() views it", "Clone it.")
                continue
            lasts = copy.root in by_root and (copy.base in by_root or copy.base in recorder.regions)
            if stale or lasts or copy.root.changes != copy.own_changes:
                self.attempt.retry_exactly(copy.line)
        for root, users in by_root.items():
            if (region := recorder.regions.get(root)) is not None:
                first = region.members[0]
                self.repeatable = False
                for name, traced in users:
                    if (
                        first.rebound
                        or traced.dtype != first.tensor.dtype
                        or (traced.requires_grad and len(region.members) > 1)
                    ):
                        self.attempt.refuse(f"A view of {first.label} is kept", "Clone it.")
                    source = self.variable(first.name) + ".detach()" * (not traced.requires_grad)
                    lines.append(
                        f"{name} = {self._view(source, traced, f'{first.name}.storage_offset()')}"
                    )
                continue
            (name, traced), *others = users
            if not others and memory.is_dense(traced):
                lines.append(f"{name} = o{len(self.outputs)}")
                self.outputs.append(
                    Output(traced.view_record, traced, traced.device, self._replacing.get(name))
                )
                continue
            whole = f"o{len(self.outputs)}"
            bases = [torch_private.base(x) for _, x in users if x.requires_grad]
            base = recorder.traced(bases[0]) if bases else None
            layout = root.layout if base is None else base.view_record.layout
            entire = memory.is_dense(layout) and layout.numel() == root.layout.numel()
            usable = base is None or (base.grad_fn is not None and all(x is base for x in bases))
            if not (entire and usable) or any(x.dtype != layout.dtype for _, x in users):
                self.attempt.refuse("Views of one tensor are kept in a rare form", "Clone them.")
            self.outputs.append(
                Output(root if base is None else base.view_record, base, traced.device)
            )
            for name, traced in users:
                source = whole + ".detach()" * (base is not None and not traced.requires_grad)
                lines.append(
                    f"{name} = {whole if traced is base else self._view(source, traced, '0')}"
                )
        return lines

    def _view(self, source: str, traced: Traced, offset: str) -> str:
        if self._has_own_gradient(traced):
            cause = "A view whose gradient a custom function or a hook changes is kept"
            self.attempt.refuse(cause, "Clone it.")
        layout, constant = traced.view_record.layout, self.script.constant
        place = constant(tuple(layout.shape)), constant(layout.stride())
        return f"{source}.as_strided({', '.join(place)}, {offset} + {layout.storage_offset()})"

    @staticmethod
    def _has_own_gradient(view: Tensor) -> bool:
        """Whether autograd does more between a view and its base than `as_strided` would."""
        node, last = view.grad_fn, torch_private.base(view).grad_fn
        while node is not None and node is not last and node.next_functions:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return True
            node = node.next_functions[0][0]
        return view.grad_fn is not last and torch_private.has_gradient_hooks(view)


_PLAIN = (object, types.SimpleNamespace, dict, OrderedDict)


def _is_same_place(traced: Traced, original: View | None) -> bool:
    view = traced.view_record
    if original is None or view.root is not original.root:
        return False
    return view.layout.storage_offset() == original.layout.storage_offset()
