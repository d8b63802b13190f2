"""Runs torch functions on the native backend, many to one compilation."""

from typing import NamedTuple

import torch

from abele.backends import native
from abele.backends.native.tasks import Fallback
from abele.capture import trace
from abele.ir.frame import Frame
from abele.ir.graph import outputs, tensors_of, value
from abele.ir.program import Phase, Program
from abele.ir.slots import Place, Role, Slot
from abele.passes.segments import Planner


class Loaded(NamedTuple):
    executable: native.NativeExecutable
    frame: Frame
    source: native.Source


class Outcome(NamedTuple):
    results: list
    left_to_torch: list


def load(program, contents):
    """Build `program`. Slots that are not in `contents` start as a pattern of bytes."""
    frame = Frame(program.slots)
    for index, slot in enumerate(program.slots):
        stack = contents.get(index)
        if stack is None:
            stack = torch.empty(slot.shape, dtype=slot.dtype)
            stack.view(-1).view(torch.uint8).fill_(0x55)
        frame.bind(index, stack)
    source = native.generate(program)
    return Loaded(native.NativeExecutable(source, native.build(source), frame), frame, source)


def slot_like(tensor, role, steps=(0, 0, 0)):
    return Slot("", tuple(tensor.shape), tensor.dtype, role, steps)


def plan(cases, updates=False):
    """A program with a segment for each (function, arguments), and the contents of its inputs.

    With `updates`, the arguments are state, and a function's first results replace them.
    """
    planner, contents = Planner(), {}
    for function, arguments in cases:
        graph = trace(function, *arguments)
        role = Role.STATE if updates else Role.INPUT
        reads = [planner.add(slot_like(argument, role)) for argument in arguments]
        writes = list(reads) if updates else []
        for node in outputs(graph)[len(writes) :]:
            writes.append(planner.add(slot_like(value(node), Role.OUTPUT)))
        contents |= {
            index: x.detach().clone(memory_format=torch.contiguous_format)
            for index, x in zip(reads, arguments, strict=True)
        }
        planner.steps(graph, reads, writes)
    phase = Phase(tuple(range(len(cases))))
    program = Program(tuple(planner.slots), tuple(planner.segments), (phase,))
    return program, contents | planner.constants


def run(cases, updates=False):
    """The outcome of each (function, arguments)."""
    program, contents = plan(cases, updates)
    executable, frame, source = load(program, contents)
    outcomes = []
    for index, (segment, span) in enumerate(zip(program.segments, source.spans, strict=True)):
        executable.run_segment(index, Place(0, 0, 0))
        steps = source.steps[span.begin : span.end]
        left = [step.name for step in steps if isinstance(step.task, Fallback)]
        outcomes.append(Outcome([frame.stacks[slot] for slot in segment.writes], left))
    return outcomes


def with_gradients(function):
    """`function`, followed by the gradients of a fixed weighting of its results."""

    def both(*arguments):
        results = list(tensors_of(function(*arguments)))
        sources = [argument for argument in arguments if argument.requires_grad]
        roots = [result for result in results if result.requires_grad]
        if not roots:
            return results
        seeds = [(torch.arange(y.numel()) % 7 - 2).view(y.shape).to(y.dtype) / 4 for y in roots]
        gradients = torch.autograd.grad(roots, sources, seeds, allow_unused=True)
        return results + [gradient for gradient in gradients if gradient is not None]

    return both


def assert_matches_eager(results, function, arguments, slack=1):
    """Floats agree to a few roundings of the largest element, and all else exactly."""
    expected = [tensor.detach() for tensor in tensors_of(function(*arguments))]
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        tolerance = largest = 0
        if wanted.is_floating_point() and wanted.numel():
            tolerance = torch.finfo(wanted.dtype).eps * (32 if wanted.itemsize > 2 else 2) * slack
            largest = max(float(wanted.nan_to_num(0, 0, 0).abs().max()), 1)
        torch.testing.assert_close(
            result, wanted, rtol=0, atol=tolerance * largest, equal_nan=True, check_stride=False
        )
