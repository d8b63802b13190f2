"""Turns views and in-place changes into a graph of values.

Tensors that share memory form a tree of `View`s. Changing one rebuilds the root from it, and the
others are derived again from the new root when they are next read.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abele import ops
from abele.base.torch_private import operator_name
from abele.capture.tape import Tape
from abele.errors import CaptureError
from abele.ir.graph import stand_in

aten = torch.ops.aten

_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.alias.default,
    aten.detach.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_TRANSPOSES = {aten.t.default, aten.transpose.int, aten.permute.default}
CONVERSION = aten._to_copy.default
"""As a view, which torch does not have: the same numbers in another dtype."""
_REINTERPRETATIONS = {
    # The operators that read such a view from its parent, and that write it back.
    aten.view.dtype: (aten.view.dtype, aten.view.dtype),
    aten.view_as_real.default: (aten.view_as_real.default, aten.view_as_complex.default),
    aten.view_as_complex.default: (aten.view_as_complex.default, aten.view_as_real.default),
    aten._conj.default: (aten._conj_physical.default, aten._conj_physical.default),
    aten._neg_view.default: (aten.neg.default, aten.neg.default),
    CONVERSION: (CONVERSION, CONVERSION),
}


class View:
    """What one tensor holds, as a node that is kept up to date."""

    def __init__(self, layout: Tensor, node: fx.Node | None) -> None:
        """A tensor with memory of its own. `layout` is a meta tensor with its strides."""
        self.layout = layout
        self.root = self
        self.changes = 0
        """For a root, how often it was changed. For a view, that count when `_node` was made."""
        self.read_only = ""
        """For a tensor that must not be changed, why not."""
        self._node = node
        self._parent = self
        self._operator: Any = None
        self._args: Sequence[Any] = ()
        self._base = self
        """The root, or the last reinterpretation of it: what strides count the elements of."""
        self._strided_by: Any = None
        """An operator since the base that has no inverse, as it may repeat elements."""

    def derive(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "View":
        """The view `operator(self, *args)`."""
        make = _converted if operator is CONVERSION else operator
        view = View(make(self.layout, *args, **kwargs), None)
        view.root, view._parent, view._operator, view._args = self.root, self, operator, args
        if operator not in _REINTERPRETATIONS:
            invertible = operator in _RESHAPES or operator in _SCATTERS or operator in _TRANSPOSES
            view._base = self._base
            view._strided_by = self._strided_by or (None if invertible else operator)
        return view

    def read(self, tape: Tape) -> fx.Node:
        if self._node is not None and self.changes == self.root.changes:
            if tape.is_open(self._node):
                return self._node
            if self is self.root:
                raise CaptureError(
                    f"A tensor made inside a loop or branch is used outside it{tape.origin}. "
                    "Return it from the body instead."
                )
        self._node, self.changes = self._from_parent(tape), self.root.changes
        return self._node

    def write(self, tape: Tape, node: fx.Node) -> None:
        """Record that this tensor now holds `node`, which has its shape and dtype."""
        if self.read_only:
            raise CaptureError(f"A tensor is changed in place{tape.origin}. {self.read_only}")
        if self is self.root:
            self._node = node
            self.changes += 1
            return
        operator, args, parent = self._operator, self._args, self._parent
        if self._strided_by is not None:
            self._write_by_strides(tape, node)
        elif operator in _RESHAPES:
            parent.write(tape, _reshape(tape, node, parent.layout))
        elif operator in _SCATTERS:
            whole = parent.read(tape)
            parent.write(tape, tape.add(_SCATTERS[operator], (whole, node, *args), parent.layout))
        elif operator is aten.permute.default:
            parent.write(tape, tape.add(operator, (node, _inverse(args[0])), parent.layout))
        elif operator in _TRANSPOSES:
            parent.write(tape, tape.add(operator, (node, *args), parent.layout))
        else:
            inverse = _REINTERPRETATIONS[operator][1]
            parent.write(tape, _reinterpret(tape, inverse, node, parent.layout))

    def _from_parent(self, tape: Tape) -> fx.Node:
        if self._operator is aten.as_strided.default:
            place = (list(self.layout.shape), *self._strides())
            return tape.add(ops.strided, (self._flat_root(tape), *place), self.layout)
        source = self._parent.read(tape)
        if self._operator in _RESHAPES:
            return _reshape(tape, source, self.layout)
        if self._operator in _REINTERPRETATIONS:
            return _reinterpret(tape, _REINTERPRETATIONS[self._operator][0], source, self.layout)
        keeps_all = self._operator in (aten.slice.Tensor, aten.expand.default)
        if keeps_all and self.layout.shape == self._parent.layout.shape:
            return source
        return tape.add(self._operator, (source, *self._args), self.layout)

    def _strides(self) -> tuple[list[int], int]:
        return list(self.layout.stride()), int(self.layout.storage_offset())

    def _memory_order(self) -> list[int]:
        layout = self._base.layout
        return sorted(range(layout.dim()), key=lambda dim: -layout.stride()[dim])

    def _flat_root(self, tape: Tape) -> fx.Node:
        """The base's elements in the order in which they would lie in memory."""
        order, base = self._memory_order(), self._base
        ordered = base.layout.permute(order)
        dense = ordered.is_contiguous() and not ordered.storage_offset()
        if not dense or _extent(self.layout) > ordered.numel():
            raise CaptureError(
                f"{operator_name(self._strided_by)}{tape.origin} cannot be followed on a view that "
                "reinterprets only a part of a tensor's memory. Clone the tensor first."
            )
        node = tape.add(aten.permute.default, (base.read(tape), order), ordered)
        return _reshape(tape, node, stand_in((ordered.numel(),), ordered.dtype))

    def _write_by_strides(self, tape: Tape, node: fx.Node) -> None:
        if _overlaps(self.layout):
            node = self._without_repeats(tape, node)
        flat, order, base = self._flat_root(tape), self._memory_order(), self._base
        flat = tape.add(ops.strided_scatter, (flat, node, *self._strides()), flat.meta["val"])
        ordered = _reshape(tape, flat, base.layout.permute(order))
        base.write(tape, tape.add(aten.permute.default, (ordered, _inverse(order)), base.layout))

    def _without_repeats(self, tape: Tape, node: fx.Node) -> fx.Node:
        """What to write to overlapping elements. Only a fill has a result in any order."""
        first = node.all_input_nodes[0] if node.target is aten.expand.default else node
        if first.target is not aten.full.default and first.meta["val"].numel() != 1:
            raise CaptureError(
                f"A result of {operator_name(self._strided_by)} is changed in place{tape.origin}, "
                "but several of its elements share one place in memory. Clone it first."
            )
        for dim in (dim for dim, step in enumerate(self.layout.stride()) if not step):
            like = node.meta["val"].narrow(dim, 0, 1)
            node = tape.add(aten.slice.Tensor, (node, dim, 0, 1), like)
        return node


def _extent(layout: Tensor) -> int:
    """How many elements of memory `layout` needs, counted from the start."""
    last = sum((size - 1) * step for size, step in zip(layout.shape, layout.stride(), strict=True))
    return int(layout.storage_offset()) + last + 1 if layout.numel() else 0


def _overlaps(layout: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(layout.stride(), layout.shape, strict=True)):
        if size > 1 and step <= reach:
            places = torch.arange(_extent(layout)).as_strided(layout.shape, layout.stride())
            return len(places.unique()) < layout.numel()
        reach += step * (size - 1)
    return False


def _converted(layout: Tensor, dtype: torch.dtype) -> Tensor:
    memory = torch.empty(_extent(layout), dtype=dtype, device="meta")
    return memory.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _reinterpret(tape: Tape, operator: Any, node: fx.Node, like: Tensor) -> fx.Node:
    if operator is CONVERSION:
        return tape.add(operator, (node,), like, dtype=like.dtype)
    source = node.meta["val"]
    if source.itemsize != like.itemsize:
        # Torch wants strides and an offset that suit both dtypes, and a graph promises neither.
        node = tape.add(aten.clone.default, (node,), source, memory_format=torch.contiguous_format)
    return tape.add(operator, (node, like.dtype) if operator is aten.view.dtype else (node,), like)


def _reshape(tape: Tape, node: fx.Node, like: Tensor) -> fx.Node:
    if node.target is aten.reshape.default:
        node = node.all_input_nodes[0]
    if node.meta["val"].shape == like.shape:
        return node
    return tape.add(aten.reshape.default, (node, list(like.shape)), like)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda dim: order[dim] % len(order))
