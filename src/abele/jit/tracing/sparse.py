"""Sparse tensors that a step makes, such as the gradient of an embedding, as dense ones.

The step is given a real sparse tensor without entries, which stands for some row numbers and their
values. Shapes are fixed, so an entry that eager would drop stays as a gap, whose row is -1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture import Recorder
from abele.ir.graph import Rules, rule_table, tensors_of
from abele.jit.tracing.attempt import Attempt, module_of
from abele.rules.bags import row_gradients

aten = torch.ops.aten

_CURE = "Make it dense with to_dense(), or do that outside the function."
_BLIND_TO_GAPS = ("torch.autograd.graph", "torch.optim.adagrad", "torch.optim._functional")
"""Modules that only treat a sparse tensor's entries one by one, and make another of them."""


@dataclass
class Entries:
    indices: Tensor
    """Of shape (1, n)."""
    values: Tensor
    coalesced: bool = False
    has_gaps: bool = False
    is_sum: bool = False
    """Whether it is a sum, whose entries eager would order and merge in a way of its own."""

    @property
    def present(self) -> Tensor:
        """Which entries are no gaps, in a shape that broadcasts to that of the values."""
        return (self.indices >= 0).view(-1, *[1] * (self.values.dim() - 1))

    @property
    def rows(self) -> Tensor:
        """A row that exists for each entry."""
        return self.indices[0].clamp_min(0) if self.has_gaps else self.indices[0]


def assembled(
    indices: Tensor, values: Tensor, shape: Sequence[int], coalesced: bool, has_gaps: bool
) -> Tensor:
    """The real tensor that some entries stand for."""
    if has_gaps:
        kept = (indices[0] >= 0).nonzero()[:, 0]
        indices, values = indices.index_select(1, kept), values.index_select(0, kept)
        coalesced |= len(kept) < 2
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), check_invariants=False, is_coalesced=coalesced
    )


_RULES: Rules = {}
_rule = rule_table(_RULES)


class SparseTensors:
    """Those of one capture."""

    def __init__(self, recorder: Recorder, attempt: Attempt) -> None:
        self._recorder, self.attempt = recorder, attempt
        self._known: dict[int, tuple[Tensor, Entries]] = {}

    def find(self, item: Any) -> Entries | None:
        return self._known[id(item)][1] if id(item) in self._known else None

    def __getitem__(self, tensor: Tensor) -> Entries:
        return self._known[id(tensor)][1]

    def make(self, shape: Sequence[int], entries: Entries) -> Tensor:
        with self._recorder.paused():
            indices = torch.empty(1, 0, dtype=torch.int64)
            values = torch.empty(0, *shape[1:], dtype=entries.values.dtype)
            tensor = assembled(indices, values, shape, entries.coalesced, False)
        self._known[id(tensor)] = tensor, entries
        return tensor

    def rule_for(self, operator: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """What to record in place of a call that takes or makes a sparse tensor."""
        makes = operator is _CONSTRUCTOR or (operator is _BAG_GRADIENT and args[9])
        if not (makes or (self._known and any(map(self.find, tensors_of((args, kwargs)))))):
            return None
        if operator in _RULES:
            return partial(_RULES[operator], self, *args, **kwargs)
        if not torch_private.is_composite(operator):
            name = torch_private.operator_name(operator)
            self.attempt.refuse(f"{name} is given a sparse tensor", _CURE)
        return partial(torch_private.decompose, operator, args, kwargs)

    def require(self, condition: object) -> None:
        if not condition:
            self.attempt.refuse("A sparse tensor is used in a rare way", _CURE)

    def may_show_gaps(self) -> bool:
        frame = self.attempt.frame()
        return frame is not None and module_of(frame) in _BLIND_TO_GAPS

    def shown(self, tensor: Tensor) -> Entries:
        """The entries, for code that looks at them. Their number may then be assumed."""
        entries = self[tensor]
        if self.may_show_gaps():
            return entries
        if entries.is_sum:
            self.attempt.refuse("The entries of a sum of sparse tensors are read", "Coalesce it.")
        if entries.has_gaps:
            kept = entries.present.flatten().nonzero()[:, 0]
            shared, indices, values = entries.values, entries.indices[:, kept], entries.values[kept]
            for _, alias in self._known.values():
                if alias.values is shared and alias.has_gaps:
                    alias.indices, alias.values, alias.has_gaps = indices, values, False
        return entries

    def gradient(self, indices: Tensor, rows: Tensor, count: int, padding: int) -> Tensor:
        """That of a table of `count` rows, given the gradients of the `rows` that were read."""
        indices = indices.reshape(1, -1).long()
        indices = indices if padding < 0 else indices.where(indices != padding, -1)
        values = rows.reshape(indices.shape[1], rows.shape[-1])
        return self.make((count, rows.shape[-1]), Entries(indices, values, has_gaps=padding >= 0))


class PaddedLookup(torch.autograd.Function):
    """A sparse embedding with a `padding_idx`. Data decides the size of torch's gradient."""

    @staticmethod
    def forward(ctx: Any, own: SparseTensors, table: Tensor, indices: Tensor, padding: int) -> Any:
        ctx.own, ctx.sizes = own, (len(table), padding)
        ctx.save_for_backward(indices)
        return torch.embedding(table, indices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        with ctx.own.attempt.aside():
            ctx.own.require(not torch.is_grad_enabled())
            return None, ctx.own.gradient(*ctx.saved_tensors, *grads, *ctx.sizes), None, None


_CONSTRUCTOR = aten._sparse_coo_tensor_with_dims_and_tensors.default
_BAG_GRADIENT = aten._embedding_bag_backward.default


@_rule(_CONSTRUCTOR)
def _construct(
    own: SparseTensors, dims: int, _: int, shape: Any, indices: Any, values: Any, **options: Any
) -> Tensor:
    is_coalesced = options.get("is_coalesced")
    own.require(dims == 1 and values.shape == (indices.shape[1], *shape[1:]))
    coalesced = len(values) < 2 if is_coalesced is None else is_coalesced
    return own.make(shape, Entries(indices, values, coalesced, own.may_show_gaps()))


@_rule(_BAG_GRADIENT)
def _bag_gradient(own: SparseTensors, grad: Tensor, indices: Tensor, *args: Any) -> Tensor:
    _, owners, sizes, _, count, by_frequency, mode, _, factors, *rest = args
    padding = rest[0] if rest else -1
    own.require(indices.numel() and len(grad) and not by_frequency)
    rows = row_gradients(grad, indices, owners, sizes, mode, factors, padding)
    return own.gradient(indices, rows.to(grad.dtype), count, padding)


_rule(aten.sparse_dim.default)(lambda own, x: 1)
_rule(aten.dense_dim.default)(lambda own, x: x.dim() - 1)
_rule(aten.is_coalesced.default)(lambda own, x: own[x].coalesced)
_rule(aten._nnz.default)(lambda own, x: len(own.shown(x).values))
_rule(aten._indices.default)(lambda own, x: own.shown(x).indices.detach())
_rule(aten._values.default)(lambda own, x: own.shown(x).values.detach())
# The two share their entries until `add_` or `mul_` gives one of them new ones.
_rule(aten.detach.default)(lambda own, x: own.make(x.shape, replace(own[x])))


def _if_coalesced(rule: Callable[..., Tensor], own: SparseTensors, x: Tensor) -> Tensor:
    own.require(own[x].coalesced)
    return rule(own, x)


_rule(aten.indices.default)(partial(_if_coalesced, _RULES[aten._indices.default]))
_rule(aten.values.default)(partial(_if_coalesced, _RULES[aten._values.default]))


@_rule(aten._coalesce.default)
def _coalesce(own: SparseTensors, x: Tensor) -> Tensor:
    entries = own[x]
    own.require(len(entries.values))
    ordered, order = entries.indices[0].sort(stable=True)
    is_first = torch.cat([ordered.new_ones(1, dtype=torch.bool), ordered[1:] != ordered[:-1]])
    places = is_first.cumsum(0) - 1
    indices = torch.full_like(ordered, -1).scatter(0, places, ordered)
    values = entries.values.new_zeros(entries.values.shape)
    values = values.index_add(0, places, entries.values.index_select(0, order))
    return own.make(x.shape, Entries(indices[None], values, coalesced=True, has_gaps=True))


@_rule(aten.sparse_mask.default)
def _rows_at(own: SparseTensors, x: Tensor, mask: Tensor) -> Tensor:
    own.require(not x.is_sparse and x.shape == mask.shape and own[mask].coalesced)
    entries = own[mask]
    return own.make(x.shape, replace(entries, values=x.index_select(0, entries.rows)))


@_rule(aten._to_dense.default)
def _to_dense(own: SparseTensors, x: Tensor, dtype: Any = None, *_: Any) -> Tensor:
    own.require(dtype is None)
    return _add(own, own[x].values.new_zeros(x.shape), x)


def _each_value(operator: Any, own: SparseTensors, x: Tensor, *args: Any, **options: Any) -> Any:
    if operator is aten.mul.Tensor and not x.is_sparse:
        x, args = args[0], (x,)
    own.require(x.is_sparse and not any(y.dim() for y in tensors_of(args)))
    own.require(not options or (operator is aten.clone.default and not any(options.values())))
    entries = own[x]
    if operator is aten.mul_.Tensor:
        entries.indices, entries.values = entries.indices.clone(), entries.values.clone()
        entries.coalesced = False
    values = operator(entries.values, *args)
    if values is entries.values:
        return x
    return own.make(x.shape, replace(entries, indices=entries.indices.clone(), values=values))


for _operator in (
    *(aten.clone.default, aten.neg.default, aten.neg_.default),
    *(aten.mul.Tensor, aten.mul_.Tensor, aten.div.Tensor, aten.div_.Tensor),
):
    _rule(_operator)(partial(_each_value, _operator))


def _terms(own: SparseTensors, x: Tensor, y: Any, alpha: Any) -> tuple[Tensor, Tensor]:
    """The rows of the dense `x` that adding `y` changes, and what is added to each."""
    own.require(isinstance(y, Tensor) and y.is_sparse and (x.shape, x.dtype) == (y.shape, y.dtype))
    own.require(x.is_floating_point())
    entries = own[y]
    values = entries.values if alpha == 1 else entries.values * alpha
    return entries.rows, values.where(entries.present, -0.0) if entries.has_gaps else values


def _sum(own: SparseTensors, x: Tensor, y: Any, alpha: Any) -> Entries:
    _, values = _terms(own, x, y, alpha)
    first, second = own[x], own[y]
    return Entries(
        torch.cat([first.indices, second.indices], 1),
        torch.cat([first.values, values]),
        has_gaps=first.has_gaps or second.has_gaps,
        is_sum=True,
    )


@_rule(aten.add.Tensor)
def _add(own: SparseTensors, x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        return own.make(x.shape, _sum(own, x, y, alpha))
    return x.index_add(0, *_terms(own, x, y, alpha))


@_rule(aten.add_.Tensor)
def _add_in_place(own: SparseTensors, x: Tensor, y: Any, alpha: Any = 1) -> Tensor:
    if not x.is_sparse:
        return x.index_add_(0, *_terms(own, x, y, alpha))
    vars(own[x]).update(vars(_sum(own, x, y, alpha)))
    return x


_rule(aten.sub.Tensor)(lambda own, x, y, alpha=1: _add(own, x, y, -alpha))
_rule(aten.sub_.Tensor)(lambda own, x, y, alpha=1: _add_in_place(own, x, y, -alpha))
