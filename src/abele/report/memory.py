"""What a session's memory holds."""

from collections import Counter
from math import prod
from operator import getitem
from typing import NamedTuple

from torch import fx

from abele.ir.frame import Frame
from abele.ir.graph import calls, tensors_of, value
from abele.ir.slots import Role
from abele.step import Step
from abele.step.names import Kind

KINDS = WEIGHTS, OPTIMIZER, ACCUMULATORS, ACTIVATIONS, STREAMS, OTHER = (
    "Weights and buffers",
    "Optimizer state",
    "Gradient accumulators",
    "Activations",
    "Inputs and outputs",
    "Constants and counters",
)
_BY_SLOT = {
    Kind.VARIABLE: WEIGHTS,
    Kind.COMMITTED: WEIGHTS,
    Kind.MOMENT: OPTIMIZER,
    Kind.HYPER: OPTIMIZER,
    Kind.ACCUMULATOR: ACCUMULATORS,
    Kind.INPUT: STREAMS,
    Kind.OUTPUT: STREAMS,
}


class Block(NamedTuple):
    name: str
    kind: str
    bytes: int
    type: str = ""
    """The dtype and shape, for one replica and one micro-batch."""


def blocks(step: Step, frame: Frame, arena_bytes: int | None) -> list[Block]:
    """Everything in memory during a call. `arena_bytes` is native code's, or None on replay."""
    found, named = [], {index: name for name, index in step.index.items()}
    for index, (slot, stack) in enumerate(zip(frame.slots, frame.stacks, strict=True)):
        if name := named.get(index):
            kind = _BY_SLOT.get(name.kind, OTHER)
            label = str(name.parts[0] if name.kind is Kind.VARIABLE else name)
        else:
            kind = ACTIVATIONS if slot.role is Role.SCRATCH else OTHER
            label = f"({slot.role.name.lower()})"
        size = _stream_bytes(step, index) if kind == STREAMS else stack.nbytes
        dtype = str(slot.dtype).removeprefix("torch.")
        found.append(Block(label, kind, size, f"{dtype} {list(slot.shape)}"))
    if arena_bytes is not None:
        return [*found, Block("Native code's working memory", ACTIVATIONS, arena_bytes)]
    peak = max((peak_bytes(segment.graph) for segment in step.program.segments), default=0)
    return [*found, Block("Values alive at once, estimated from the graph", ACTIVATIONS, peak)]


def peak_bytes(graph: fx.Graph) -> int:
    """The most that the results of nodes take at once, if each is freed after its last use."""
    owner: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        shares = getattr(node.target, "is_view", False) or node.target is getitem
        owner[node] = owner[node.all_input_nodes[0]] if shares else node
        last_use |= {owner[each]: node for each in (node, *node.all_input_nodes)}
    sizes = {
        node: sum(tensor.nbytes for tensor in tensors_of(value(node)))
        for node in calls(graph)
        if owner[node] is node
    }
    freed: Counter[fx.Node] = Counter()
    for node, size in sizes.items():
        freed[last_use[node]] += size
    alive = peak = 0
    for node in graph.nodes:
        alive += sizes.get(node, 0)
        peak = max(peak, alive)
        alive -= freed[node]
    return peak


def _stream_bytes(step: Step, index: int) -> int:
    slot, pieces = step.program.slots[index], step.program.pieces(index, step.layout.iterations)
    return pieces * prod(slot.shape) * slot.dtype.itemsize
