"""Runs a segment's graph operator by operator. It starts at once and needs no compiler."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele.backends import Executable, Timing
from abele.base import torch_private
from abele.base.torch_private import Operator
from abele.ir.frame import Frame
from abele.ir.graph import calls, inputs, needs_contiguous, outputs, value
from abele.ir.program import Program, Segment
from abele.ir.slots import Place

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


class Replay(Executable):
    def __init__(self, program: Program, frame: Frame) -> None:
        self._frame = frame
        self._segments = program.segments
        self._functions = list(map(as_function, program.segments))
        self._stopwatch = _Stopwatch()

    def run_segment(self, index: int, place: Place) -> None:
        self.run_together(index, (place,))

    def run_together(self, index: int, places: Sequence[Place]) -> None:
        """Run a segment at places that share nothing that it writes: at all of them, or at none."""
        segment, piece = self._segments[index], self._frame.piece
        targets: list[Tensor] = []
        results: list[Tensor] = []
        for place in places:
            results += self._functions[index](*[piece(slot, place) for slot in segment.reads])
            targets += [piece(slot, place) for slot in segment.writes]
        if results:
            torch_private.copy_each(targets, results)

    def set_profiling(self, enabled: bool) -> None:
        """Start timing each operator from zero, or stop."""
        if enabled:
            self._stopwatch = _Stopwatch()
        stopwatch = self._stopwatch if enabled else None
        self._functions = [_Writer(segment, stopwatch).function() for segment in self._segments]

    def profile(self) -> list[Timing]:
        """Each operator that ran while profiling was on, in the program's order."""
        return self._stopwatch.timings()


def as_function(segment: Segment) -> Callable[..., Sequence[Tensor]]:
    """A function from what `segment` reads to what it writes."""
    return _Writer(segment).function()


class _Stopwatch:
    def __init__(self) -> None:
        self._nanoseconds: Counter[fx.Node] = Counter()
        self._calls: Counter[fx.Node] = Counter()

    def stop(self, node: fx.Node, start: int) -> None:
        self._nanoseconds[node] += time.perf_counter_ns() - start
        self._calls[node] += 1

    def timings(self) -> list[Timing]:
        return [
            Timing(_name(node.target), node.meta.get("scope", ""), spent / 1e9, self._calls[node])
            for node, spent in self._nanoseconds.items()
        ]


def _name(target: Any) -> str:
    return torch_private.operator_name(target) if isinstance(target, Operator) else target.__name__


class _Writer:
    """Writes a graph as a Python function. Operators and literals are passed in, never printed."""

    def __init__(self, segment: Segment, stopwatch: _Stopwatch | None = None) -> None:
        self._segment, self._stopwatch = segment, stopwatch
        self._globals: dict[str, Any] = {}
        self._names = {node: f"v{number}" for number, node in enumerate(segment.graph.nodes)}

    def function(self) -> Callable[..., Sequence[Tensor]]:
        graph = self._segment.graph
        last_user = {source: node for node in graph.nodes for source in node.all_input_nodes}
        lines = []
        for node in calls(graph):
            lines += self._timed(node, f"{self._names[node]} = {self._call(node)}")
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

    def _timed(self, node: fx.Node, line: str) -> list[str]:
        if self._stopwatch is None or node.target is getitem:
            return [line]
        clock, stop, key = map(self._global, (time.perf_counter_ns, self._stopwatch.stop, node))
        return [f"start = {clock}()", line, f"{stop}({key}, start)"]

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
