"""Loops and branches that stay loops and branches in the program, whatever their trip count.

A body is captured into a graph of its own. It may use tensors from around it, and change those that
need no gradient; then its Python code runs a second time, with those tensors as its own values.
Each is a cut: the runtime runs the body's segments, so a body may hold collectives and host calls.
The backward pass runs the body again, with the same random numbers, beside its gradient. Outside a
capture these are ordinary Python loops and branches.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from abele.capture import Recorder, active, current
from abele.capture.context import step_context
from abele.capture.subgraph import Closure, Subgraph
from abele.errors import CaptureError
from abele.ir.graph import describe, stand_in
from abele.passes.flow import Branch, Loop, Trips

Tensors = list[Tensor]
LoopBody = Callable[[Tensor, Tensors, Tensors], tuple[Sequence[Tensor], Sequence[Tensor]]]
Side = Callable[[], Sequence[Tensor]]


def loop(
    count: int,
    body: LoopBody,
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor] = (),
    conditional: bool = False,
) -> tuple[Tensors, Tensors]:
    """Run `carried, results = body(index, carried, slices)` for each index in `range(count)`.

    `slices` holds that index of each of `scanned`. Returns the last `carried`, and each result
    stacked over the trips. If `conditional`, the first carried tensor is a boolean scalar, and
    the loop ends early once it is false; the results of trips not made are zeros.
    """
    recorder = active()
    if recorder is None:
        return _eager_loop(count, body, list(carried), scanned, conditional)
    sub = _capture_trip(recorder, body, carried, [], scanned)
    if state := sub.changed:
        sub = _capture_trip(recorder, body, carried, state, scanned)
    own, kept = len(carried), len(carried) + len(state)
    captured = _CapturedLoop(sub, Trips(count, kept, len(scanned), conditional))
    results = _Flow.apply(captured, *carried, *state, *scanned, *sub.outside)
    _store(state, results[own:kept], [sub])
    return list(results[:own]), list(results[kept:])


def branch(condition: Tensor, then: Side, otherwise: Side) -> Tensors:
    """`then()` if the one element of `condition` is true, else `otherwise()`."""
    recorder = active()
    if recorder is None:
        return list(then() if condition else otherwise())
    if condition.numel() != 1:
        raise CaptureError(f"A condition must have one element, not {condition.numel()}.")
    flag = condition.detach().reshape(()).bool().clone()

    def capture(side: Side, state: Tensors) -> Subgraph:
        return Subgraph(recorder, lambda: [*side(), *state])

    first, second = subs = [capture(side, []) for side in (then, otherwise)]
    _check_alike("Both sides of a branch must return like values", first.like, second.like)
    own = len(first.results)
    if state := [*first.changed, *second.changed]:
        first, second = subs = [capture(side, state) for side in (then, otherwise)]
    results = _Flow.apply(_CapturedBranch(flag, subs), *first.outside, *second.outside)
    _store(state, results[own:], subs)
    return list(results[:own])


def _capture_trip(
    recorder: Recorder,
    body: LoopBody,
    carried: Sequence[Tensor],
    state: Tensors,
    scanned: Sequence[Tensor],
) -> Subgraph:
    """One trip, which carries the values of the tensors in `state` too."""
    own, kept = len(carried), len(carried) + len(state)

    def trip(index: Tensor, *rest: Tensor) -> Tensors:
        for tensor, held in zip(state, rest[own:kept], strict=True):
            tensor.copy_(held.detach())
        context = step_context()
        with context.generator.varying_with(index) if context else nullcontext():
            new, results = body(index, [x.clone() for x in rest[:own]], list(rest[kept:]))
        _check_alike("A loop's body must return values like those that it takes", rest[:own], new)
        return [*new, *state, *results]

    slices = [stand_in(tuple(x.shape[1:]), x.dtype) for x in scanned]
    return Subgraph(recorder, trip, stand_in((), torch.int64), *carried, *state, *slices)


def _store(state: Tensors, values: Sequence[Tensor], subs: Sequence[Subgraph]) -> None:
    """Make the changes that the bodies made to tensors from around them."""
    if any(len(sub.changed) > len(state) for sub in subs):
        raise CaptureError("A loop or branch must change the same tensors each time that it runs.")
    for tensor, new in zip(state, values, strict=True):
        tensor.copy_(new.detach())


def _eager_loop(
    count: int, body: LoopBody, carried: Tensors, scanned: Sequence[Tensor], conditional: bool
) -> tuple[Tensors, Tensors]:
    def trip(index: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return body(torch.tensor(index), [x.clone() for x in carried], [x[index] for x in scanned])

    rows: list[Sequence[Tensor]] = []
    while len(rows) < count and not (conditional and not carried[0]):
        new, results = trip(len(rows))
        carried = list(new)
        rows.append(results)
    like = rows[0] if rows else trip(0)[1]
    columns = [
        torch.stack([row[i] for row in rows]) if rows else x.new_zeros((0, *x.shape))
        for i, x in enumerate(like)
    ]
    return carried, [torch.cat([x, x.new_zeros(count - len(x), *x.shape[1:])]) for x in columns]


def _check_alike(rule: str, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    if describe(first) != describe(second):
        raise CaptureError(f"{rule}, but they are {describe(first)} and {describe(second)}.")


class _Flow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Any, *tensors: Tensor) -> Any:
        ctx.captured = captured
        return tuple(captured.forward(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        results = zip(ctx.captured.backward(*grads), ctx.needs_input_grad[1:], strict=True)
        return None, *(grad if needed else None for grad, needed in results)


def _record(target: Loop | Branch, arguments: Sequence[Tensor]) -> Tensors:
    results: Tensors = current().call(target, arguments, target.like)
    return results


@dataclass
class _CapturedLoop:
    sub: Subgraph
    trips: Trips
    stacks: Tensors = field(default_factory=list)
    """What each trip started from, for the backward pass."""

    def forward(self, *tensors: Tensor) -> Tensors:
        sub, kept, own = self.sub, self.trips.carried, self.trips.carried + self.trips.scanned
        differentiated = sub.seeds and any(x.requires_grad for x in tensors)
        saved = sub.arguments[1 : 1 + kept] if differentiated else []
        graph, borrowed = sub.forward([*sub.results, *saved])
        results = _record(Loop(graph, self.trips), [*tensors[:own], *borrowed])
        self.stacks = [*results[len(sub.results) :], *(x.clone() for x in tensors[kept:own])]
        return results[: len(sub.results)]

    def backward(self, *grads: Tensor) -> Tensors:
        sub, kept = self.sub, self.trips.carried
        index, *arguments = sub.arguments
        graph, borrowed = sub.backward(
            [index, *sub.seeds[:kept], *arguments, *sub.seeds[kept:]], sub.grads[1:]
        )
        stacks = [*self.stacks, *grads[kept:]]
        trips = self.trips._replace(scanned=len(stacks), summed=len(sub.outside), reverse=True)
        return _record(Loop(graph, trips), [*grads[:kept], *stacks, *borrowed])


@dataclass
class _CapturedBranch:
    flag: Tensor
    subs: Sequence[Subgraph]

    def forward(self, *_: Tensor) -> Tensors:
        return self._call([sub.forward(sub.results) for sub in self.subs], [], joined=True)

    def backward(self, *grads: Tensor) -> Tensors:
        sides = [sub.backward(sub.seeds, sub.grads) for sub in self.subs]
        return self._call(sides, grads, joined=False)

    def _call(self, sides: list[Closure], shared: Sequence[Tensor], joined: bool) -> Tensors:
        arguments = [x for side in sides for x in (*shared, *side.borrowed)]
        return _record(Branch([side.graph for side in sides], joined), [self.flag, *arguments])
