"""Turns what a capture has seen into a plan."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from abele import ops
from abele.base import settings, torch_private
from abele.capture.shapes import geometry
from abele.ir.graph import calls, has_effect, value
from abele.ir.slots import Role
from abele.jit import places
from abele.jit.places import VALUES, Place
from abele.jit.plan import Backward, Loop, Plan, Reason, Refused, Routine
from abele.jit.script import listed
from abele.jit.tracing import naming
from abele.jit.tracing.backward import Group, backward_routine
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import is_value
from abele.jit.tracing.numbers import is_symbol
from abele.jit.tracing.placement import CPU
from abele.jit.tracing.results import Results
from abele.jit.tracing.routines import routine
from abele.report.memory import ACTIVATIONS, GRADIENTS, STREAMS

MODES = "grad mode, autocast, the number of threads or another of torch's modes"
_WORTH_REUSING = 1 << 15
"""The bytes from which finding that an old gradient is unused beats allocating a new one."""


def refused(heap: Heap, reason: Reason, by_error: bool) -> Refused:
    """What matches the calls that would meet the same refusal. The capture must be undone."""
    return Refused(*_matcher(heap, "()"), reason, by_error)


def _matcher(heap: Heap, result: str) -> tuple[Any, Any, Any, Any]:
    checks, recorder = heap.checks, heap.recorder
    examined = [outside for outside in recorder.outside.values() if outside.examined]
    for outside in recorder.outside.values():
        if not outside.examined:
            kind = checks.constant(type(outside.real))
            checks.require(f"type({outside.name}) is {kind}", outside.label)
    modes = torch_private.has_outer_modes if examined else torch_private.has_modes
    checks.require(f"{'' if torch_private.has_modes() else 'not '}{checks.call(modes)}", MODES)
    if examined:
        check = torch_private.tensors_check([outside.real for outside in examined])
        subject = "a tensor's shape, strides, type or requires_grad"
        checks.require(checks.call(check, *(outside.name for outside in examined)), subject)
    shapes = [(outside.label, geometry(outside.real)) for outside in examined]
    return checks.matcher(result), checks.labels, frozenset(recorder.assumptions), shapes


class Planner:
    """It is made when the step has returned `result`, while the recorder is still recording."""

    def __init__(self, heap: Heap, result: Any) -> None:
        self._heap, self._checks, self._result = heap, heap.checks, result
        self._recorder = recorder = heap.recorder
        self._results = results = Results(heap)
        self._lines = results.write(result)
        self._regions = list(recorder.regions.values())
        self._outputs = [recorder.in_memory_order(output.view) for output in results.outputs]
        self._updates = {
            region.placeholder: recorder.in_memory_order(region.root)
            for region in self._regions
            if region.root.changes
        }
        self._forward = set(recorder.tape.graph.nodes)
        self._effects = [
            node
            for node in calls(recorder.tape.graph)
            if has_effect(node) or node.target is ops.guard
        ]
        self.differentiable = {
            number: output.traced
            for number, output in enumerate(results.outputs)
            if output.traced is not None and output.traced.requires_grad
        }
        """The outputs that have a history."""

    def plan(self, groups: list[Group], spent: dict[int, str]) -> Plan:
        recorder, results = self._recorder, self._results
        self._regions = regions = list(recorder.regions.values())
        inputs = [region.placeholder for region in regions] + [node for node, _ in recorder.draws]
        numbers = [node for node, _ in self._heap.numbers.inputs]
        gpu = recorder.placement.gpu
        self._devices = [region.members[0].tensor.device for region in regions]
        self._devices += [CPU] * len(recorder.draws) + [x.device for x in results.outputs]
        reusable = {
            number: results.index(output.replaces)
            for number, output in enumerate(results.outputs)
            if output.replaces
            and not (groups or gpu)
            and value(self._outputs[number]).nbytes >= _WORTH_REUSING
        }
        lasting = {node: slot for slot, node in enumerate(inputs) if node not in self._updates}
        saved: dict[fx.Node, int] = {}
        first_saved = len(inputs) + len(self._outputs)
        backwards = tuple(self._backward(group, lasting, saved, first_saved) for group in groups)
        filled = [
            (node, Role.BORROWED if number in reusable else Role.OUTPUT)
            for number, node in enumerate([*self._outputs, *saved])
        ]
        layouts = [*(output.view.layout for output in results.outputs), *map(value, saved)]
        made = self._placed(
            routine(inputs, self._updates, filled, numbers, self._effects),
            [*map(self._device_of, range(first_saved + len(saved)))],
        )
        positions = self._positions() if groups else {}
        finish, find_places, labels = self._python(len(filled))
        self._check_overlaps()
        self._heap.check_distinct()
        recorder.restore()
        found = (
            listed(region.members[0].name for region in regions),
            listed(name for _, name in self._heap.numbers.inputs),
            listed(results.needed),
        )
        return Plan(
            *_matcher(self._heap, ", ".join(found)),
            routine=made,
            sizes=tuple(value(region.placeholder).nbytes for region in regions),
            written=tuple(region.placeholder in self._updates for region in regions),
            draws=tuple(draw for _, draw in recorder.draws),
            generators=tuple(generator for generator, _ in recorder.generators.values()),
            outputs=tuple(map(geometry, layouts)),
            reusable=tuple(reusable.items()),
            spent=tuple(spent.items()),
            finish=finish,
            places=find_places,
            place_labels=labels,
            backwards=backwards,
            positions=positions,
            autocast=tuple(
                (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
                for kind in {"cpu", (gpu or CPU).type}
            ),
            loop=None if groups or gpu or recorder.generators else self._loop(inputs, numbers),
            slot_names=self._slot_names(len(inputs), len(saved)) if settings.profile_dir() else [],
        )

    def _device_of(self, slot: int) -> torch.device:
        """What is saved for a backward pass, in the last slots, stays where it is computed."""
        known = slot < len(self._devices)
        return self._devices[slot] if known else self._recorder.placement.gpu or CPU

    def _placed(self, made: Routine, devices: list[torch.device]) -> Routine:
        if (gpu := self._recorder.placement.gpu) is None:
            return made
        if made.program.has_cuts:
            self._heap.attempt.refuse("A collective, a loop or a branch is used with a GPU")
        return made._replace(gpu=gpu, devices=tuple(devices))

    def _slot_names(self, first_output: int, saved: int) -> list[tuple[str, str]]:
        names = naming.tensor_names(self._heap)
        names += [("(random numbers)", ACTIVATIONS)] * (first_output - len(names))
        for output in self._results.outputs:
            names.append(("(gradient)", GRADIENTS) if output.replaces else ("(result)", STREAMS))
        return names + [("(kept for the backward pass)", ACTIVATIONS)] * saved

    def _backward(
        self, group: Group, lasting: dict[fx.Node, int], saved: dict[fx.Node, int], first: int
    ) -> Backward:
        """What it needs of the forward pass, and is not in `lasting`, is added to `saved`."""
        if any(not leaf.required_grad for leaf in group.leaves):
            self._heap.attempt.refuse(
                "requires_grad is set on a tensor whose gradient is left to the caller",
                "Set it before the call.",
            )
        made, kept = backward_routine(group, self._forward, set(lasting))
        slots = [
            lasting[x] if x in lasting else saved.setdefault(x, first + len(saved)) for x in kept
        ]
        return Backward(
            self._placed(made, [*map(self._device_of, slots), *group.devices]),
            tuple(group.outputs),
            group.chosen,
            tuple(self._results.index(leaf.name) for leaf in group.leaves),
            tuple(group.parents),
            tuple(slots),
            tuple(grad and grad[1] for grad in group.grads),
        )

    def _positions(self) -> dict[int, tuple[int, bool]]:
        tensors = places.tensors((self._result, [item for _, item in self._results.written]))
        with self._heap.attempt.aside():
            found = {id(torch_private.base(x)): (n, True) for n, x in enumerate(tensors)}
        found |= {id(x): (n, False) for n, x in enumerate(tensors)}
        return {n: found[id(x)] for n, x in self.differentiable.items() if id(x) in found}

    def _python(self, outputs: int) -> tuple[Any, Any, tuple[str, ...]]:
        checks, results = self._checks, self._results
        outside = self._recorder.outside.values()
        changed = [x.name for x in outside if x.version != torch_private.version(x.tensor)]
        written = [x for region in self._regions if region.root.changes for x in region.members]
        values = [
            checks.call(Place, checks.constant(VALUES), results.variable(x.name)) for x in written
        ]
        counting = checks.call(torch_private.count_changes, listed(map(results.variable, changed)))
        opening = [f"{listed(results.needed)} = variables"]
        lines = [*opening, f"{listed(f'o{number}' for number in range(outputs))} = outputs"]
        return (
            checks.function("variables, outputs", lines + [counting] * bool(changed) + self._lines),
            checks.function(
                "variables", [*opening, f"return [*{listed(results.places + values)}]"]
            ),
            (*(label for label, _ in results.written), *(x.label for x in written)),
        )

    def _check_overlaps(self) -> None:
        """Tensors that share a slot must lie in it as they do now."""
        for region in self._regions:
            first, *others = region.members
            if first.tensor.numel() and first.tensor.data_ptr() != region.begin:
                self._heap.attempt.refuse(f"{first.label} overlaps others in a changing way")
            for other in others:
                distance = other.tensor.data_ptr() - region.begin
                self._checks.require(
                    f"{other.name}.data_ptr() - {first.name}.data_ptr() == {distance}",
                    f"how {other.label} overlaps {first.label}",
                )

    def _loop(self, inputs: list[fx.Node], numbers: list[fx.Node]) -> Loop | None:
        outputs = self._results.outputs
        if not self._results.repeatable or any(len(x.members) > 1 for x in self._regions):
            return None
        by_tensor = {id(x.traced): n for n, x in enumerate(outputs) if x.traced is not None}
        kept: list[int] = []
        leaves: list[int | None] = []
        for leaf in torch_private.pytree.tree_leaves(self._result):
            source = leaf._args[0] if is_symbol(leaf) and leaf._function is Tensor.item else leaf
            if id(source) in by_tensor:
                leaves.append(len(kept))
                kept.append(by_tensor[id(source)])
            elif is_value(leaf):
                leaves.append(None)
            else:
                return None
        filled = [(self._outputs[number], Role.OUTPUT) for number in kept]
        made = partial(routine, inputs, self._updates, filled, numbers, self._effects)
        layouts = tuple(geometry(outputs[number].view.layout) for number in kept)
        return Loop(None if kept == list(range(len(outputs))) else made, layouts, tuple(leaves))
