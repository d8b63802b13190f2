"""What a program's memory holds."""

from collections import Counter
from math import prod
from operator import getitem
from typing import NamedTuple

from torch import fx

from abele.ir.graph import calls, tensors_of, value
from abele.ir.program import Program
from abele.ir.slots import Role, Slot

KINDS = WEIGHTS, OPTIMIZER, GRADIENTS, ACCUMULATORS, ACTIVATIONS, STREAMS, OTHER = (
    "Weights and buffers",
    "Optimizer state",
    "Gradients",
    "Gradient accumulators",
    "Activations",
    "Inputs and outputs",
    "Constants and counters",
)


class Block(NamedTuple):
    name: str
    kind: str
    bytes: int
    type: str = ""
    """The dtype and shape, for one replica and one micro-batch."""


def block(name: str, kind: str, slot: Slot, pieces: int = 1) -> Block:
    size, dtype = prod(slot.shape) * slot.dtype.itemsize, str(slot.dtype).removeprefix("torch.")
    return Block(name, kind, pieces * size, f"{dtype} {list(slot.shape)}")


def unnamed(slot: Slot, pieces: int = 1) -> Block:
    kind = ACTIVATIONS if slot.role is Role.SCRATCH else OTHER
    return block(f"({slot.role.name.lower()})", kind, slot, pieces)


def working_memory(program: Program, arena_bytes: int | None) -> Block:
    """`arena_bytes` is native code's, or None on replay."""
    if arena_bytes is not None:
        return Block("Native code's working memory", ACTIVATIONS, arena_bytes)
    peak = max((peak_bytes(segment.graph) for segment in program.segments), default=0)
    return Block("Values alive at once, estimated from the graph", ACTIVATIONS, peak)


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
