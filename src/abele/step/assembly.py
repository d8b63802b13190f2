"""Builds the program for a model: which phases an iteration has, and which replicas share what.

A first phase runs each micro-batch. If an iteration has several, a last phase commits the buffers
that the first has changed. Replicas share one copy of the variables unless something can tell them
apart. `training_assembly.py` adds gradients and the update.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from abele.capture import Traced, enter_stage
from abele.errors import CaptureError
from abele.ir.layout import Layout
from abele.ir.program import Phase, Program
from abele.ir.slots import Role, Slot
from abele.ops import guard
from abele.passes.segments import PER_REPLICA, Planner
from abele.step import names, optim
from abele.step.body import Body
from abele.step.model import Forward, Keep, Model
from abele.step.names import Kind, Name

Bodies = list[tuple[Body, int, int]]
"""Phases, each with its micro-batches and replicas."""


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
    index: Mapping[Name, int]
    fixed: Mapping[int, Tensor]
    """The contents of the slots that never change."""
    inputs: int
    outputs: tuple[Stream, ...]
    changed: frozenset[str]
    """The variables that `forward`, a hook in its backward pass or work that it defers changes."""
    grouped: frozenset[Name]
    """The slots of the variables that have groups, and of their moments."""
    optimizer: optim.Optimizer | None = None
    trained: tuple[str, ...] = ()
    """The weights that the loss depends on and the optimizer has a rule for."""
    scaled_moments: tuple[tuple[Name, int], ...] = ()
    """The moments that are stored times a power of the loss scale, with that power."""
    captured: tuple[float, float] = (0.0, 0.0)
    """When capture began, by `time.perf_counter`, and the seconds that it took."""


class Assembly:
    """Makes the step of a model that is not trained."""

    differentiates = False
    private_kinds: tuple[Kind, ...] = (Kind.VARIABLE,)
    """The slots of which each replica has its own, if replicas are `private`."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.single = layout.accumulation * layout.all_replicas == 1
        self.private = False
        self.streams: dict[Name, Stream] = {}
        self.forward = Forward(())
        self.changed: frozenset[str] = frozenset()
        self._inputs = {names.input_stream(i): item for i, item in enumerate(model.inputs)}

    def build(self) -> Step:
        layout = self.layout
        first = Body(layout, defers=self.differentiates)
        with first.recording():
            self._micro_batch(first)
        bodies = [(first, layout.accumulation, layout.replicas)]
        provisional = [name for name in first.writes if name.kind in (Kind.VARIABLE, Kind.DRAWS)]
        if not self.single:
            bodies += self._before_commit()
            if provisional:
                bodies.append((self._commit(first, provisional), 1, layout.replicas))
        return self._plan(bodies, provisional)

    def _micro_batch(self, body: Body) -> None:
        variables = self._variables(body)
        inputs = [
            body.read(names.input_stream(i), item.shape, item.dtype).requires_grad_(
                item.requires_grad
            )
            for i, item in enumerate(self.model.inputs)
        ]
        with torch.set_grad_enabled(self.differentiates):
            self.forward = self.model.forward(variables, inputs)
        enter_stage(None)
        self.private = self.layout.all_replicas > 1 and self._replicas_differ(body, variables)
        for number, (source, _, _) in enumerate(self.forward.outputs):
            if isinstance(source, Tensor):
                self._report(body, number, source)
        self._after_forward(body, variables)
        self.changed |= frozenset(name for name, tensor in variables.items() if tensor.changed)

    def _variables(self, body: Body) -> dict[str, Traced]:
        return {
            name: body.read(names.variable(name), variable.shape, variable.dtype)
            for name, variable in self.model.variables.items()
        }

    def _replicas_differ(self, body: Body, variables: Mapping[str, Traced]) -> bool:
        return any(variable.groups for variable in self.model.variables.values())

    def _after_forward(self, body: Body, variables: Mapping[str, Traced]) -> None:
        if not all(isinstance(output.source, Tensor) for output in self.forward.outputs):
            raise CaptureError("Gradients and updated weights exist only in training.")

    def _before_commit(self) -> Bodies:
        return []

    def _commit(self, first: Body, provisional: Sequence[Name]) -> Body:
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
        self.streams[name] = Stream(pieces, keep, period, summed)
        if summed:
            tensor = _added(body.read(name, tensor.shape, tensor.dtype), tensor, number)
        body.write(name, tensor)

    def _plan(self, bodies: Bodies, provisional: Sequence[Name]) -> Step:
        planner = Planner()
        index: dict[Name, int] = {}
        phases = []
        for body, micro_batches, replicas in bodies:
            for name, like in body.slots().items():
                if name not in index:
                    role, steps = self._placement(name, provisional)
                    index[name] = planner.add(
                        Slot(str(name), tuple(like.shape), like.dtype, role, steps)
                    )
            reads, writes = ([index[name] for name in side] for side in (body.reads, body.writes))
            phases.append(Phase(planner.steps(body.graph, reads, writes), micro_batches, replicas))
        if not self.single and any(node.meta.get("stage") for node in bodies[0][0].graph.nodes):
            # An early stage must not wait for a later one's checks, and the commit covers it.
            for number in (step for step in phases[0].steps if isinstance(step, int)):
                planner.segments[number] = replace(planner.segments[number], atomic=False)
        numbers = torch.arange(self.layout.replicas) + self.layout.first_replica
        return Step(
            Program(tuple(planner.slots), tuple(planner.segments), tuple(phases)),
            self.layout,
            index,
            planner.constants | {index[names.REPLICA]: numbers},
            len(self.model.inputs),
            tuple(self.streams[names.output_stream(n)] for n in range(len(self.streams))),
            self.changed,
            frozenset(index).intersection(self._grouped_slots()),
        )

    def _grouped_slots(self) -> Iterator[Name]:
        for name, variable in self.model.variables.items():
            if variable.groups:
                yield from self._slots_of(name)

    def _slots_of(self, variable: str) -> list[Name]:
        return [names.variable(variable)]

    def _placement(
        self, name: Name, provisional: Sequence[Name]
    ) -> tuple[Role, tuple[int, int, int]]:
        layout = self.layout
        if name.kind is Kind.INPUT:
            replicas = 1 if self._inputs[name].broadcast else layout.replicas
            return Role.INPUT, steps_through((layout.iterations, layout.accumulation, replicas))
        if name.kind is Kind.OUTPUT:
            return Role.OUTPUT, steps_through(self.streams[name].pieces)
        own = name in provisional or name.kind in (Kind.REPLICA, Kind.COMMITTED)
        own |= self.private and name.kind in self.private_kinds
        return Role.STATE, PER_REPLICA if own and layout.replicas > 1 else (0, 0, 0)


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


def steps_through(pieces: tuple[int, int, int]) -> tuple[int, int, int]:
    """The steps through a stack of these dimensions. One of size 1 is shared."""
    iterations, micro_batches, replicas = pieces
    return (
        micro_batches * replicas if iterations > 1 else 0,
        replicas if micro_batches > 1 else 0,
        1 if replicas > 1 else 0,
    )
