"""Builds the program for a model that is trained.

With one micro-batch an update, the whole step is one graph. Otherwise the first phase accumulates
gradients, and a second updates.

Replicas share one copy of the weights, moments and accumulators, and the update runs once, unless
something can tell them apart. Then each has its own, and the update begins with an all-reduce.
It does so too when other processes hold more replicas.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from abele.capture import Traced
from abele.errors import CaptureError
from abele.ir.layout import Layout
from abele.ir.slots import Role
from abele.step import names, optim, scaling, training
from abele.step.assembly import Assembly, Bodies, Step, steps_through
from abele.step.body import Body
from abele.step.deferred import DeferredWork
from abele.step.model import Accumulated, Gradient, Model, Scaling, Updated
from abele.step.names import Kind, Name


class TrainingAssembly(Assembly):
    differentiates = True
    private_kinds = (
        Kind.VARIABLE,
        Kind.MOMENT,
        Kind.ACCUMULATOR,
        Kind.ROUNDINGS,
        Kind.SCALE_COUNTS,
        Kind.SCALE_EXPONENT,
        Kind.SCALE_AGE,
        Kind.CARRIED,
    )

    def __init__(self, model: Model, layout: Layout, optimizer: optim.Optimizer) -> None:
        super().__init__(model, layout)
        self.optimizer = optimizer
        self.grads: dict[str, Tensor] = {}
        self.counts = torch.zeros(2, dtype=torch.int64)

    def build(self) -> Step:
        step = super().build()
        fixed = dict(step.fixed)
        if names.POSITION in step.index:
            count = self.layout.accumulation * self._sharers()
            fixed[step.index[names.POSITION]] = torch.arange(1, count + 1, dtype=torch.float32)
        scaled = tuple(
            (names.moment(weight, which), power)
            for weight in self.grads
            for which, power in optim.scale_powers(self.optimizer.rules[weight]).items()
        )
        return replace(
            step,
            fixed=fixed,
            optimizer=self.optimizer,
            trained=tuple(self.grads),
            scaled_moments=scaled,
        )

    def _variables(self, body: Body) -> dict[str, Traced]:
        variables = super()._variables(body)
        for name in self.optimizer.rules:
            variables[name].requires_grad_()
        return variables

    def _replicas_differ(self, body: Body, variables: Mapping[str, Traced]) -> bool:
        sources = (output.source for output in self.forward.outputs)
        return (
            super()._replicas_differ(body, variables)
            or bool(body.deferred)
            or any(isinstance(item, Accumulated) or item is Scaling.COUNTS for item in sources)
            or any(variables[name].changed for name in self.optimizer.rules)
            or bool(self.layout.processes > 1 and self.optimizer.auto_scale)
        )

    def _after_forward(self, body: Body, variables: Mapping[str, Traced]) -> None:
        optimizer = self.optimizer
        weights = {name: variables[name] for name in optimizer.rules}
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
        self._deferred = DeferredWork(body, variables, carry=not self.single)
        self.changed |= self._deferred.changed
        if self.single:
            self._apply(body, self.grads, 1)

    def _before_commit(self) -> Bodies:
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
        return [(body, 1, layout.replicas if self.private else 1)]

    def _apply(self, body: Body, grads: Mapping[str, Tensor], divisor: int) -> None:
        usable = None
        if auto := self.optimizer.auto_scale:
            counts = self.counts if self.single else scaling.held_counts(body)
            assert self.forward.loss is not None
            seed = scaling.loss_scale(body, self.optimizer).to(self.forward.loss.dtype)
            usable = scaling.adjust(body, auto, counts, [seed, *grads.values()], self.private)
        new = training.update(body, self.optimizer, self.model.variables, grads, divisor, usable)
        new = self._deferred.run(body, self.optimizer, new, usable)
        for number, (source, _, _) in enumerate(self.forward.outputs):
            if not isinstance(source, Updated):
                continue
            weight, variable = names.variable(source.weight), self.model.variables[source.weight]
            slot = names.moment(source.weight, source.moment) if source.moment else weight
            if slot not in new and source.moment:
                raise CaptureError(f"The optimizer keeps no {source.moment} for {source.weight}.")
            tensor = new[slot] if slot in new else body.read(slot, variable.shape, variable.dtype)
            self._report(body, number, tensor, by_update=not self.single)

    def _slots_of(self, variable: str) -> list[Name]:
        moments = [names.moment(variable, which) for which in optim.MOMENTS]
        return super()._slots_of(variable) + moments

    def _placement(
        self, name: Name, provisional: Sequence[Name]
    ) -> tuple[Role, tuple[int, int, int]]:
        if name.kind is Kind.POSITION:
            return Role.STATE, steps_through((1, self.layout.accumulation, self._sharers()))
        return super()._placement(name, provisional)

    def _sharers(self) -> int:
        """How many replicas add to one accumulator."""
        return 1 if self.private else self.layout.replicas
