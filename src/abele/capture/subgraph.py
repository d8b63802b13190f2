"""Captures the body of a loop or a branch, with its gradient, into a graph of its own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, fx

from abele.base.torch_private import without_gradient_hooks
from abele.capture.recorder import Recorder
from abele.ir.graph import Graph, add_input, ancestors, calls, has_effect, value
from abele.passes.simplify import simplify


class Closure(NamedTuple):
    """A graph, and the tensors from around it that fill its last placeholders."""

    graph: fx.Graph
    borrowed: list[Tensor]


class Subgraph:
    """What `function` does to tensors like `examples`, and its gradient if gradients are on."""

    def __init__(
        self, recorder: Recorder, function: Callable[..., Sequence[Tensor]], *examples: Tensor
    ) -> None:
        self._recorder = recorder
        self.outside: list[Tensor] = []
        """The tensors from around it that want a gradient."""
        self.seeds: list[fx.Node] = []
        """A placeholder for the gradient of each result."""
        self.grads: list[fx.Node] = []
        """The gradient of each argument, then of each tensor from outside."""
        wanted = torch.is_grad_enabled()
        with recorder.body() as self._level:
            arguments = [recorder.input_like(x) for x in examples]
            self.arguments = [recorder.node(x) for x in arguments]
            for x in arguments:
                x.requires_grad_(wanted and x.is_floating_point())
            results = [x.clone() for x in function(*arguments)]
            self.results = [recorder.node(x) for x in results]
            self._forward_effects = self._effects()
            self.changed = recorder.changed_from_outside()
            """Aliases of the tensors from around it that it changed. The changes are undone."""
            if wanted:
                self._differentiate(arguments, results)

    @property
    def like(self) -> list[Tensor]:
        return [value(node) for node in self.results]

    def forward(self, results: Sequence[fx.Node]) -> Closure:
        return self._extract(self.arguments, results, self._forward_effects)

    def backward(self, arguments: Sequence[fx.Node], results: Sequence[fx.Node]) -> Closure:
        return self._extract(arguments, results, self._effects()[len(self._forward_effects) :])

    def _effects(self) -> list[fx.Node]:
        return list(filter(has_effect, calls(self._level.graph)))

    def _differentiate(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        recorder = self._recorder
        self.outside = list(self._level.differentiable.values())
        seeds = [recorder.input_like(x) for x in results]
        self.seeds = [recorder.node(x) for x in seeds]
        with ExitStack() as hooks:
            for x in self.outside:
                # Its hooks run later, on its whole gradient.
                hooks.enter_context(without_gradient_hooks(x))
                # It may be computed from another tensor from outside. That path is not the body's.
                if x.grad_fn is not None:
                    hooks.enter_context(x.grad_fn.register_prehook(lambda gs: (None,) * len(gs)))
            grads = _gradients(results, seeds, [*arguments, *self.outside])
        self.grads = [recorder.node(x) for x in grads]

    def _extract(
        self, arguments: Sequence[fx.Node], results: Sequence[fx.Node], effects: Sequence[fx.Node]
    ) -> Closure:
        needed = ancestors([*results, *effects])
        borrowed = {outer: own for outer, own in self._level.borrowed.items() if own in needed}
        graph: fx.Graph = Graph()
        copies = {node: add_input(graph, value(node)) for node in [*arguments, *borrowed.values()]}
        for node in calls(self._level.graph):
            if node in needed:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        with self._recorder.paused():
            graph = simplify(graph)
        return Closure(graph, [self._recorder.adopt(node) for node in borrowed])


def _gradients(
    results: Sequence[Tensor], seeds: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor]:
    """The gradient of each of `sources`, or zeros where it has none."""
    terms = [(x * seed).sum() for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    wanted = [x for x in sources if x.requires_grad]
    found: dict[int, Tensor | None] = {}
    if terms and wanted:
        grads = torch.autograd.grad(terms, wanted, allow_unused=True, retain_graph=True)
        found = dict(zip(map(id, wanted), grads, strict=True))
    return [torch.zeros_like(x) if (grad := found.get(id(x))) is None else grad for x in sources]
