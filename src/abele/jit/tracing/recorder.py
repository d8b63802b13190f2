"""A recorder for which the user's own tensors are the inputs, so that it knows every value."""

import gc
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abele import ops
from abele.base import torch_private
from abele.capture import Recorder, Traced
from abele.capture.mutation import functional_twin, written_arguments, written_values
from abele.capture.views import View
from abele.errors import CaptureError
from abele.ir.graph import Rules, add_input, compute, map_tensors, stand_in, tensors_of, value
from abele.jit.tracing import memory, stack
from abele.jit.tracing.attempt import Attempt
from abele.jit.tracing.placement import CPU, Placement
from abele.jit.tracing.sparse import SparseTensors

aten = torch.ops.aten

_MOST_FIXED = 1024
"""The elements of a tensor whose values a variant may depend on."""
_SMALL, _LEAN_EVALUATIONS = 4096, 3
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(eq=False)
class Outside:
    """A tensor that was there before the call, and the variable of the checks that holds it."""

    tensor: Tensor
    """What the step is given. If the real one has a history, or is an inference tensor, this is
    an ordinary leaf in its memory."""
    real: Tensor
    name: str
    label: str
    required_grad: bool
    version: int | None
    examined: bool = True
    """Whether more than its existence matters."""
    rebound: bool = False
    """Whether its `.data` has been assigned."""
    original: View | None = None


@dataclass(eq=False)
class Region:
    """A stretch of the user's memory, which is one slot. The first member begins it."""

    root: View
    placeholder: fx.Node
    begin: int
    members: list[Outside] = field(default_factory=list)


@dataclass
class CopiedView:
    """A view that was recorded as a copy, which holds while neither it nor its base changes."""

    base: View
    changes: int
    root: View | None = None
    """There is none for a NumPy array."""
    line: Any = None
    place: tuple[Any, ...] = ()
    """The tensor and the index that it was taken with."""
    own_changes: int = 0


class Past(NamedTuple):
    """The part of autograd's graph behind some tensors."""

    leaves: list[Outside]
    nodes: set[Any]
    stops: list[Any]


class StepRecorder(Recorder):
    """`shared` has the stretches of memory in which tensors that are written overlap others."""

    eager_strides = True

    def __init__(self, attempt: Attempt, shared: Sequence[tuple[int, int]], *rules: Rules) -> None:
        super().__init__(*rules)
        self.attempt = attempt
        self.outside: dict[int, Outside] = {}
        self.regions: dict[View, Region] = {}
        self.draws: list[tuple[fx.Node, Callable[[], Tensor]]] = []
        """The placeholders of the random tensors that are drawn before the program runs."""
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        """Each generator in use, with the state that it had."""
        self.draws_late = False
        """Whether a draw has needed the step's values, so that later ones must wait for it."""
        self.assumptions: list[str] = []
        """The messages of the guards that fail when data takes another path."""
        self.counts: dict[fx.Node, int] = {}
        """How many elements of each mask are assumed to be true."""
        self.copied_views: list[CopiedView] = []
        self.sparse = SparseTensors(self, attempt)
        self.placement = Placement(attempt)
        self._outer: torch.device | None = None
        self._shared = shared
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self._fresh: Tensor | None = None
        self._by_span: dict[tuple[int, int], Region] = {}
        self._values: dict[fx.Node, Any] = {}
        self._lean = _LEAN_EVALUATIONS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.attempt.unwatched += 1
        stack.suspend_tracing(thread := stack.this_thread())
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except CaptureError as error:
            self.attempt.refuse(str(error).removesuffix("."), "")
        finally:
            stack.resume_tracing(thread)
            self.attempt.unwatched -= 1

    def meet(self, tensor: Tensor, name: str, label: str, replace: bool) -> Outside:
        """Note a tensor that the step has found outside."""
        with self.paused():
            # A step may drop a sparse gradient unseen.
            unseen = type(tensor) is Tensor and tensor.is_sparse and label.endswith(".grad")
            if not unseen:
                self._require_ordinary(tensor, name, label)
            given = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
            # Recording leaves inference mode, outside which such a tensor cannot be changed.
            if replace and self._in_inference_mode and _is_plain_inference(tensor):
                given = memory.ordinary_alias(tensor)
            version = torch_private.version(given if tensor.is_leaf else tensor)
            outside = Outside(given, tensor, name, label, tensor.requires_grad, version, not unseen)
        self.outside[id(given)] = outside
        return outside

    def examine(self, outside: Outside) -> None:
        """Note that more than the tensor's existence matters."""
        if not outside.examined:
            self._require_ordinary(outside.real, outside.name, outside.label)
        outside.examined = True

    def _require_ordinary(self, tensor: Tensor, name: str, label: str) -> None:
        if _is_unusual(tensor):
            self.attempt.checks.require(self.attempt.checks.call(_is_unusual, name), label)
            kind = f"{type(tensor).__name__}, {tensor.layout}, on {tensor.device}"
            self.attempt.refuse(
                f"{label} is not an ordinary dense tensor ({kind})",
                "Only those are compiled.",
            )

    def given(self, values: Tensor) -> tuple[fx.Node, Traced]:
        """A new placeholder that holds the dense tensor `values` in its memory order."""
        with self.paused(), self._on(values.device):
            order = memory.memory_order(values)
            placeholder = self._placeholder(values.detach().permute(order))
            layout = torch.empty_strided(
                values.shape, values.stride(), dtype=values.dtype, device="meta"
            )
            node = placeholder
            if order != sorted(order):
                inverse = sorted(range(len(order)), key=order.__getitem__)
                node = self.tape.add(aten.permute.default, (node, inverse), layout)
            return placeholder, self._wrap(View(layout, node))

    def in_memory_order(self, view: View) -> fx.Node:
        """The node for what a dense tensor holds, as a contiguous slot would hold it."""
        with self.paused():
            node, order = view.read(self.tape), memory.memory_order(view.layout)
            if order == sorted(order):
                return node
            return self.tape.add(aten.permute.default, (node, order), view.layout.permute(order))

    def evaluate(self, tensor: Tensor) -> Tensor:
        """What `tensor` holds in this call. The caller must not change it."""
        with self.attempt.aside(), self.paused(), torch.no_grad():
            values: Tensor = self._evaluate(self.node(tensor))
            return values

    def evaluate_guards(self) -> None:
        """Raise an error if the step so far has used a bad index, or the like."""
        with self.attempt.aside(), self.paused(), torch.no_grad():
            for node in self.tape.graph.nodes:
                if node.target is ops.guard or node.target is ops.check:
                    self._evaluate(node)

    def call(self, target: Any, args: Sequence[Any], like: Any) -> Any:
        with self._on(next((x.device for x in tensors_of(args) if not x.is_cpu), CPU)):
            return super().call(target, args, like)

    def call_known(self, target: Any, source: Tensor, values: Tensor) -> Tensor:
        """Record a cut of one argument and one result, which in this call holds `values`."""
        result: Tensor = self.call(target, [source], [values])[0]
        self._values[self.node(result).all_input_nodes[0]] = [values]
        return result

    def assume(self, ok: Tensor, subject: str, branch: bool = True) -> None:
        """Make the program stop, before it writes anything, unless all of `ok` is true.

        If it is not a `branch`, stopping means that eager would raise an error.
        """
        with self.attempt.aside():
            message = f"{subject}{self.attempt.here()}"
            self.call(ops.check, (ok, message), ok)
            self.assumptions += [message] * branch

    def data_of(self, tensor: Tensor, reader: str) -> Tensor:
        """The values that `tensor` has now, which every call of this variant must find again."""
        with self.attempt.aside():
            if (constant := self.constant_value(tensor)) is not None:
                return constant
            if tensor.numel() > _MOST_FIXED:
                self.attempt.refuse(f"{reader} needs the values of a large tensor")
            values = self.evaluate(tensor)
            with self.paused():
                values = values.clone()
                finite = not values.isnan().any()
            with self, torch.no_grad():
                ok = tensor == values
                ok = ok if finite else ok | (tensor.isnan() & values.isnan())
                self.assume(ok, "a branch" if tensor.dtype == torch.bool else "a tensor's value")
            return values

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """Assign to `.data`: the tensor then shares the memory of `new`."""
        traced, other = self.traced(tensor), self.traced(new)
        if tensor.device != new.device:
            self.attempt.refuse("A tensor's .data is given another device")
        if (outside := self.outside.get(id(tensor))) is not None:
            if (tensor.shape, tensor.stride(), tensor.dtype) != (
                new.shape,
                new.stride(),
                new.dtype,
            ):
                self.attempt.refuse(f"{outside.label}.data is given another shape or type")
            outside.rebound = True
        elif tensor.dtype != new.dtype:
            self.attempt.refuse("A tensor's .data is given another type")
        with self.paused():
            self._become(traced, other)

    def history_of(self, results: Sequence[Any], stop: Container[Any] = ()) -> Past:
        """Follow autograd's graph back from some tensors, up to any of the edges `stop`."""
        pending = [x.grad_fn if isinstance(x, Tensor) else x.node for x in results]
        ends, seen, nodes, reached = list(results), {None, *pending}, set[Any](), dict[Any, None]()
        while pending:
            if (node := pending.pop()) is None:
                continue
            if hasattr(node, "variable"):
                ends.append(node.variable)
            else:
                nodes.add(node)
            for edge in node.next_functions:
                if edge in stop:
                    reached[edge] = None
                elif edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append(edge[0])
        leaves = [self.outside[id(x)] for x in ends if id(x) in self.outside and x.requires_grad]
        return Past(leaves, nodes, list(reached))

    def restore(self) -> None:
        """Undo what the capture did to the user's tensors and generators."""
        for outside in self.outside.values():
            if outside.real.requires_grad != outside.required_grad:
                outside.real.requires_grad_(outside.required_grad)
            if not outside.real.is_inference():
                torch_private.set_version(outside.real, outside.version)
        for generator, state in self.generators.values():
            generator.set_state(state)

    @contextmanager
    def _on(self, device: torch.device) -> Iterator[None]:
        before, self.device = self.device, self.placement.note(device)
        try:
            yield
        finally:
            self.device = before

    def _placeholder(self, values: Tensor) -> fx.Node:
        node = add_input(self.tape.graph, stand_in(tuple(values.shape), values.dtype))
        self._values[node] = values
        return node

    def _evaluate(self, wanted: fx.Node) -> Any:
        """The first evaluations keep only small results, since keeping all can double the peak."""
        values, order, pending = self._values, dict[fx.Node, None](), [wanted]

        def on_cpu(node: fx.Node) -> Any:  # The graph's operators are the CPU's.
            return values[node].cpu() if node.op == "placeholder" else values[node]

        while pending:
            last = pending[-1]
            missing = [n for n in last.all_input_nodes if n not in values and n not in order]
            pending += missing
            if not missing and pending.pop() not in values:
                order[last] = None
        last_user = {source: node for node in order for source in node.all_input_nodes}
        dropped = False
        for node in order:
            values[node] = compute(node, on_cpu)
            for source in node.all_input_nodes if self._lean else ():
                large = sum(x.numel() for x in tensors_of(value(source))) > _SMALL
                if large and source in order and last_user[source] is node:
                    del values[source]
                    dropped = True
        self._lean -= dropped
        return on_cpu(wanted)

    def _lift(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced) or id(tensor) in self._lifted:
            return super()._lift(tensor)
        outside = self.outside.get(id(tensor))
        if outside is None:
            # The collector has been off since it last ran, so its youngest objects are all new.
            if tensor.requires_grad or not (
                self._fresh is tensor or id(tensor) in map(id, gc.get_objects(0))
            ):
                self.attempt.refuse("A tensor comes from code that cannot be followed")
            with self._on(tensor.device):
                return super()._lift(tensor)
        with self.paused(), self._on(tensor.device):
            self.examine(outside)
            outside.original = self._view_of(outside)
            self.substitute(tensor, self._wrap(outside.original))
        return super()._lift(tensor)

    def _view_of(self, outside: Outside) -> View:
        tensor = outside.tensor.detach()
        begin, end = own = memory.span(tensor)
        span = next((x for x in self._shared if x[0] <= begin < end <= x[1]), None)
        if span is None and memory.is_dense(tensor):
            placeholder, traced = self.given(tensor)
            root = traced.view_record
            self.regions[root] = Region(root, placeholder, begin, [outside])
            return root
        size = tensor.element_size()
        region = self._by_span.get(span) if span else None
        if region is None:
            low, high = span or own
            flat = torch_private.tensor_at(low, [(high - low) // size], tensor.dtype, tensor.device)
            placeholder, traced = self.given(flat)
            region = Region(traced.view_record, placeholder, low)
            self.regions[region.root] = self._by_span[low, high] = region
        if region.root.layout.dtype != tensor.dtype or (begin - region.begin) % size:
            self.attempt.refuse(f"{outside.label} shares memory with a tensor of another type")
        region.members.insert(0 if begin == region.begin else len(region.members), outside)
        place = (tensor.shape, tensor.stride(), (begin - region.begin) // size)
        return region.root.derive(aten.as_strided.default, place, {})

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        before = self._outer, self.device
        device = self.placement.of_results(operator, args, kwargs, self._outer)
        self._outer = self.device = device
        try:
            result = self._dispatch_placed(operator, args, kwargs)
            if device is CPU or written_arguments(operator) or "_foreach_" in operator.name():
                return result
            # A rule may have made it of constants, or of operands on the CPU.
            return map_tensors(
                lambda x: self._wrap(self._lift(x).view_record) if x.is_cpu else x, result
            )
        finally:
            self._outer, self.device = before

    def _dispatch_placed(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if rule := self.sparse.rule_for(operator, args, kwargs):
            if self.placement.gpu is not None:
                self.attempt.refuse("A sparse tensor is used with a GPU", "Use dense tensors.")
            return self._inside((-1, operator), rule)
        if operator is aten.as_strided.default and len(args) > 3 and args[3] is not None:
            region = self.regions.get(self._lift(args[0]).view_record.root)
            if region is not None:
                self._check_offset(region)
        if operator is aten.lift_fresh.default:
            self._fresh = args[0]
        return super()._dispatch(operator, args, kwargs)

    def _check_offset(self, region: Region) -> None:
        first = region.members[0]
        if first.tensor.storage_offset():
            self.attempt.refuse(f"as_strided is given an offset into the view {first.label}")
        self.attempt.checks.require(f"not {first.name}.storage_offset()", first.label)

    def _mutate(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in operator.tags and (outside := self.outside.get(id(args[0]))):
            name = torch_private.operator_name(operator)
            self.attempt.refuse(f"{name} changes the shape of {outside.label}")
        if (out := kwargs.get("out")) is not None and id(out) in self.outside and not out.numel():
            self.attempt.refuse("An empty tensor from outside is resized by out=")
        if torch.Tag.nondeterministic_seeded in operator.tags and not functional_twin(operator):
            name = torch_private.operator_name(operator)
            self.attempt.refuse(
                f"The random operator {name} is used in a form that changes a tensor"
            )
        result = super()._mutate(operator, args, kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_of((args, kwargs))):
            # Autograd is about to give the target, or the tensor that it is a view of, a history.
            for target in tensors_of(written_values(operator, args, kwargs)):
                if outside := self.outside.get(id(torch_private.base(target))):
                    self.attempt.refuse(
                        f"{outside.label} is changed in place in a way that has a gradient",
                        "Detach what is written, or write to a new tensor.",
                    )
        return result

    def _assign(self, target: Traced, new: Tensor) -> None:
        steps = zip(target.shape, target.stride(), strict=True)
        if any(size > 1 and not stride for size, stride in steps):
            self.attempt.refuse("An expanded tensor is changed in place", "Clone it first.")
        super()._assign(target, new)


def _is_plain_inference(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_sparse)
    return plain and tensor.is_inference()


def _is_unusual(item: Any) -> bool:
    return isinstance(item, Tensor) and not (
        type(item) in _PLAIN and torch_private.is_ordinary(item)
    )
