"""Turns views and in-place changes into a graph of values.

Tensors that share memory form a tree of `View`s. Changing one rebuilds the root from it, and the
others are derived again from the new root when they are next read.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abele import ops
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


class View:
    """What one tensor holds, as a node that is kept up to date."""

    def __init__(self, layout: Tensor, node: fx.Node | None) -> None:
        """A tensor with memory of its own. `layout` is a meta tensor with its strides."""
        self.layout = layout
        self.root = self
        self.changes = 0
        """For a root, how often it was changed. For a view, that count when `_node` was made."""
        self.read_only = ""
        """For a root that must not be changed, why not."""
        self._node = node
        self._parent = self
        self._operator: Any = None
        self._args: Sequence[Any] = ()

    def derive(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "View":
        """The view `operator(self, *args)`."""
        view = View(operator(self.layout, *args, **kwargs), None)
        view.root, view._parent, view._operator, view._args = self.root, self, operator, args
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
        if self is self.root:
            if self.read_only:
                raise CaptureError(f"A tensor is changed in place{tape.origin}. {self.read_only}")
            self._node = node
            self.changes += 1
            return
        operator, args, parent = self._operator, self._args, self._parent
        if operator in _RESHAPES:
            parent.write(tape, _reshape(tape, node, parent.layout))
        elif operator in _SCATTERS:
            whole = parent.read(tape)
            parent.write(tape, tape.add(_SCATTERS[operator], (whole, node, *args), parent.layout))
        elif operator in (aten.t.default, aten.transpose.int):
            parent.write(tape, tape.add(operator, (node, *args), parent.layout))
        elif operator is aten.permute.default:
            parent.write(tape, tape.add(operator, (node, _inverse(args[0])), parent.layout))
        else:
            self._write_by_strides(tape, node)

    def _from_parent(self, tape: Tape) -> fx.Node:
        if self._operator is aten.as_strided.default:
            place = (list(self.layout.shape), *self._strides())
            return tape.add(ops.strided, (self._flat_root(tape), *place), self.layout)
        source = self._parent.read(tape)
        if self._operator in _RESHAPES:
            return _reshape(tape, source, self.layout)
        keeps_all = self._operator in (aten.slice.Tensor, aten.expand.default)
        if keeps_all and self.layout.shape == self._parent.layout.shape:
            return source
        return tape.add(self._operator, (source, *self._args), self.layout)

    def _strides(self) -> tuple[list[int], int]:
        return list(self.layout.stride()), int(self.layout.storage_offset())

    def _memory_order(self) -> list[int]:
        layout = self.root.layout
        return sorted(range(layout.dim()), key=lambda dim: -layout.stride()[dim])

    def _flat_root(self, tape: Tape) -> fx.Node:
        """The root's elements in the order in which they would lie in memory."""
        order = self._memory_order()
        ordered = self.root.layout.permute(order)
        if ordered.dtype != self.layout.dtype or not ordered.is_contiguous():
            raise CaptureError(
                f"A tensor's memory is reinterpreted{tape.origin} in a way that cannot be "
                "followed. Clone the tensor first."
            )
        node = tape.add(aten.permute.default, (self.root.read(tape), order), ordered)
        return _reshape(tape, node, stand_in((ordered.numel(),), ordered.dtype))

    def _write_by_strides(self, tape: Tape, node: fx.Node) -> None:
        flat, order, root = self._flat_root(tape), self._memory_order(), self.root
        flat = tape.add(ops.strided_scatter, (flat, node, *self._strides()), flat.meta["val"])
        ordered = _reshape(tape, flat, root.layout.permute(order))
        root.write(tape, tape.add(aten.permute.default, (ordered, _inverse(order)), root.layout))


def _reshape(tape: Tape, node: fx.Node, like: Tensor) -> fx.Node:
    if node.target is aten.reshape.default:
        node = node.all_input_nodes[0]
    if node.meta["val"].shape == like.shape:
        return node
    return tape.add(aten.reshape.default, (node, list(like.shape)), like)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda dim: order[dim] % len(order))
