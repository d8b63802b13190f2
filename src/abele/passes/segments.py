"""Cuts graphs into segments wherever the runtime must act, and gives every value a slot."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele.base.torch_private import Operator
from abele.ir.frame import Frame
from abele.ir.graph import Constant, Graph, Opaque, add_input, calls, inputs, outputs, value
from abele.ir.program import Cut, Segment, Steps
from abele.ir.slots import Place, Role, Slot

PER_REPLICA = (0, 0, 1)


class CutTarget(Opaque):
    """A node that the runtime runs between segments. It takes tensors and returns a list."""

    def plan(self, planner: "Planner", reads: Sequence[int], writes: Sequence[int]) -> Cut:
        """The cut that computes the slots `writes` from the slots `reads`."""
        raise NotImplementedError


class Exchange(CutTarget):
    """A cut that is a Python function of every replica's tensors."""

    on_host = True
    """Whether it needs its arguments on the CPU."""

    def exchange(self, values: list[list[Tensor]], places: Sequence[Place]) -> list[list[Tensor]]:
        """The results for each of `places`, given its arguments, which must not be changed."""
        raise NotImplementedError

    def plan(self, planner: "Planner", reads: Sequence[int], writes: Sequence[int]) -> Cut:
        def run(frame: Frame, places: Sequence[Place], _: Any) -> None:
            values = [[frame.piece(slot, place) for slot in reads] for place in places]
            if self.on_host:
                values = [[tensor.cpu() for tensor in own] for own in values]
            for place, results in zip(places, self.exchange(values, places), strict=True):
                for slot, result in zip(writes, results, strict=True):
                    frame.piece(slot, place).copy_(result)

        return Cut(self.__name__, run)


class Planner:
    """Collects the slots and segments of a program."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.segments: list[Segment] = []
        self.constants: dict[int, Tensor] = {}

    def add(self, slot: Slot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1

    def scratch(self, like: Tensor) -> int:
        return self.add(Slot("", tuple(like.shape), like.dtype, Role.SCRATCH, PER_REPLICA))

    def constant(self, tensor: Tensor) -> int:
        for index, known in self.constants.items():
            if known is tensor:
                return index
        index = self.add(Slot("", tuple(tensor.shape), tensor.dtype, Role.STATE))
        self.constants[index] = tensor
        return index

    def steps(self, graph: fx.Graph, reads: Sequence[int], writes: Sequence[int]) -> Steps:
        """Plan `graph` on these slots. Only its last segment writes to any of `writes`."""
        homes = dict(zip(inputs(graph), reads, strict=True))
        runs: list[list[fx.Node]] = [[]]
        run_of: dict[fx.Node, list[fx.Node]] = {}
        cuts: list[fx.Node] = []
        for node in calls(graph):
            if isinstance(node.target, Constant):
                homes[node] = self.constant(node.target.tensor)
            elif isinstance(node.target, CutTarget):
                cuts.append(node)
                runs.append([])
            elif node.target is not getitem:
                run_of.setdefault(node, runs[-1]).append(node)
            elif (whole := node.all_input_nodes[0]) in run_of:
                # A slot holds one tensor, so several results are taken apart where they are made.
                run_of.setdefault(node, run_of[whole]).append(node)
        planned = [self._plan_cut(cut, homes) for cut in cuts]
        stores = self._carried(runs, cuts, outputs(graph), homes)
        stores[-1] += zip(outputs(graph), writes, strict=True)
        steps: list[int | Cut] = []
        for number, (run, stored) in enumerate(zip(runs, stores, strict=True)):
            if run or stored:
                steps.append(self._segment(run, stored, homes))
            if number < len(cuts):
                steps.append(planned[number]())
        return tuple(steps)

    def _plan_cut(self, node: fx.Node, homes: dict[fx.Node, int]) -> Callable[[], Cut]:
        """Give slots to the results of a cut. It is planned later, when its arguments have them."""
        target: Any = node.target
        writes = [self.scratch(like) for like in value(node)]
        for user in node.users:
            position: Any = user.args[1]
            homes[user] = writes[position]
        arguments: Any = node.args
        return lambda: target.plan(self, [homes[argument] for argument in arguments], writes)

    def _carried(
        self,
        runs: list[list[fx.Node]],
        cuts: list[fx.Node],
        results: list[fx.Node],
        homes: dict[fx.Node, int],
    ) -> list[list[tuple[fx.Node, int]]]:
        """Give a slot to each value that outlives its run, and list what each run must store."""
        run_of = {node: number for number, run in enumerate(runs) for node in run}
        stores: list[list[tuple[fx.Node, int]]] = [[] for _ in runs]

        def carry(node: fx.Node) -> None:
            if node not in homes:
                homes[node] = self.scratch(value(node))
                stores[run_of[node]].append((node, homes[node]))

        def need(node: fx.Node, number: int) -> None:
            if node in homes or run_of[node] == number:
                return
            if not _is_free(node):
                carry(node)
                return
            for source in node.all_input_nodes:
                need(source, number)

        for cut in cuts:
            for source in cut.all_input_nodes:
                carry(source)
        for node, number in run_of.items():
            for source in node.all_input_nodes:
                need(source, number)
        for node in results:
            need(node, len(runs) - 1)
        return stores

    def _segment(
        self, run: list[fx.Node], stores: list[tuple[fx.Node, int]], homes: dict[fx.Node, int]
    ) -> int:
        graph = Graph()
        copies: dict[fx.Node, fx.Node] = {}
        placeholders: dict[int, fx.Node] = {}

        def copy(node: fx.Node) -> fx.Node:
            if node in copies:
                return copies[node]
            if node not in homes:
                copies[node] = graph.node_copy(node, copy)
                return copies[node]
            if homes[node] not in placeholders:
                with graph.inserting_before(next(iter(graph.nodes), None)):
                    placeholders[homes[node]] = add_input(graph, value(node))
            return placeholders[homes[node]]

        for node in run:
            copies[node] = graph.node_copy(node, copy)
        graph.output(tuple(copy(node) for node, _ in stores))
        reads = tuple(reversed(placeholders))
        self.segments.append(Segment(graph, reads, tuple(slot for _, slot in stores)))
        return len(self.segments) - 1


def _is_free(node: fx.Node) -> bool:
    """Whether a later segment should compute `node` again rather than be handed it."""
    target = node.target
    return target is torch.ops.aten.full.default or (
        isinstance(target, Operator) and target.is_view
    )
