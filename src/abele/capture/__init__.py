"""Turns torch code into a functional graph of ATen operators, by running it once without data."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from abele.capture.origin import Origin
from abele.capture.recorder import Recorder, active, current
from abele.capture.traced import Traced
from abele.ir.graph import Rules, map_tensors, tensors_of
from abele.passes.simplify import simplify

__all__ = [
    "Recorder",
    "Traced",
    "active",
    "checkpoint",
    "constant_value",
    "current",
    "enter_stage",
    "rewrite",
    "scope",
    "trace",
]


def trace(function: Callable[..., Any], *examples: Tensor) -> fx.Graph:
    """The graph of `function` for tensors like `examples`. Its outputs are a flat tuple."""
    with Recorder().recording() as recorder, torch.enable_grad():
        arguments = [
            recorder.input(example.shape, example.dtype).requires_grad_(example.requires_grad)
            for example in examples
        ]
        results = tuple(map(recorder.node, tensors_of(function(*arguments))))
    recorder.tape.graph.output(results)
    return simplify(recorder.tape.graph)


def rewrite(graph: fx.Graph, rules: Rules) -> fx.Graph:
    """A copy of `graph` in which each node that has a rule is replaced by what the rule records."""
    recorder = Recorder(rules)
    tape = recorder.tape
    copies: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        first = node.args[0] if node.args else None
        if isinstance(first, fx.Node) and isinstance(copies[first], list | tuple):
            copies[node] = copies[first][node.args[1]]
        elif node.target in rules:
            with recorder.recording(), torch.no_grad(), recorder.origins.fixed(Origin.of(node)):
                args, kwargs = fx.map_arg(
                    (node.args, node.kwargs), lambda source: recorder.adopt(copies[source])
                )
                copies[node] = map_tensors(recorder.node, node.target(*args, **kwargs))
        else:
            copies[node] = tape.graph.node_copy(node, copies.__getitem__)
    return simplify(tape.graph, fold=False)


def constant_value(tensor: Tensor) -> Tensor | None:
    """The values of `tensor`, unless it is being captured and depends on an input or on state."""
    return current().constant_value(tensor) if isinstance(tensor, Traced) else tensor


def checkpoint() -> None:
    """Let the backward pass start from the values that exist now, and compute the others again."""
    recorder = active()
    # The body of a loop or branch is computed again anyway.
    if recorder is not None and len(recorder.tape.levels) == 1 and torch.is_grad_enabled():
        recorder.tape.stretch += 1


def enter_stage(stage: int | None) -> None:
    """Put the operators from now on, and their gradients, in this stage of a pipeline."""
    current().origins.stage = stage


def scope(name: str) -> AbstractContextManager[None]:
    """Label the operators recorded inside with `name`, for messages and profiles."""
    recorder = active()
    return nullcontext() if recorder is None else recorder.origins.scope(name)
