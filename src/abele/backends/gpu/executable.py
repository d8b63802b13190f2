"""A program on a CUDA device. Without cuts, a whole iteration is one launch of a CUDA graph."""

import copy
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from abele.backends import Executable, Timing
from abele.backends.gpu.lowering import FAULT, OnHost, lower
from abele.backends.replay import as_function
from abele.base import settings, torch_private
from abele.base.signals import signals_deferred
from abele.errors import Fault
from abele.ir.frame import Frame
from abele.ir.graph import calls, inputs, outputs, value
from abele.ir.program import Program, Segment
from abele.ir.slots import Place, Role

logger = logging.getLogger("abele")

_SLICE = 0.1
"""The seconds of work that are queued before the host looks for faults and signals."""
_WARM_UP = 2
"""Iterations that run before a graph is recorded, so that every library has set itself up."""

_Launch = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


class GpuExecutable(Executable):
    """Runs `program` on a frame whose stacks stay where they are, with Inductor if `fused`.

    If `looping`, it runs the iterations of a program without cuts by itself.
    """

    def __init__(self, program: Program, frame: Frame, fused: bool, looping: bool) -> None:
        self.fused = fused
        self._program, self._frame = program, frame
        self._segments, self._messages = lower(program.segments, program.slots, frame.device)
        self._runners = [
            _fused(part, frame.device) if fused and not _needs_host(part) else _replayed(part)
            for part in self._segments
        ]
        self._fault = torch.zeros((), dtype=torch.int32, device=frame.device)
        self._counter = torch.zeros(1, dtype=torch.int64, device=frame.device)
        self._streamed = [i for i, slot in enumerate(program.slots) if slot.steps[0]]
        self._window = self._one_iteration() if looping and not program.has_cuts else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._recordable = not any(map(_needs_host, self._segments))
        self._runs = 0
        self._chunk = 1

    def run_segment(self, index: int, place: Place) -> None:
        with torch.cuda.device(self._frame.device):
            self._run(self._frame, index, place)
            if FAULT in self._segments[index].writes:
                self._raise_any_fault()

    def run_iterations(self, stop: int) -> bool:
        """Run iterations from `frame.finished` towards `stop`, for about a tenth of a second."""
        if self._window is None:
            return False
        finished = self._frame.finished
        count = min(self._chunk, stop - finished.item())
        with signals_deferred(), torch.cuda.device(self._frame.device):
            if self._recordable and self._graph is None and self._runs >= _WARM_UP:
                self._record()
            start = time.perf_counter()
            self._counter.fill_(finished.item())
            for _ in range(count):
                self._iteration() if self._graph is None else self._graph.replay()
            self._raise_any_fault()
        finished[0] += count
        self._runs += count
        if self._runs > _WARM_UP:
            self._chunk = max(1, int(_SLICE * count / (time.perf_counter() - start)))
        return True

    def rebind(self) -> None:
        """Go on after some of the frame's slots have been bound to other stacks."""
        if self._window is not None:
            self._window, self._graph, self._runs = self._one_iteration(), None, 0

    def set_profiling(self, enabled: bool) -> None:
        """Kernels on a GPU are not timed one by one: torch.profiler does that."""

    def profile(self) -> list[Timing]:
        return []

    def _one_iteration(self) -> Frame:
        """A frame with the same state, whose streams hold just the running iteration."""
        slots = self._program.slots
        window = Frame([dataclasses.replace(s, steps=(0, *s.steps[1:])) for s in slots])
        for index, (slot, stack) in enumerate(zip(slots, self._frame.stacks, strict=True)):
            size = slot.steps[0] * prod(slot.shape)
            window.bind(index, stack.new_zeros(size) if slot.steps[0] else stack)
        return window

    def _iteration(self) -> None:
        window = self._window
        assert window is not None
        rows = [
            (self._program.slots[i].role, row, self._frame.stacks[i].view(-1, row.shape[1]))
            for i in self._streamed
            if (row := window.stacks[i].view(1, -1)).numel()
        ]
        for role, row, stack in rows:
            if role is Role.INPUT:
                torch.index_select(stack, 0, self._counter, out=row)
        for phase in self._program.phases:
            for micro_batch in range(phase.micro_batches):
                for index in (step for step in phase.steps if isinstance(step, int)):
                    for replica in range(phase.replicas):
                        self._run(window, index, Place(0, micro_batch, replica))
        for role, row, stack in rows:
            if role is Role.OUTPUT:
                stack.index_copy_(0, self._counter, row)
        self._counter += 1

    def _run(self, frame: Frame, index: int, place: Place) -> None:
        segment = self._segments[index]
        reads, writes = (
            [self._fault if slot == FAULT else frame.piece(slot, place) for slot in side]
            for side in (segment.reads, segment.writes)
        )
        self._runners[index](reads, writes)

    def _record(self) -> None:
        graph = torch.cuda.CUDAGraph()
        stream, side = torch.cuda.current_stream(), _capture_stream(self._frame.device)
        try:
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                self._iteration()
        except RuntimeError as error:
            torch.cuda.set_stream(stream)
            self._recordable = False
            logger.info("Running without a CUDA graph, since an operator needs the host: %s", error)
        else:
            self._graph = graph

    def _raise_any_fault(self) -> None:
        if number := int(self._fault):
            self._fault.zero_()
            raise Fault(self._messages[number - 1])


@cache
def _capture_stream(device: torch.device) -> Any:
    """Torch's own is one for the whole process, on whichever GPU recorded a graph first."""
    return torch.cuda.Stream(device)


def _needs_host(segment: Segment) -> bool:
    return any(isinstance(node.target, OnHost) for node in calls(segment.graph))


def _replayed(segment: Segment) -> _Launch:
    function = as_function(segment)

    def run(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        if results := function(*reads):
            torch_private.copy_each(writes, results)

    return run


def _fused(segment: Segment, device: torch.device) -> _Launch:
    """Compile with the state updated in place, so that no kernel is spent on storing it."""
    graph = copy.deepcopy(segment.graph)
    held = dict(zip(segment.reads, inputs(graph), strict=True))
    with graph.inserting_before(graph.output_node()):
        fresh = [graph.call_function(torch.ops.aten.clone.default, (x,)) for x in outputs(graph)]
        for slot, node in zip(segment.writes, fresh, strict=True):
            if slot in held:
                graph.call_function(torch.ops.aten.copy_.default, (held[slot], node))
    returned = [place for place, slot in enumerate(segment.writes) if slot not in held]
    graph.output_node().args = (tuple(fresh[place] for place in returned),)
    examples = [torch.empty_like(value(node), device=device) for node in held.values()]
    for node in graph.nodes:
        node.meta = {}
    with torch.no_grad(), torch_private.inductor_cache_in(settings.cache_dir() / "inductor"):
        function = torch_private.compile_with_inductor(fx.GraphModule({}, graph), examples)

    def run(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        with torch.no_grad():
            results = function(*reads)
        for place, result in zip(returned, results, strict=True):
            writes[place].copy_(result)

    return run
