"""Runs torch code on tensors that hold no data, and writes down the operators that it calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from operator import getitem
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, fx

from abele import ops
from abele.base import torch_private
from abele.base.signals import safe_point, signals_at_safe_points
from abele.base.torch_private import Operator
from abele.capture import mutation, shapes
from abele.capture.canonical import CANONICAL
from abele.capture.origin import Origins
from abele.capture.tape import Level, Tape
from abele.capture.traced import (
    Traced,
    active_reader,
    constant_values,
    left_over_error,
    made_active,
)
from abele.capture.views import CONVERSION, View
from abele.errors import CaptureError
from abele.ir.graph import (
    Rules,
    add_input,
    declare_effect,
    map_tensors,
    stand_in,
    tensors_of,
    value,
)

aten = torch.ops.aten

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(torch_private.DispatchMode):
    """One capture. Each table of `rules` is tried on an operator in turn."""

    device = torch.device("cpu")
    """Where the tensors that are being made say that they are. The graph does not know."""
    eager_strides: ClassVar[bool] = False
    """Whether large results must have eager's strides, which also order its random numbers."""

    def __init__(self, *rules: Rules) -> None:
        super().__init__()
        self.tape = Tape()
        self.origins = Origins()
        self._rules = [*rules, CANONICAL]
        self._applying: list[tuple[int, Operator]] = []
        self._lifted: dict[int, tuple[Tensor, Traced]] = {}

    @contextmanager
    def recording(self) -> Iterator["Recorder"]:
        with (
            signals_at_safe_points(),
            made_active(self),
            torch.inference_mode(False),
            torch_private.replaying_views(True),
            self,
        ):
            yield self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let torch work on real tensors."""
        with (
            torch_private.without_dynamo(),
            torch_private.without_function_modes(),
            torch_private.without_dispatch_modes(),
            torch_private.without_autocast(),
        ):
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the user's code as if no capture were going on."""
        with made_active(None), torch_private.without_dispatch_modes():
            yield

    @contextmanager
    def applying(self, rules: Rules) -> Iterator[None]:
        """Try one more table of rules, after the others."""
        self._rules.append(rules)
        try:
            yield
        finally:
            self._rules.pop()

    @contextmanager
    def body(self) -> Iterator[Level]:
        """Record into a graph of its own. Changes to tensors from outside it are undone after."""
        with self.tape.writing([*self.tape.levels, Level()]) as level:
            try:
                yield level
            finally:
                for root, original in level.originals.items():
                    root.write(self.tape, original)

    def changed_from_outside(self) -> list[Tensor]:
        """An alias of each tensor from outside the innermost body that the body has changed."""
        level = self.tape.levels[-1]
        if any(tensor.requires_grad for tensor in level.written):
            raise CaptureError(
                f"A loop or branch{self.origins.here()} changes a tensor from outside it that has "
                "a gradient. Pass the tensor to the body as an input and return its new value."
            )
        with self.paused(), self.tape.writing(self.tape.levels[:-1]):
            return [self._wrap(root) for root in level.originals]

    def input(self, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        """A new placeholder of the innermost graph."""
        tensor: Traced = self.adopt(add_input(self.tape.graph, stand_in(tuple(shape), dtype)))
        return tensor

    def input_like(self, tensor: Tensor) -> Traced:
        with self.paused():
            return self.input(tensor.shape, tensor.dtype)

    def adopt(self, node: fx.Node) -> Any:
        """A contiguous tensor that holds `node`, or a list of them for a node with several."""
        with self.paused():
            return self._results(node, value(node))

    def node(self, tensor: Tensor) -> fx.Node:
        """The node for what `tensor` holds now, in the innermost graph."""
        with self.paused():
            return self._node(self._lift(tensor))

    def traced(self, tensor: Tensor) -> Traced:
        """`tensor`, or for a real one the constant that stands for it."""
        with self.paused():
            return self._lift(tensor)

    def substitute(self, real: Tensor, twin: Traced) -> None:
        """Record `twin` wherever an operator is given `real`."""
        self._lifted[id(real)] = real, twin

    def substitute_for(self, real: Tensor) -> Traced | None:
        """What is recorded for `real`, if it has been used."""
        return self._lifted[id(real)][1] if id(real) in self._lifted else None

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """Make `tensor` hold `new`, as assigning to its `.data` does: its aliases do not follow."""
        traced = self.traced(tensor)
        if traced.level is not self.tape.levels[-1]:
            traced.copy_(new)  # A loop or branch hands back only what it changes in place.
            return
        fresh: Any = torch.empty_like(traced).copy_(new)
        with self.paused():
            self._become(traced, fresh)

    def converted_view(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """`tensor.to(dtype)`, except that a change to either is a change to both."""

        def convert(source: Tensor, _: torch.dtype) -> Tensor:
            with self.paused():
                view = self._seen(self._lift(source)).derive(CONVERSION, (dtype,), {})
                if dtype.is_floating_point:
                    view.read_only = f"It is a view as {source.dtype}, rounded to {dtype}."
                return self._wrap(view)

        # Autograd then counts the changes to both together, as for any view.
        with self.applying({aten.view.dtype: convert}):
            return tensor.view(dtype)

    def call(self, target: Any, args: Sequence[Any], like: Any) -> Any:
        """Record `target(*args)` as one node, whose results are shaped like `like`."""
        with self.paused():
            self.tape.origin = self.origins.here()
            nodes = map_tensors(lambda tensor: self._node(self._lift(tensor)), args)
            node = self.tape.add(target, nodes, like)
            return self._results(node, value(node))

    def constant_value(self, tensor: Tensor) -> Tensor | None:
        """The values of `tensor`, if it was computed from constants alone."""
        with self.paused():
            node = self._node(self._lift(tensor))
            return self.tape.evaluate(node).clone() if self.tape.is_static(node) else None

    def data_of(self, tensor: Tensor, reader: str) -> Tensor:
        """The same, or an error that blames `reader`."""
        data = self.constant_value(tensor)
        if data is None:
            raise CaptureError(
                f"{reader}{self.origins.here()} needs a tensor's values, but the model is compiled "
                "once for all values, so neither Python numbers nor shapes can depend on them. "
                "Keep the value in a tensor, and use torch.where or a mask of a fixed shape."
            )
        return data

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_function_modes():
            if not self._applying:
                safe_point()
                self.tape.origin = self.origins.here()
            if func.namespace == "profiler":
                return func(*args, **(kwargs or {}))
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for number, table in enumerate(self._rules):
            rule = table.get(operator)
            if rule is not None and (number, operator) not in self._applying:
                result = self._inside((number, operator), rule, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        if operator is aten._is_any_true.default and (name := torch_private.checked_for_nan()):
            return self._inside((-1, operator), self._detect_anomaly, name, *args)
        if torch_private.is_composite(operator):
            return self._inside((-1, operator), torch_private.decompose, operator, args, kwargs)
        if mutation.written_arguments(operator):
            return self._mutate(operator, args, kwargs)
        args, kwargs = map_tensors(self._lift, (args, kwargs))
        if operator is aten.lift_fresh.default:
            return self._wrap(View(args[0].view_record.layout, self._node(args[0])))
        if operator.is_view or operator is aten._unsafe_view.default:
            return self._wrap(self._seen(args[0]).derive(operator, args[1:], kwargs))
        if _depends_on_data(operator) and kwargs.get("output_size") is None:
            return self._fold(operator, args, kwargs)
        if _is_random(operator):
            raise CaptureError(
                f"The random operator {operator}{self.tape.origin} is not supported. "
                "Build its distribution from torch.rand or torch.randn."
            )
        if not torch_private.schema(operator).returns:
            declare_effect(operator)
        return self._record(operator, args, kwargs, may_run=operator.namespace == "aten")

    def _inside(self, mark: tuple[int, Operator], function: Any, *args: Any, **kwargs: Any) -> Any:
        """Record what `function` does on behalf of an operator."""
        self._applying.append(mark)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._applying.pop()

    def _detect_anomaly(self, function: str, is_nan: Tensor) -> Tensor:
        """Put off autograd's search of a gradient for NaN until the step runs."""
        message = f"Anomaly detection: {function}{self.tape.origin} returned nan values."
        ops.check(~is_nan.any(), message)
        return torch.zeros((), dtype=torch.bool)

    def _record(
        self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], may_run: bool
    ) -> Any:
        layouts = shapes.infer(target, args, kwargs, may_run, self.eager_strides)
        copies = target in (aten.clone.default, aten._to_copy.default)
        if copies and layouts.dtype == args[0].dtype:
            return self._wrap(View(layouts, self._node(args[0])))
        kept = {name: item for name, item in kwargs.items() if name not in _PLACEMENT}
        nodes, options = map_tensors(self._node, (args, kept))
        return self._results(self.tape.add(target, nodes, layouts, **options), layouts)

    def _results(self, node: fx.Node, layouts: Any) -> Any:
        if isinstance(layouts, Tensor):
            return self._wrap(View(layouts, node))
        if not isinstance(layouts, list | tuple):
            return layouts
        parts = [
            None if part is None else self._results(self.tape.add(getitem, (node, i), part), part)
            for i, part in enumerate(layouts)
        ]
        return type(layouts)(parts)

    def _fold(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute an operator that needs values now, which only constants have."""
        scalar = operator is aten._local_scalar_dense.default
        reader = ".item(), or the use of a tensor as a number or a condition,"
        if not scalar:
            reader = f"The operator {torch_private.operator_name(operator)}"
        args, kwargs = map_tensors(lambda tensor: self.data_of(tensor, reader), (args, kwargs))
        return map_tensors(self._lift, operator(*args, **kwargs))

    def _mutate(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        targets = mutation.written_values(operator, args, kwargs)
        twin = mutation.functional_twin(operator)
        if torch.Tag.inplace_view in operator.tags:
            self._become(args[0], self._new_geometry(operator, twin, args, kwargs))
            return args[0]
        if twin is None:
            lifted, options = map_tensors(self._lift, (args, kwargs))
            may_run = operator.namespace == "aten"
            result, *fresh = self._record(mutation.OnCopies(operator), lifted, options, may_run)
        else:
            result = fresh = self._dispatch(twin, args, mutation.twin_options(operator, kwargs))
        for target, new in zip(tensors_of(targets), list(tensors_of(fresh)), strict=True):
            if target.shape != new.shape and any(target is item for item in kwargs.values()):
                self._become(target, self._resized(target, new.shape))
            self._assign(self._lift(target), new)
        returns = torch_private.schema(operator).returns
        if returns and all(item.alias_info is not None for item in returns):
            return targets[0] if len(returns) == 1 else tuple(targets)
        return result if returns else None

    def _new_geometry(
        self, operator: Operator, twin: Operator | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if operator in (aten.resize_.default, aten.resize_as_.default):
            return self._resized(args[0], getattr(args[1], "shape", args[1]))
        if twin is None or not twin.is_view:
            raise CaptureError(
                f"{torch_private.operator_name(operator)}{self.tape.origin} replaces a tensor's "
                "memory, which a compiled model cannot do. Use copy_ or make a new tensor."
            )
        return self._dispatch(twin, args, kwargs)

    def _resized(self, tensor: Tensor, shape: Sequence[int]) -> Any:
        """A view of the first elements of `tensor`, or a copy with zeros after them."""
        with self:
            flat, missing = tensor.view(-1), prod(shape) - tensor.numel()
            if missing > 0:
                flat = torch.cat([flat, flat.new_zeros(missing)])
            return flat[: prod(shape)].view(shape)

    def _become(self, tensor: Tensor, other: Traced) -> None:
        traced = self._lift(tensor)
        traced.view_record = other.view_record
        if _placing(traced) != _placing(other):
            torch_private.reshape_hollow(traced, other.view_record.layout)

    def _assign(self, target: Traced, new: Tensor) -> None:
        if not torch.can_cast(new.dtype, target.dtype):
            raise RuntimeError(
                f"result type {new.dtype} can't be cast to the desired output type {target.dtype}"
            )
        new = self._dispatch(aten._to_copy.default, (new,), {"dtype": target.dtype})
        if new.shape != target.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(new.shape)}"
            )
        level, root = self.tape.levels[-1], target.view_record.root
        if (original := root.read(self.tape)).graph is not level.graph:
            level.originals[root] = original
        if root in level.originals:
            level.written.append(target)
        target.view_record.write(self.tape, self._node(self._lift(new)))

    def _lift(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced) and tensor.tape is self.tape:
            return tensor
        if id(tensor) not in self._lifted:
            values = constant_values(tensor)
            if values.layout != torch.strided:
                raise CaptureError(
                    f"A tensor{self.origins.here()} has the layout {values.layout}, but compiled "
                    "code has only dense tensors. Convert it with to_dense()."
                )
            layout = torch.empty_like(values, device="meta", requires_grad=False)
            with self.tape.writing(self.tape.levels[:1]):
                self.substitute(tensor, self._wrap(View(layout, self.tape.constant(values))))
        return self._lifted[id(tensor)][1]

    def _seen(self, tensor: Traced) -> View:
        """The view behind `tensor`, noting which open bodies use it from outside."""
        view = tensor.view_record
        if tensor.requires_grad:
            for level in reversed(self.tape.levels):
                if tensor.level is level:
                    break
                level.differentiable[id(tensor)] = tensor
        return view

    def _node(self, tensor: Traced) -> fx.Node:
        return self.tape.local(self._seen(tensor).read(self.tape))

    def _wrap(self, view: View) -> Traced:
        tensor = torch_private.hollow_tensor(Traced, view.layout, self.device)
        tensor.view_record, tensor.tape, tensor.level = view, self.tape, self.tape.levels[-1]
        return tensor


def active() -> Recorder | None:
    """The recorder of the capture that this thread is in, if any."""
    return cast(Recorder | None, active_reader())


def current() -> Recorder:
    recorder = active()
    if recorder is None:
        raise left_over_error()
    return recorder


def _placing(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@cache
def _depends_on_data(operator: Operator) -> bool:
    # Indexing is tagged for its masks, which a rule removes.
    return operator is not aten.index.Tensor and not _NEEDS_DATA.isdisjoint(operator.tags)


@cache
def _is_random(operator: Operator) -> bool:
    # Attention is tagged for its dropout, which the CPU kernel does not offer.
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)
