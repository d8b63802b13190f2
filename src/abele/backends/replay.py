"""Runs a segment's graph operator by operator. It starts at once and needs no compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abele import torch_private
from abele.graph import calls, inputs, needs_contiguous, outputs, value
from abele.program import Place, Program, Segment
from abele.runtime.frame import Frame
from abele.torch_private import Operator

aten = torch.ops.aten

_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for names, overload in (
        ("add sub mul div lerp bitwise_and bitwise_xor", "Tensor"),
        ("mul div bitwise_and", "Scalar"),
        ("addcmul relu sqrt neg exp", "default"),
    )
    for name in names.split()
}
_FRESH = {*_IN_PLACE, aten.mm.default, aten.addmm.default, aten.bmm.default}


class Replay:
    def __init__(self, program: Program, frame: Frame) -> None:
        self._frame = frame
        self._segments = program.segments
        self._functions = [_Writer(segment).function() for segment in program.segments]

    def run_segment(self, index: int, place: Place) -> None:
        segment, piece = self._segments[index], self._frame.piece
        results = self._functions[index](*[piece(slot, place) for slot in segment.reads])
        if results:
            torch_private.copy_each([piece(slot, place) for slot in segment.writes], results)


class _Writer:
    """Writes a graph as a Python function. Operators and literals are passed in, never printed."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._globals: dict[str, Any] = {}
        self._names = {node: f"v{number}" for number, node in enumerate(segment.graph.nodes)}

    def function(self) -> Callable[..., Sequence[Tensor]]:
        graph = self._segment.graph
        last_user = {source: node for node in graph.nodes for source in node.all_input_nodes}
        lines = []
        for node in calls(graph):
            lines.append(f"{self._names[node]} = {self._call(node)}")
            dead = [source for source in node.all_input_nodes if last_user[source] is node]
            lines += [f"del {self._names[source]}" for source in dead]
        results = [
            self._names[node] + (".clone()" if self._may_be_overwritten(node) else "")
            for node in outputs(graph)
        ]
        lines.append(f"return [{', '.join(results)}]")
        parameters = ", ".join(self._names[node] for node in inputs(graph))
        exec(f"def segment({parameters}):\n " + "\n ".join(lines), self._globals)
        function: Callable[..., Sequence[Tensor]] = self._globals.pop("segment")
        return function

    def _call(self, node: fx.Node) -> str:
        suffix = ".contiguous()" if needs_contiguous(node.target) else ""
        arguments = [self._argument(item, suffix) for item in node.args]
        arguments += [f"{key}={self._argument(item, suffix)}" for key, item in node.kwargs.items()]
        target = _IN_PLACE[node.target] if _can_overwrite_first(node) else node.target
        return f"{self._global(torch_private.fast_callable(target))}({', '.join(arguments)})"

    def _argument(self, item: Any, suffix: str) -> str:
        if isinstance(item, fx.Node):
            return self._names[item] + suffix
        if isinstance(item, list | tuple):
            return f"[{', '.join(self._argument(part, suffix) for part in item)}]"
        return self._global(item)

    def _global(self, item: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = item
        return name

    def _may_be_overwritten(self, node: fx.Node) -> bool:
        """Whether `node` can be a view of a slot that the segment writes."""
        while isinstance(node.target, Operator) and node.target.is_view:
            node = node.all_input_nodes[0]
        if node.op != "placeholder":
            return False
        segment = self._segment
        return segment.reads[inputs(segment.graph).index(node)] in segment.writes


def _can_overwrite_first(node: fx.Node) -> bool:
    first = node.args[0] if node.target in _IN_PLACE else None
    return (
        isinstance(first, fx.Node)
        and first.target in _FRESH
        and len(first.users) == 1
        and value(first) is value(node)
    )
