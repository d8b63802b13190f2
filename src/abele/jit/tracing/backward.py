"""Captures the backward pass of results that the caller may go on to differentiate."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abele.base.torch_private import Operator, without_gradient_hooks
from abele.capture.shapes import Geometry, geometry
from abele.ir.graph import Constant, ancestors
from abele.ir.slots import Role
from abele.jit.plan import Routine
from abele.jit.tracing.attributes import Attributes
from abele.jit.tracing.recorder import Outside
from abele.jit.tracing.results import Output
from abele.jit.tracing.routines import routine


class Gradients(NamedTuple):
    live: tuple[int, ...]
    chosen: tuple[int, ...]
    inner: tuple[int, ...]
    leaves: list[Outside]
    seeds: list[fx.Node]
    grads: list[tuple[fx.Node, Geometry] | None]


def differentiate(
    attributes: Attributes, outputs: Sequence[Output]
) -> tuple[Gradients | None, dict[int, str]]:
    """The gradients of the outputs that still have a history, and the error for each that has not."""
    heap, recorder = attributes.heap, attributes.heap.recorder
    tensors = {
        n: x.traced
        for n, x in enumerate(outputs)
        if x.traced is not None and x.traced.requires_grad
    }
    if not tensors:
        return None, {}
    may_be_spent = attributes.ran_backward or any(root.changes for root in recorder.regions)
    attributes.after_the_step, before, spent = True, heap.effects(), dict[int, str]()

    def gradients(results: list[Tensor], leaves: list[Outside]) -> tuple[list[fx.Node], Any]:
        with recorder.attempt.aside():
            seeds = [recorder.given(_blank(recorder, x)) for x in results]
        with ExitStack() as hooks, torch.no_grad():
            for leaf in leaves:
                hooks.enter_context(without_gradient_hooks(leaf.tensor))
            sources, given = [leaf.tensor for leaf in leaves], [x for _, x in seeds]
            grads = torch.autograd.grad(results, sources, given, True, allow_unused=True)
        return [node for node, _ in seeds], grads

    for number, tensor in list(tensors.items()):
        leaves, _ = recorder.history_of([tensor])
        try:
            if not leaves:
                spent[number] = (
                    "This result depends on no tensor from outside the compiled function."
                )
            elif may_be_spent:
                gradients([tensor], leaves)
        except RuntimeError as error:
            if not any(text in str(error) for text in ("a second time", "inplace operation")):
                raise
            spent[number] = str(error)
    live = tuple(number for number in tensors if number not in spent)
    if not live:
        return None, spent
    results = [tensors[number] for number in live]
    chosen = recorder.attempt.history.differentiated
    if not chosen or max(chosen) >= len(live):
        scalars = tuple(n for n, x in enumerate(results) if x.dim() == 0)
        chosen = scalars or tuple(range(len(live)))
    leaves, passed = recorder.history_of(results)
    inner = tuple(n for n, x in enumerate(results) if (x.grad_fn, x.output_nr) in passed)
    seeds, grads = gradients([results[n] for n in chosen], leaves)
    if heap.effects() != before:
        recorder.attempt.refuse(
            "A hook or a custom backward has effects, or branches on values",
            "Put the backward pass inside the compiled function.",
        )
    with recorder.attempt.aside():
        laid_out = [
            None if grad is None else torch.empty_like(leaf.tensor).copy_(grad)
            for leaf, grad in zip(leaves, grads, strict=True)
        ]
        nodes = [
            None
            if x is None
            else (recorder.in_memory_order(recorder.traced(x).view_record), geometry(x))
            for x in laid_out
        ]
    return Gradients(live, chosen, inner, leaves, seeds, nodes), spent


def _blank(recorder: Any, like: Tensor) -> Tensor:
    with recorder.paused():
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


def backward_routine(
    gradients: Gradients, forward: set[fx.Node], unchanged: Sequence[fx.Node]
) -> tuple[Routine, list[fx.Node]]:
    """The routine, and what it takes from the nodes `forward`. `unchanged` are inputs that last."""
    results = [grad[0] for grad in gradients.grads if grad is not None]
    lasting = set(unchanged)

    def is_free(node: fx.Node) -> bool:
        target = node.target
        if isinstance(target, Constant) or target is torch.ops.aten.full.default:
            return True
        return (
            isinstance(target, Operator)
            and target.is_view
            and (
                node.args[0] in lasting
                or node.meta["val"].numel() >= node.all_input_nodes[0].meta["val"].numel()
            )
        )

    stop = {node for node in forward if not is_free(node)}
    stop |= {node for node in ancestors(results, stop) if node.op == "placeholder"}
    kept = sorted((ancestors(results, stop) & stop) - set(gradients.seeds))
    outputs = [(node, Role.OUTPUT) for node in results]
    return routine([*kept, *gradients.seeds], {}, outputs), kept
