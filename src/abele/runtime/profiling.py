"""Describes a step for its profile."""

from abele.report import Span, Subject, memory
from abele.report.markup import some
from abele.report.memory import ACCUMULATORS, OPTIMIZER, OTHER, STREAMS, WEIGHTS, Block
from abele.step import Step
from abele.step.names import Kind

_BY_SLOT = {
    Kind.VARIABLE: WEIGHTS,
    Kind.COMMITTED: WEIGHTS,
    Kind.MOMENT: OPTIMIZER,
    Kind.HYPER: OPTIMIZER,
    Kind.ACCUMULATOR: ACCUMULATORS,
    Kind.INPUT: STREAMS,
    Kind.OUTPUT: STREAMS,
}


def subject_of(step: Step) -> Subject:
    layout, training = step.layout, step.optimizer is not None
    facts = [
        "Training" if training else "Inference",
        f"{some(layout.iterations, 'iteration')} a call",
        *[f"gradient accumulation {layout.accumulation}"] * training,
        some(layout.replicas, "replica"),
    ]
    captured = [Span("Capture", *step.captured)]
    return Subject(step.program, facts, captured, _blocks(step), "the program's own code")


def _blocks(step: Step) -> list[Block]:
    found, named = [], {index: name for name, index in step.index.items()}
    for index, slot in enumerate(step.program.slots):
        pieces = step.program.pieces(index, step.layout.iterations)
        if name := named.get(index):
            label = str(name.parts[0] if name.kind is Kind.VARIABLE else name)
            found.append(memory.block(label, _BY_SLOT.get(name.kind, OTHER), slot, pieces))
        else:
            found.append(memory.unnamed(slot, pieces))
    return found
