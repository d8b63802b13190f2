"""Rewrites a segment for a GPU, where nothing may wait for the host.

A guard cannot raise there. It sets a fault number instead, which stays set and stops every later
write to state, and the host looks at it when it next synchronises.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abele import ops
from abele.backends.gpu import attention, halves
from abele.base import torch_private
from abele.base.torch_private import Operator
from abele.capture import rewrite
from abele.ir.graph import (
    Opaque,
    add_input,
    add_node,
    calls,
    has_effect,
    inputs,
    map_tensors,
    outputs,
    stand_in,
    value,
)
from abele.ir.program import Segment
from abele.ir.slots import Role, Slot
from abele.ops import recurrent

aten = torch.ops.aten

FAULT = -1
"""The slot number that stands for the fault number, which is 0 or counts from 1 in the messages."""

_FALLIBLE = (ops.guard, ops.check)
_ON_ANY_DEVICE = (
    ops.strided,
    ops.strided_scatter,
    recurrent.recurrent,
    recurrent.recurrent_backward,
    attention.fused_attention,
    attention.fused_attention_backward,
)


class OnHost(Opaque):
    """Runs a target that may know only the CPU, such as a custom op, on copies of its arguments."""

    def __init__(self, target: Any, device: torch.device) -> None:
        super().__init__("on_host")
        self._target, self._device = target, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
        return map_tensors(lambda x: x.to(self._device), self._target(*args, **kwargs))


def lower(
    segments: Sequence[Segment], slots: Sequence[Slot], device: torch.device
) -> tuple[list[Segment], list[str]]:
    """The segments for `device`, and the message of each fault number."""
    guarded = any(node.target in _FALLIBLE for part in segments for node in calls(part.graph))
    messages: list[str] = []
    lowered = []
    for segment in segments:
        graph = rewrite(halves.narrowed(segment.graph), halves.IN_FLOAT32)
        segment = Segment(graph, segment.reads, segment.writes)
        if guarded:
            segment = _with_fault_number(segment, slots, messages)
        _place(segment.graph, device)
        lowered.append(segment)
    return lowered, messages


def _with_fault_number(segment: Segment, slots: Sequence[Slot], messages: list[str]) -> Segment:
    graph, number, flag = segment.graph, stand_in((), torch.int32), stand_in((), torch.bool)
    held = dict(zip(segment.reads, inputs(graph), strict=True))

    def read(slot: int, like: Tensor) -> fx.Node:
        if slot not in held:
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                held[slot] = add_input(graph, like)
        return held[slot]

    def add(target: Any, like: Tensor, *args: Any) -> fx.Node:
        with graph.inserting_before(graph.output_node()):
            return add_node(graph, target, args, {}, val=like)

    fault = before = read(FAULT, number)
    for node in [node for node in calls(graph) if node.target in _FALLIBLE]:
        safe, (ok, message) = node.args[0], node.args[-2:]
        messages.append(str(message))
        failed = add(aten.logical_not.default, flag, add(aten.all.default, flag, ok))
        first = add(aten.logical_and.default, flag, failed, add(aten.eq.Scalar, flag, fault, 0))
        fault = add(aten.masked_fill.Scalar, number, fault, first, len(messages))
        assert isinstance(safe, fx.Node)
        node.replace_all_uses_with(safe)
        graph.erase_node(node)
    sound = add(aten.eq.Scalar, flag, fault, 0)
    results = {
        slot: add(aten.where.self, value(new), sound, new, read(slot, value(new)))
        if slots[slot].role in (Role.STATE, Role.BORROWED)
        else new
        for slot, new in zip(segment.writes, outputs(graph), strict=True)
    }
    if fault is not before:
        results[FAULT] = fault
    graph.output_node().args = (tuple(results.values()),)
    return Segment(graph, tuple(held), tuple(results))


def _place(graph: fx.Graph, device: torch.device) -> None:
    for node in calls(graph):
        target = node.target
        if isinstance(target, Operator) and target.namespace == "aten" and not has_effect(node):
            if any(item.name == "device" for item in torch_private.schema(target).arguments):
                node.update_kwarg("device", device)
        elif isinstance(target, Operator | Opaque) and target not in _ON_ANY_DEVICE:
            node.target = OnHost(target, device)
