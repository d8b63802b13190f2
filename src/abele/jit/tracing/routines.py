"""Makes programs of the parts of a recorded graph."""

from collections.abc import Sequence

from torch import fx

from abele import ops
from abele.base import settings
from abele.ir.graph import Graph, add_input, add_node, ancestors, value
from abele.ir.program import Phase, Program
from abele.ir.slots import Role, Slot
from abele.jit.plan import Routine
from abele.passes.segments import Planner
from abele.passes.simplify import simplify


def routine(
    inputs: Sequence[fx.Node],
    updates: dict[fx.Node, fx.Node],
    outputs: Sequence[tuple[fx.Node, Role]],
    numbers: Sequence[fx.Node] = (),
    effects: Sequence[fx.Node] = (),
) -> Routine:
    """`inputs` may be any nodes. `updates` gives what some of them hold afterwards."""
    given, results = [*inputs, *numbers], [*updates.values(), *(node for node, _ in outputs)]
    graph, planner = Graph(), Planner()
    copies = {node: add_input(graph, value(node)) for node in given}
    for node in sorted(ancestors([*results, *effects], stop=copies.keys()) - copies.keys()):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    used = ancestors(results, set(given))
    for node in effects:
        if node.target is ops.guard and node not in used:  # Eager fails even if nothing follows.
            ok, message = node.args[1:]
            add_node(graph, ops.check, (copies[ok], message), {}, val=value(ok))  # type: ignore[index, arg-type]
    graph.output(tuple(copies[node] for node in results))
    simple = simplify(graph)
    settings.debug(settings.GRAPHS, simple)

    def slot(node: fx.Node, role: Role = Role.BORROWED) -> int:
        return planner.add(Slot("", tuple(value(node).shape), value(node).dtype, role))

    reads = {node: slot(node) for node in inputs}
    writes = [reads[node] for node in updates] + [slot(*output) for output in outputs]
    steps = planner.steps(simple, [*reads.values(), *map(slot, numbers)], writes)
    program = Program(tuple(planner.slots), tuple(planner.segments), (Phase(steps),))
    return Routine(program, planner.constants, len(inputs) + len(outputs), len(numbers))
