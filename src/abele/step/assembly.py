"""Builds the program for a model: which phases an iteration has, and which replicas share what.

With one micro-batch an update, the whole step is one graph. Otherwise a first phase accumulates
gradients, a second updates, and a third commits the buffers that the first has changed.

Replicas share one copy of the weights, moments and accumulators, and the update runs once, unless
something can tell them apart. Then each has its own, and the update begins with an all-reduce.
It does so too when other processes hold more replicas.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from abele.base import settings
from abele.capture import enter_stage
from abele.errors import CaptureError
from abele.ir.layout import Layout
from abele.ir.program import Phase, Program
from abele.ir.slots import Role, Slot
from abele.ops import guard
from abele.passes.segments import PER_REPLICA, Planner
from abele.step import names, optim, scaling, training
from abele.step.body import Body
from abele.step.model import Accumulated, Forward, Gradient, Keep, Model, Scaling, Updated

_capturing = threading.RLock()


@dataclass(frozen=True)
class Stream:
    """How an output is gathered: its slot has `pieces` (iterations, micro-batches, replicas)."""

    pieces: tuple[int, int, int]
    keep: Keep
    period: int
    summed: bool
    """Whether the program itself adds to the slot."""


@dataclass(frozen=True)
class Step:
    """A model as a program, with what the runtime needs to know about the slots."""

    program: Program
    layout: Layout
    optimizer: optim.Optimizer | None
    index: Mapping[str, int]
    """Slots by their names, which `abele.step.names` makes."""
    fixed: Mapping[int, Tensor]
    """The contents of the slots that never change."""
    inputs: int
    outputs: tuple[Stream, ...]
    trained: tuple[str, ...]
    """The weights that the loss depends on and the optimizer has a rule for."""
    changed: frozenset[str]
    """The variables that `forward`, or a hook in its backward pass, changes."""
    grouped: frozenset[str]
    """The slots of the variables that have groups, and of their moments."""
    captured: tuple[float, float] = (0.0, 0.0)
    """When capture began, by `time.perf_counter`, and the seconds that it took."""


def capture_step(model: Model, layout: Layout, optimizer: optim.Optimizer | None = None) -> Step:
    """Run `model.forward` once and make the program of one iteration, with an update if asked."""
    start = time.perf_counter()
    with _capturing:
        step = _Assembly(model, layout, optimizer).build()
    seconds = time.perf_counter() - start
    settings.debug(settings.TIMINGS, f"capture took {seconds:.3f} s")
    return replace(step, captured=(start, seconds))


class _Assembly:
    def __init__(self, model: Model, layout: Layout, optimizer: optim.Optimizer | None) -> None:
        self.model, self.layout, self.optimizer = model, layout, optimizer
        self.single = layout.accumulation * layout.all_replicas == 1
        self.private = False
        self.streams: dict[int, Stream] = {}
        self.forward = Forward(())
        self.grads: dict[str, Tensor] = {}
        self.counts = torch.zeros(2, dtype=torch.int64)
        self.changed: frozenset[str] = frozenset()

    def build(self) -> Step:
        layout = self.layout
        first = Body(layout)
        with first.recording():
            self._micro_batch(first)
        bodies = [(first, layout.accumulation, layout.replicas)]
        provisional = [name for name in first.writes if names.kind(name) in _PROVISIONAL]
        if not self.single:
            if self.optimizer is not None:
                bodies.append((self._update(first), 1, layout.replicas if self.private else 1))
            if provisional:
                bodies.append((self._commit(first, provisional), 1, layout.replicas))
        return self._plan(bodies, provisional)

    def _micro_batch(self, body: Body) -> None:
        rules = self.optimizer.rules if self.optimizer else {}
        variables = {
            name: body.read(names.variable(name), variable.shape, variable.dtype)
            for name, variable in self.model.variables.items()
        }
        weights = {name: variables[name].requires_grad_() for name in rules}
        inputs = [
            body.read(names.input_stream(i), item.shape, item.dtype).requires_grad_(
                item.requires_grad
            )
            for i, item in enumerate(self.model.inputs)
        ]
        with torch.set_grad_enabled(self.optimizer is not None):
            self.forward = self.model.forward(variables, inputs)
        enter_stage(None)
        sources = [output.source for output in self.forward.outputs]
        self.private = self.layout.all_replicas > 1 and (
            any(variable.groups for variable in self.model.variables.values())
            or any(isinstance(item, Accumulated) or item is Scaling.COUNTS for item in sources)
            or any(variables[name].changed for name in weights)
            or bool(self.layout.processes > 1 and self.optimizer and self.optimizer.auto_scale)
        )
        for number, source in enumerate(sources):
            if isinstance(source, Tensor):
                self._report(body, number, source)
        if self.optimizer is not None:
            self._backward(body, weights, self.optimizer)
        elif not all(isinstance(source, Tensor) for source in sources):
            raise CaptureError("Gradients and updated weights exist only in training.")
        self.changed = frozenset(name for name, tensor in variables.items() if tensor.changed)

    def _backward(
        self, body: Body, weights: Mapping[str, Tensor], optimizer: optim.Optimizer
    ) -> None:
        if self.forward.loss is None:
            raise CaptureError("A model that is trained needs a loss.")
        sources = dict(enumerate(output.source for output in self.forward.outputs))
        watched = {n: item.tensor for n, item in sources.items() if isinstance(item, Gradient)}
        tracked, scale = self.forward.tracked, scaling.loss_scale(body, optimizer)
        wanted = [*weights.values(), *watched.values(), *tracked]
        grads = training.differentiate(self.forward.loss, scale, wanted)
        if optimizer.auto_scale:
            steering = grads[-len(tracked) :] if tracked else grads[: len(weights)]
            self.counts = scaling.count(body, optimizer.auto_scale, steering, not self.single)
        for (number, tensor), grad in zip(watched.items(), grads[len(weights) :], strict=False):
            self._report(body, number, torch.zeros_like(tensor) if grad is None else grad)
        found = zip(weights, grads, strict=False)
        self.grads = {name: grad for name, grad in found if grad is not None}
        if not self.single:
            self.grads = {
                name: training.accumulate(body, name, grad, optimizer, self.layout)
                for name, grad in self.grads.items()
            }
        for number, source in sources.items():
            if isinstance(source, Accumulated):
                zeros = torch.zeros_like(weights[source.weight])
                self._report(body, number, self.grads.get(source.weight, zeros))
            elif isinstance(source, Scaling):
                self._report(body, number, scale if source is Scaling.SCALE else self.counts)
        if self.single:
            self._apply(body, self.grads, 1)

    def _update(self, first: Body) -> Body:
        layout = self.layout
        with Body(layout).recording() as body:
            grads: Mapping[str, Tensor] = {
                name: body.read(names.accumulator(name), like.shape, like.dtype)
                for name, like in self.grads.items()
            }
            if self.private:
                grads = training.reduce_over_replicas(grads, self.model.variables)
            elif layout.processes > 1:
                grads = training.reduce_over_processes(grads)
            divisor = layout.summands
            if layout.mean and layout.running_mean:
                divisor = layout.all_replicas if self.private else layout.processes
            self._apply(body, grads, divisor)
        return body

    def _apply(self, body: Body, grads: Mapping[str, Tensor], divisor: int) -> None:
        assert self.optimizer is not None
        usable = None
        if auto := self.optimizer.auto_scale:
            counts = self.counts if self.single else scaling.held_counts(body)
            assert self.forward.loss is not None
            seed = scaling.loss_scale(body, self.optimizer).to(self.forward.loss.dtype)
            usable = scaling.adjust(body, auto, counts, [seed, *grads.values()], self.private)
        new = training.update(body, self.optimizer, self.model.variables, grads, divisor, usable)
        for number, (source, _, _) in enumerate(self.forward.outputs):
            if not isinstance(source, Updated):
                continue
            weight, variable = names.variable(source.weight), self.model.variables[source.weight]
            slot = names.moment(source.weight, source.moment) if source.moment else weight
            if slot not in new and source.moment:
                raise CaptureError(f"The optimizer keeps no {source.moment} for {source.weight}.")
            tensor = new[slot] if slot in new else body.read(slot, variable.shape, variable.dtype)
            self._report(body, number, tensor, by_update=not self.single)

    def _commit(self, first: Body, provisional: list[str]) -> Body:
        like = first.slots()
        with Body(self.layout).recording() as body:
            for name in provisional:
                body.write(
                    names.committed(name), body.read(name, like[name].shape, like[name].dtype)
                )
        return body

    def _report(self, body: Body, number: int, tensor: Tensor, by_update: bool = False) -> None:
        _, keep, period = self.forward.outputs[number]
        name, layout = names.output_stream(number), self.layout
        summed = keep is Keep.SUM and not by_update
        every = keep is not Keep.LAST and not summed
        pieces = (
            layout.iterations if every else 1,
            layout.accumulation if every and not by_update else 1,
            layout.replicas if self.private or not by_update else 1,
        )
        self.streams[number] = Stream(pieces, keep, period, summed)
        if summed:
            tensor = _added(body.read(name, tensor.shape, tensor.dtype), tensor, number)
        body.write(name, tensor)

    def _plan(self, bodies: list[tuple[Body, int, int]], provisional: list[str]) -> Step:
        planner = Planner()
        index: dict[str, int] = {}
        phases = []
        for body, micro_batches, replicas in bodies:
            for name, like in body.slots().items():
                if name not in index:
                    role, steps = self._placement(name, provisional)
                    index[name] = planner.add(
                        Slot(name, tuple(like.shape), like.dtype, role, steps)
                    )
            reads, writes = ([index[name] for name in side] for side in (body.reads, body.writes))
            phases.append(Phase(planner.steps(body.graph, reads, writes), micro_batches, replicas))
        if not self.single and any(node.meta.get("stage") for node in bodies[0][0].graph.nodes):
            # An early stage must not wait for a later one's checks, and the commit covers it.
            for number in (step for step in phases[0].steps if isinstance(step, int)):
                planner.segments[number] = replace(planner.segments[number], atomic=False)
        numbers = torch.arange(self.layout.replicas) + self.layout.first_replica
        fixed = planner.constants | {index[names.REPLICA]: numbers}
        if names.POSITION in index:
            count = self.layout.accumulation * (1 if self.private else self.layout.replicas)
            fixed[index[names.POSITION]] = torch.arange(1, count + 1, dtype=torch.float32)
        return Step(
            Program(tuple(planner.slots), tuple(planner.segments), tuple(phases)),
            self.layout,
            self.optimizer,
            index,
            fixed,
            len(self.model.inputs),
            tuple(self.streams[number] for number in range(len(self.streams))),
            tuple(self.grads),
            self.changed,
            frozenset(index).intersection(self._grouped_slots()),
        )

    def _grouped_slots(self) -> Iterator[str]:
        for name, variable in self.model.variables.items():
            if variable.groups:
                yield names.variable(name)
                yield from (names.moment(name, which) for which in optim.MOMENTS)

    def _placement(self, name: str, provisional: list[str]) -> tuple[Role, tuple[int, int, int]]:
        kind, _, rest = name.partition("/")
        layout = self.layout
        if kind == "input":
            replicas = 1 if self.model.inputs[int(rest)].broadcast else layout.replicas
            return Role.INPUT, _steps((layout.iterations, layout.accumulation, replicas))
        if kind == "output":
            return Role.OUTPUT, _steps(self.streams[int(rest)].pieces)
        if name == names.POSITION:
            return Role.STATE, _steps(
                (1, layout.accumulation, 1 if self.private else layout.replicas)
            )
        own = name in provisional or kind in (names.REPLICA, "committed")
        own |= self.private and kind in _PRIVATE
        return Role.STATE, PER_REPLICA if own and layout.replicas > 1 else (0, 0, 0)


_PROVISIONAL = ("variable", names.DRAWS)
_PRIVATE = (
    "variable",
    "moment",
    "accumulator",
    names.ROUNDINGS,
    names.SCALE_COUNTS,
    *names.SCALE_STATE,
)


def _added(held: Tensor, term: Tensor, number: int) -> Tensor:
    """The next sum of an output. A narrow integer is a fault rather than wrapped."""
    dtype = held.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype.itemsize == 8:
        return held + term
    total = held.long() + term.long()
    message = (
        f"The sum of output {number} over the micro-batches does not fit in {dtype}. "
        "Convert it to a wider type in the model."
    )
    return guard(total.to(dtype), total.to(dtype).long() == total, message)


def _steps(pieces: tuple[int, int, int]) -> tuple[int, int, int]:
    """The steps through a stack of these dimensions. One of size 1 is shared."""
    iterations, micro_batches, replicas = pieces
    return (
        micro_batches * replicas if iterations > 1 else 0,
        replicas if micro_batches > 1 else 0,
        1 if replicas > 1 else 0,
    )
