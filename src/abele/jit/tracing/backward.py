"""Captures the backward passes of results that the caller may go on to differentiate.

Results are grouped so that autograd sees between them what it would in eager: one that is computed
from another has that as its input, and those with no history in common are separate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from abele.base.torch_private import Operator
from abele.capture.shapes import Geometry, geometry
from abele.ir.graph import Constant, ancestors, value
from abele.ir.slots import Role
from abele.jit.partial_gradients import partial_gradients
from abele.jit.plan import Routine
from abele.jit.tracing.distributed import BACKWARD_INSIDE
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.recorder import Outside
from abele.jit.tracing.routines import routine

_USED_UP = ("a second time", "inplace operation")
"""Parts of the errors with which autograd refuses a history."""


@dataclass(eq=False)
class Group:
    outputs: list[int]
    nodes: set[Any]
    """The part of autograd's graph that lies between the outputs and their inputs."""
    leaves: list[Outside]
    parents: list[int]
    depth: int = 0
    chosen: tuple[int, ...] = ()
    seeds: list[fx.Node] = field(default_factory=list)
    grads: list[tuple[fx.Node, Geometry] | None] = field(default_factory=list)
    devices: list[torch.device] = field(default_factory=list)
    """Those of the seeds, and then of the gradients that are not None."""


def differentiate(heap: Heap, results: dict[int, Tensor]) -> tuple[list[Group], dict[int, str]]:
    """The groups of `results` that still have a history, and the error for each that has not."""
    recorder, attempt = heap.recorder, heap.attempt
    attempt.after_the_step, before, spent = True, heap.effects(), {}
    may_be_spent = attempt.ran_backward or any(root.changes for root in recorder.regions)
    for number, tensor in results.items():
        leaves = [leaf.tensor for leaf in recorder.history_of([tensor]).leaves]
        if not leaves:
            spent[number] = "This result depends on no tensor from outside the compiled function."
        elif may_be_spent:
            try:
                _gradients(heap, [tensor], leaves)
            except RuntimeError as error:
                if not any(text in str(error) for text in _USED_UP):
                    raise
                spent[number] = str(error)
    live = {number: tensor for number, tensor in results.items() if number not in spent}
    groups = _grouped(heap, live)
    for group in groups:
        everything = tuple(range(len(group.outputs)))
        group.chosen = attempt.history.differentiated.get(tuple(group.outputs), everything)
        sources = [leaf.tensor for leaf in group.leaves] + [live[n] for n in group.parents]
        wanted = [live[group.outputs[position]] for position in group.chosen]
        group.seeds, grads = _gradients(heap, wanted, sources)
        group.devices = [x.device for x in (*wanted, *grads) if x is not None]
        with attempt.aside(), torch.no_grad():
            for source, grad in zip(sources, grads, strict=True):
                if grad is None:
                    group.grads.append(None)
                    continue
                if grad.is_sparse:
                    attempt.refuse("A result has a sparse gradient", BACKWARD_INSIDE)
                view = recorder.traced(torch.empty_like(source).copy_(grad)).view_record
                group.grads.append((recorder.in_memory_order(view), geometry(view.layout)))
    if heap.effects() != before:
        attempt.refuse(
            "A hook or a custom backward has effects, or branches on values",
            "Put the backward pass inside the compiled function.",
        )
    return groups, spent


def _gradients(
    heap: Heap, results: list[Tensor], sources: list[Tensor]
) -> tuple[list[fx.Node], Sequence[Tensor | None]]:
    """Placeholders for the gradients of `results`, and the gradients that follow from them."""
    with heap.attempt.aside(), heap.recorder.paused():
        blanks = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in results
        ]
        nodes, seeds = zip(*map(heap.recorder.given, blanks), strict=True)
    return list(nodes), partial_gradients(results, sources, seeds, create_graph=False)


def _grouped(heap: Heap, live: dict[int, Tensor]) -> list[Group]:
    edges = {(tensor.grad_fn, tensor.output_nr): number for number, tensor in live.items()}
    singles: dict[int, Group] = {}

    def single(number: int) -> Group:
        if number not in singles:
            leaves, nodes, reached = heap.recorder.history_of([live[number]], edges.keys())
            parents = [edges[edge] for edge in reached]
            depth = 1 + max((single(parent).depth for parent in parents), default=0)
            singles[number] = Group([number], nodes, leaves, parents, depth)
        return singles[number]

    groups: list[Group] = []
    for group in sorted(map(single, live), key=lambda each: each.depth):
        for other in [x for x in groups if x.depth == group.depth and x.nodes & group.nodes]:
            groups.remove(other)
            group.outputs = sorted(other.outputs + group.outputs)
            group.nodes |= other.nodes
            group.leaves = list(dict.fromkeys(other.leaves + group.leaves))
            group.parents = list(dict.fromkeys(other.parents + group.parents))
        groups.append(group)
    return groups


def backward_routine(
    group: Group, forward: set[fx.Node], lasting: set[fx.Node]
) -> tuple[Routine, list[fx.Node]]:
    """The routine, and what it takes from the nodes `forward`. `lasting` are unchanged inputs."""

    def is_free(node: fx.Node) -> bool:
        target = node.target
        if isinstance(target, Constant) or target is torch.ops.aten.full.default:
            return True
        if not (isinstance(target, Operator) and target.is_view):
            return False
        source = node.all_input_nodes[0]
        return source in lasting or bool(value(node).numel() >= value(source).numel())

    results = [grad[0] for grad in group.grads if grad is not None]
    stop = {node for node in forward if not is_free(node)}
    needed = ancestors(results, stop) - set(group.seeds)
    kept = sorted(node for node in needed if node in stop or node.op == "placeholder")
    return routine([*kept, *group.seeds], {}, [(node, Role.OUTPUT) for node in results]), kept
