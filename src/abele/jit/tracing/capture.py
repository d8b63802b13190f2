"""Runs a function under the watcher and the recorder, undoes all that it did, and plans a variant."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import format_exception
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from abele.base import settings, torch_private
from abele.base.signals import signals_deferred
from abele.capture.shapes import Geometry, geometry
from abele.ir.graph import calls, has_effect, value
from abele.ir.slots import Role
from abele.jit import places
from abele.jit.places import VALUES, Place
from abele.jit.plan import Backward, Loop, Plan
from abele.jit.script import listed
from abele.jit.tracing import memory, stack
from abele.jit.tracing.attempt import Attempt, History, Refusal
from abele.jit.tracing.attributes import Attributes
from abele.jit.tracing.backward import Gradients, backward_routine, differentiate
from abele.jit.tracing.calls import Calls
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.kinds import is_library, is_value
from abele.jit.tracing.numbers import Numbers, is_symbol
from abele.jit.tracing.recorder import StepRecorder
from abele.jit.tracing.results import Results
from abele.jit.tracing.routines import routine
from abele.jit.tracing.rules import VALUE_RULES
from abele.jit.tracing.watcher import Watcher
from abele.jit.wrappers import call_watched
from abele.rules.bags import BAGS
from abele.rules.bfloat16 import BFLOAT16
from abele.rules.guards import GUARDS
from abele.rules.half import HALF
from abele.rules.optimizers import FOREACH

_RULES = (FOREACH, VALUE_RULES, BAGS, GUARDS, BFLOAT16, HALF)
_MODES = "grad mode, autocast or another of torch's modes"
_MOST_ATTEMPTS = 8
_WORTH_REUSING = 1 << 15
"""The bytes from which finding that an old gradient is unused beats allocating a new one."""


class _Again(BaseException):
    """The capture has learned something that it needed to know from the start."""


def capture(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], history: History
) -> tuple[Plan, bool] | None:
    """The plan for calls like this one, and whether an exception in the step is why it is refused.

    There is none if a signal comes first.
    """
    shared: list[tuple[int, int]] = []
    collecting = gc.isenabled()
    gc.disable()  # A finalizer must not be taken for a part of the step.
    try:
        for _ in range(_MOST_ATTEMPTS):
            attempt = _Capture(history, shared)
            with signals_deferred() as attempt.attempt.signals:
                found = attempt.run(function, args, kwargs)
                interrupted = bool(attempt.attempt.signals)
            if found is not None or interrupted:
                return found
        return attempt.refused(Refusal("The function's state never settles", "", None)), False
    finally:
        attempt = None  # type: ignore[assignment]
        gc.collect(0)  # The capture's cycles hold the user's tensors.
        if collecting:
            gc.enable()


class _Capture:
    def __init__(self, history: History, shared: list[tuple[int, int]]) -> None:
        self.attempt, self.shared = Attempt(history), shared
        self.checks = self.attempt.checks
        self.recorder = StepRecorder(self.attempt, list(shared), *_RULES)
        self.numbers = Numbers(self.recorder)
        self.heap = Heap(self.numbers)
        self.attributes = Attributes(self.heap)
        self.calls = Calls(self.attributes)
        self.results = Results(self.heap, self.checks)

    def run(self, function: Any, args: Any, kwargs: Any) -> tuple[Plan, bool] | None:
        checks = self.checks
        if torch_private.has_modes():
            checks.require(checks.call(torch_private.has_modes), _MODES)
            cause = "A mode, a transform or anomaly detection is on around the function"
            return Plan(
                checks.matcher("()"),
                checks.labels,
                refusal=(f"{cause}. Call it outside that.", None),
            ), False
        checks.require(checks.call(torch_private.settings_check()), _MODES)
        if not stack.SUPPORTED:
            cure = "Use the ordinary 64-bit build of CPython 3.11 to 3.14."
            return self.refused(Refusal("This Python is not supported", cure, None)), False
        try:
            with self._undone():
                return self._plan(function, args, kwargs), False
        except _Again:
            return None
        except BaseException as error:
            if self._has_learned() or self.attempt.retry or self.attempt.signals:
                return None
            refusal = self.attempt.refusal or _refusal_for(error)
            return self.refused(refusal), self.attempt.refusal is None

    def refused(self, refusal: Refusal) -> Plan:
        self._check_tensors()
        assumed = frozenset(self.recorder.assumptions)
        return Plan(
            self.checks.matcher("()"), self.checks.labels, assumed, (str(refusal), refusal.line)
        )

    def _has_learned(self) -> bool:
        varying = self.attempt.history.varying
        new = self._changing - varying
        varying |= new
        return bool(new)

    _changing: frozenset[str] = frozenset()

    @contextmanager
    def _undone(self) -> Iterator[None]:
        recorder = self.recorder
        torch.clear_autocast_cache()
        with ExitStack() as undo:
            undo.callback(torch.clear_autocast_cache)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            undo.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            undo.enter_context(torch_private.autocast_kept())
            undo.callback(recorder.restore)
            undo.callback(self.heap.saved.restore)
            try:
                yield
            finally:
                self._changing = frozenset(self.heap.changing_numbers())

    def _plan(self, function: Any, args: Any, kwargs: Any) -> Plan:
        attempt, heap, recorder, results = self.attempt, self.heap, self.recorder, self.results
        recording, attempt.outermost = torch.is_grad_enabled(), sys._getframe()
        function = heap.meet(function, "function", "function")
        args, kwargs = self._arguments(args, kwargs)
        with (
            recorder.recording(),
            torch.set_grad_enabled(recording),
            Watcher(self.calls).watching(),
        ):
            unchanged = torch_private.settings_check()
            result = call_watched(function, *args, **kwargs)
            with attempt.aside():
                if not unchanged():
                    attempt.refuse("One of torch's settings is left changed")
                self._settle()
                results.add_writes()
                for call in heap.afterwards:
                    results.add_call(*call)
                returned = results.build(result)
                tensors = results.place_tensors()
                outputs = [recorder.in_memory_order(output.view) for output in results.outputs]
                regions = list(recorder.regions.values())
                updates = {
                    x.placeholder: recorder.in_memory_order(x.root)
                    for x in regions
                    if x.root.changes
                }
                forward = set(recorder.tape.graph.nodes)
            gradients, spent = differentiate(self.attributes, results.outputs)
        self._settle()
        plan = self._variant(forward, updates, outputs, gradients, result)
        plan.spent = tuple(spent.items())
        if results.repeatable and not (plan.draws or plan.generators or gradients):
            plan.loop = self._loop(plan, forward, updates, outputs, result)
        self._write_python(plan, tensors, returned)
        return plan

    def _arguments(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        checks, heap = self.checks, self.heap
        names = f"tuple(kwargs) == {checks.constant(tuple(kwargs))}" if kwargs else "not kwargs"
        checks.require(f"len(args) == {len(args)} and {names}", "which arguments are given")
        return (
            [heap.meet(item, f"args[{n}]", f"argument {n}") for n, item in enumerate(args)],
            {
                k: heap.meet(x, f"kwargs[{checks.constant(k)}]", f"argument {k}")
                for k, x in kwargs.items()
            },
        )

    def _settle(self) -> None:
        """Start again if numbers have turned out to change, or tensors to overlap."""
        if self.attempt.refusal:
            raise Refusal(*self.attempt.refusal.args)
        self._changing = frozenset(self.heap.changing_numbers())
        regions = self.recorder.regions.values()
        clashes = memory.clashes(
            (x.begin, x.begin + _bytes(x.placeholder), bool(x.root.changes)) for x in regions
        )
        self.shared[:0] = clashes
        if self._has_learned() or clashes:
            raise _Again

    def _variant(
        self,
        forward: set[fx.Node],
        updates: Any,
        outputs: list[fx.Node],
        gradients: Gradients | None,
        result: Any,
    ) -> Plan:
        recorder, results = self.recorder, self.results
        regions = list(recorder.regions.values())
        inputs = [region.placeholder for region in regions] + [node for node, _ in recorder.draws]
        plan = Plan(print, self.checks.labels, frozenset(recorder.assumptions))
        geometries = [geometry(output.view.layout) for output in results.outputs]
        reusable = {
            number: results.index(output.replaces)
            for number, output in enumerate(results.outputs)
            if output.replaces and _bytes(outputs[number]) >= _WORTH_REUSING and not gradients
        }
        filled = [
            (x, Role.BORROWED if n in reusable else Role.OUTPUT) for n, x in enumerate(outputs)
        ]
        if gradients is not None:
            lasting = [node for node in inputs if node not in updates]
            backward, kept = backward_routine(gradients, forward, lasting)
            slots = {node: inputs.index(node) for node in kept if node in lasting}
            for node in kept:
                if node not in slots:
                    slots[node] = len(inputs) + len(filled)
                    filled.append((node, Role.OUTPUT))
                    geometries.append(geometry(value(node)))
            found = [
                x
                for _, x in places.leaves((result, [x for _, x in results.written]), "", set())
                if isinstance(x, Tensor)
            ]
            numbers = {id(x): n for n, x in enumerate(found)}
            plan.backward = Backward(
                backward,
                gradients.live,
                gradients.chosen,
                tuple(results.index(leaf.name) for leaf in gradients.leaves),
                tuple(slots[node] for node in kept),
                tuple(grad and grad[1] for grad in gradients.grads),
                gradients.inner,
                tuple(numbers.get(id(results.outputs[n].stands_for)) for n in gradients.live),
                (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")),
            )
            if any(leaf.tensor.requires_grad != leaf.required_grad for leaf in gradients.leaves):
                self.attempt.refuse(
                    "requires_grad is set on a tensor whose gradient is left to the caller",
                    "Set it before the call.",
                )
        numbers_used = [node for node, _ in self.numbers.inputs]
        plan.routine = routine(inputs, updates, filled, numbers_used, self._effects(forward))
        plan.sizes = tuple(_bytes(region.placeholder) for region in regions)
        plan.written = tuple(region.placeholder in updates for region in regions)
        plan.draws = tuple(draw for _, draw in recorder.draws)
        plan.generators = tuple(generator for generator, _ in recorder.generators.values())
        plan.outputs, plan.reusable = tuple(geometries), tuple(reusable.items())
        return plan

    def _effects(self, forward: set[fx.Node]) -> list[fx.Node]:
        return [
            node for node in calls(self.recorder.tape.graph) if node in forward and has_effect(node)
        ]

    def _loop(
        self, plan: Plan, forward: set[fx.Node], updates: Any, outputs: list[fx.Node], result: Any
    ) -> Loop | None:
        regions = self.recorder.regions.values()
        numbers = {id(output.traced): n for n, output in enumerate(self.results.outputs)}
        kept: list[int] = []
        leaves: list[int | None] = []
        for leaf in pytree.tree_leaves(result):
            source = leaf._args[0] if is_symbol(leaf) and leaf._function is Tensor.item else leaf
            if id(source) in numbers and source is not None:
                leaves.append(len(kept))
                kept.append(numbers[id(source)])
            elif is_value(leaf):
                leaves.append(None)
            else:
                return None
        if any(len(region.members) > 1 for region in regions):
            return None
        made = None
        if kept != list(range(len(outputs))):
            filled = [(outputs[number], Role.OUTPUT) for number in kept]
            given = [node for node, _ in self.numbers.inputs]
            made = partial(
                routine,
                [x.placeholder for x in regions],
                updates,
                filled,
                given,
                self._effects(forward),
            )
        return Loop(made, tuple(plan.outputs[number] for number in kept), tuple(leaves))

    def _check_tensors(self) -> list[tuple[str, Geometry]]:
        """Check every tensor's shape and type at once. The capture must have been undone."""
        examined = [x for x in self.recorder.outside.values() if x.examined]
        modes = torch_private.has_outer_modes if examined else torch_private.has_modes
        self.checks.require(f"not {self.checks.call(modes)}", _MODES)
        if examined:
            check = torch_private.tensors_check([outside.real for outside in examined])
            self.checks.require(
                self.checks.call(check, *(x.name for x in examined)),
                "a tensor's shape, strides, type or requires_grad",
            )
        return [(outside.label, geometry(outside.real)) for outside in examined]

    def _write_python(self, plan: Plan, tensors: list[str], returned: str) -> None:
        checks, results, recorder = self.checks, self.results, self.recorder
        changed = [
            x for x in recorder.outside.values() if x.version != torch_private.version(x.tensor)
        ]
        written = [
            member for x in recorder.regions.values() if x.root.changes for member in x.members
        ]
        values = [
            checks.call(Place, checks.constant(VALUES), results.variable(x.name)) for x in written
        ]
        bumps = listed(results.variable(x.name) for x in changed)
        self.heap.check_distinct()
        recorder.restore()
        plan.shapes = self._check_tensors()
        for region in recorder.regions.values():
            first, *others = region.members
            if first.tensor.data_ptr() != region.begin and first.tensor.numel():
                self.attempt.refuse(f"{first.label} overlaps other tensors in a changing way")
            for other in others:
                distance = other.tensor.data_ptr() - region.begin
                checks.require(
                    f"{other.name}.data_ptr() - {first.name}.data_ptr() == {distance}",
                    f"how {other.label} overlaps {first.label}",
                )
        variables = listed(results.needed)
        unpack = [f"{variables} = variables"] if results.needed else []
        named = listed(f"o{number}" for number in range(len(plan.outputs)))
        lines = unpack + [f"{named} = outputs"] * bool(plan.outputs)
        lines += [checks.call(torch_private.count_changes, bumps)] * bool(changed)
        plan.finish = checks.function(
            "variables, outputs", [*lines, *tensors, *results.lines, f"return {returned}"]
        )
        plan.places = checks.function(
            "variables", [*unpack, f"return [{', '.join([*results.places, *values])}]"]
        )
        plan.stores = len(results.places)
        plan.place_labels = (*(label for label, _ in results.written), *(x.label for x in written))
        firsts = listed(region.members[0].name for region in recorder.regions.values())
        numbers = listed(name for _, name in self.numbers.inputs)
        plan.match = checks.matcher(f"{firsts}, {numbers}, {variables}")


def _bytes(node: fx.Node) -> int:
    size: int = value(node).numel() * value(node).element_size()
    return size


def _refusal_for(error: BaseException) -> Refusal:
    line, traceback = None, error.__traceback__
    while traceback is not None:
        module = str(traceback.tb_frame.f_globals.get("__name__"))
        if not module.startswith("abele.") and not is_library(module):
            line = traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        traceback = traceback.tb_next
    if settings.debugging(settings.TIMINGS):
        settings.debug(settings.TIMINGS, "".join(format_exception(error)))
    text = str(error).strip().partition("\n")[0]
    return Refusal(
        f"Capture fails with {type(error).__name__} ({text})",
        "Move that out of the function.",
        line,
    )
