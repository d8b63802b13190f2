"""Loops and branches that stay loops and branches in the program, whatever their trip count.

A body is captured once, into a graph of its own, and may use tensors from around it. Each is a cut:
the runtime runs the body's segments, so a body may hold collectives and host calls. The backward
pass runs the body again, with the same random numbers, beside its gradient. Outside a capture these
are ordinary Python loops and branches.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from abele.capture import Recorder, active
from abele.capture.tape import Level
from abele.context import step_context
from abele.errors import CaptureError
from abele.graph import add_input, ancestors, calls, has_effect, inputs, stand_in, value
from abele.passes.flow import Branch, Loop
from abele.passes.simplify import simplify

Tensors = list[Tensor]
LoopBody = Callable[[Tensor, Tensors, Tensors], tuple[Sequence[Tensor], Sequence[Tensor]]]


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
    kept = len(carried)

    def flat_body(index: Tensor, *rest: Tensor) -> Tensors:
        context = step_context()
        with context.generator.varying_with(index) if context else nullcontext():
            new, results = body(index, [x.clone() for x in rest[:kept]], list(rest[kept:]))
        _check_alike(
            "The body of a loop must return values like those that it takes", rest[:kept], new
        )
        return [*new, *results]

    examples = [stand_in((), torch.int64), *carried, *(x[0] for x in scanned)]
    sub = _Subgraph.capture(recorder, flat_body, examples)
    loop = _CapturedLoop(recorder, sub, count, kept, len(scanned), conditional)
    results = _Flow.apply(loop, *carried, *scanned, *sub.outside)
    return list(results[:kept]), list(results[kept:])


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> Tensors:
    """`then()` if the one element of `condition` is true, else `otherwise()`."""
    recorder = active()
    if recorder is None:
        return list(then() if condition else otherwise())
    if condition.numel() != 1:
        raise CaptureError(f"A condition must have one element, not the shape {condition.shape}.")
    first, second = (_Subgraph.capture(recorder, side, []) for side in (then, otherwise))
    _check_alike("Both sides of a branch must return like values", first.like, second.like)
    captured = _CapturedBranch(recorder, condition.detach().reshape(()).bool(), first, second)
    return list(_Flow.apply(captured, *first.outside, *second.outside))


def _eager_loop(
    count: int, body: LoopBody, carried: Tensors, scanned: Sequence[Tensor], conditional: bool
) -> tuple[Tensors, Tensors]:
    def trip(index: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return body(torch.tensor(index), [x.clone() for x in carried], [x[index] for x in scanned])

    rows = []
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
    kinds = [[f"{x.dtype}{list(x.shape)}" for x in side] for side in (first, second)]
    if kinds[0] != kinds[1]:
        raise CaptureError(f"{rule}, but one has {kinds[0]} and the other {kinds[1]}.")


@dataclass
class _Subgraph:
    """A body's graph, which holds its gradient too if gradients were on."""

    level: Level
    arguments: list[fx.Node]
    results: list[fx.Node]
    effects: list[fx.Node]
    outside: Tensors
    """The tensors from around it that want a gradient."""
    seeds: list[fx.Node]
    """A placeholder for the gradient of each result."""
    grads: list[fx.Node]
    """The gradient of each argument, then of each tensor from outside."""

    @property
    def like(self) -> Tensors:
        return [value(node) for node in self.results]

    @classmethod
    def capture(cls, recorder: Recorder, function: Any, examples: Sequence[Tensor]) -> "_Subgraph":
        level, wanted = Level(), torch.is_grad_enabled()
        recorder.tape.levels.append(level)
        try:
            arguments = [recorder.input_like(x) for x in examples]
            nodes = [recorder.node(x) for x in arguments]
            for x in arguments:
                x.requires_grad_(wanted and x.is_floating_point())
            results = [x.clone() for x in function(*arguments)]
            effects = [node for node in calls(level.graph) if has_effect(node)]
            outside = list(level.differentiable.values()) if wanted else []
            sub = cls(level, nodes, [recorder.node(x) for x in results], effects, outside, [], [])
            if wanted:
                seeds = [recorder.input_like(x) for x in results]
                sub.seeds = [recorder.node(x) for x in seeds]
                grads = _gradients(results, seeds, arguments, outside)
                sub.grads = [recorder.node(x) for x in grads]
        finally:
            recorder.tape.levels.pop()
        return sub

    def forward(self, results: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
        return self._extract(self.arguments, results, self.effects)

    def backward(self, arguments: Sequence[fx.Node], results: Sequence[fx.Node]) -> Any:
        effects = [n for n in calls(self.level.graph) if has_effect(n) and n not in self.effects]
        return self._extract(arguments, results, effects)

    def _extract(
        self, arguments: Sequence[fx.Node], results: Sequence[fx.Node], effects: Sequence[fx.Node]
    ) -> tuple[fx.Graph, list[fx.Node]]:
        """A graph of `arguments` and then of the outer nodes that are returned with it."""
        needed = ancestors([*results, *effects])
        borrowed = {outer: own for outer, own in self.level.borrowed.items() if own in needed}
        graph = fx.Graph()
        copies = {node: add_input(graph, value(node)) for node in [*arguments, *borrowed.values()]}
        for node in calls(self.level.graph):
            if node in needed:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        assert len(inputs(graph)) == len(arguments) + len(borrowed)
        return graph, list(borrowed)


def _gradients(
    results: Tensors, seeds: Sequence[Tensor], own: Sequence[Tensor], outside: Tensors
) -> Tensors:
    """The gradients of `own` and `outside` within the body alone; zeros where there are none."""
    pairs = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    wanted = [x for x in (*own, *outside) if x.requires_grad]
    found: dict[int, Tensor | None] = {}
    with ExitStack() as hooks:
        # One tensor from outside may be computed from another. That path is not the body's.
        for x in outside:
            if x.grad_fn is not None:
                hooks.enter_context(x.grad_fn.register_prehook(lambda gs: (None,) * len(gs)))
        if pairs and wanted:
            total = torch.stack([(x * seed).sum().float() for x, seed in pairs]).sum()
            grads = torch.autograd.grad(total, wanted, allow_unused=True, retain_graph=True)
            found = dict(zip(map(id, wanted), grads, strict=True))
    return [
        torch.zeros_like(x) if (grad := found.get(id(x))) is None else grad
        for x in (*own, *outside)
    ]


class _Flow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Any, *tensors: Tensor) -> Any:
        ctx.captured = captured
        return tuple(captured.forward(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        results = zip(ctx.captured.backward(*grads), ctx.needs_input_grad[1:], strict=True)
        return None, *(grad if needed else None for grad, needed in results)


@dataclass
class _CapturedLoop:
    recorder: Recorder
    sub: _Subgraph
    count: int
    carried: int
    scanned: int
    conditional: bool

    def forward(self, *tensors: Tensor) -> Tensors:
        sub, kept, own = self.sub, self.carried, self.carried + self.scanned
        # What each trip started from is stacked for the backward pass, if there will be one.
        saved = (
            sub.arguments[1 : 1 + kept]
            if any(x.requires_grad for x in tensors) and sub.seeds
            else []
        )
        graph, outer = sub.forward([*sub.results, *saved])
        target = Loop(
            self._simplified(graph), self.count, kept, self.scanned, conditional=self.conditional
        )
        results = self._call(target, tensors[:own], outer)
        self.stacks = [
            *results[len(sub.results) :],
            *(x.detach().clone() for x in tensors[kept:own]),
        ]
        return results[: len(sub.results)]

    def backward(self, *grads: Tensor) -> Tensors:
        sub, kept, own = self.sub, self.carried, self.carried + self.scanned
        index, *arguments = sub.arguments
        grad_own, grad_outside = sub.grads[1 : 1 + own], sub.grads[1 + own :]
        graph, outer = sub.backward(
            [index, *sub.seeds[:kept], *arguments, *sub.seeds[kept:]], [*grad_own, *grad_outside]
        )
        stacks = [*self.stacks, *grads[kept:]]
        target = Loop(
            self._simplified(graph),
            self.count,
            kept,
            len(stacks),
            len(grad_outside),
            self.conditional,
            True,
        )
        return self._call(target, [*grads[:kept], *stacks], outer)

    def _simplified(self, graph: fx.Graph) -> fx.Graph:
        with self.recorder.paused():
            return simplify(graph)

    def _call(self, target: Loop, tensors: Sequence[Tensor], outer: list[fx.Node]) -> Tensors:
        arguments = [*tensors, *map(self.recorder.adopt, outer)]
        results: Tensors = self.recorder.call(target, arguments, target.like)
        return results


@dataclass
class _CapturedBranch:
    recorder: Recorder
    condition: Tensor
    first: _Subgraph
    second: _Subgraph

    def forward(self, *_: Tensor) -> Tensors:
        sides = [sub.forward(sub.results) for sub in (self.first, self.second)]
        return self._call(sides, [], joined=True)

    def backward(self, *grads: Tensor) -> Tensors:
        sides = [sub.backward(sub.seeds, sub.grads) for sub in (self.first, self.second)]
        return self._call(sides, grads, joined=False)

    def _call(self, sides: list[Any], shared: Sequence[Tensor], joined: bool) -> Tensors:
        with self.recorder.paused():
            target = Branch([simplify(graph) for graph, _ in sides], joined)
        arguments = [self.condition]
        for _, outer in sides:
            arguments += [*shared, *map(self.recorder.adopt, outer)]
        results: Tensors = self.recorder.call(target, arguments, target.like)
        return results
