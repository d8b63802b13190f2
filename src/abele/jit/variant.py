"""One captured way through a function, ready to run on the tensors of any call that matches it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from inspect import getargvalues
from itertools import starmap
from math import prod
from operator import call, itemgetter
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from abele.base import settings, torch_private
from abele.capture.shapes import Geometry
from abele.jit import twister
from abele.jit.executor import Executor, Workspace
from abele.jit.gpu_executor import GpuExecutor
from abele.jit.pacing import TIMED_CALLS, Trial
from abele.jit.places import GENERATOR, Place, Saved
from abele.jit.plan import Matcher, Plan, Reason
from abele.jit.tracing.memory import clashes
from abele.report import Span, folder_for
from abele.report.memory import GRADIENTS, STREAMS

Found = tuple[Sequence[Tensor], Sequence[float], Sequence[Any]]
"""A call's tensors, numbers and variables, as the checks find them."""

_address, _state = Tensor.data_ptr, torch.Generator.get_state


def empty_on(like: Geometry, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch_private.empty_strided(*like)
    return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=device)


class CompiledStep(torch.autograd.Function):
    """The history of a result whose backward pass has been made, so that another is an error."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, outputs: list[Tensor], number: int, message: str) -> Tensor:
        ctx.message = message
        return outputs[number]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(ctx.message)


_spent = torch_private.quick_apply(CompiledStep)
with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class Stopped(Exception):
    """The program has not run to its end, and nothing has been changed."""

    def __init__(self, subject: str, another_path: bool) -> None:
        super().__init__(subject, another_path)
        self.subject, self.another_path = subject, another_path
        """If not `another_path`, eager is likely to raise an error."""


class Candidate:
    """The calls that one capture stands for. Unless it is a `Variant`, they run eagerly."""

    def __init__(self, matcher: Matcher, why: str, refusal: Reason | None) -> None:
        self.matcher, self.match, self.why, self.refusal = matcher, matcher.match, why, refusal
        self.calls = self.matches = self.last_used = 0
        self.outdated = False
        self.trial = Trial()
        self.captured = Span("Capture", 0.0, 0.0)

    def ran_eagerly(self, seconds: float) -> float | None:
        """Note a call. If the compiler ran beside it, say what it would otherwise have taken."""
        if len(self.trial.eager) < 2 * TIMED_CALLS:
            self.trial.eager.append(seconds)
        return None


class Variant(Candidate):
    def __init__(self, plan: Plan, why: str, workspace: Workspace, mode: settings.Backend) -> None:
        super().__init__(plan, why, None)
        self.plan, self.workspace, self._mode = plan, workspace, mode
        kind = Executor if plan.routine.gpu is None else GpuExecutor
        self.executor = kind(plan.routine, workspace, mode)
        self.backwards = [kind(each.routine, workspace, mode) for each in plan.backwards]
        self.ready, self.loops = self.executor.ready, plan.loop is not None
        self._gradient_for = workspace.recycler.gradient_for
        self._reusable = [
            (order, number, variable, plan.outputs[number])
            for order, (number, variable) in enumerate(plan.reusable)
        ]
        reused = dict(plan.reusable)
        self._fresh = [tuple(like) for n, like in enumerate(plan.outputs) if n not in reused]
        self._empty: Callable[..., Tensor] = torch_private.empty_strided
        if plan.routine.gpu is not None:
            devices = plan.routine.devices[-len(plan.outputs) :]
            self._empty, self._fresh = empty_on, list(zip(plan.outputs, devices, strict=False))
        self.repeated = 0
        """How many backward passes have had to make the call again."""
        self.profile: dict[str, float] = {}
        self._overlaps = _Overlaps(plan.sizes, plan.written) if any(plan.written) else None

    @cached_property
    def loop(self) -> Executor:
        make = self.plan.loop and self.plan.loop.routine
        if not make:
            return self.executor
        made = make()
        executor = Executor(made, self.workspace, self._mode)
        if (profiler := self.executor.profiler) is not None:
            names = self.plan.slot_names[: len(self.plan.sizes)]
            names += [("(result)", STREAMS)] * (made.addressed - len(names))
            folder = profiler.folder.with_name(f"{profiler.folder.name}-loop")
            executor.profile_into(folder, ["scan or repeat"], self.captured, names)
        return executor

    def profile_into(self, directory: str, name: str) -> None:
        """Keep a profile of its program, and of each of its backward passes."""
        if self.executor.profiler is not None:
            return
        names, facts = self.plan.slot_names, [f"Made for {self.why}"]
        self.executor.profile_into(folder_for(name, directory), facts, self.captured, names)
        for executor, backward in zip(self.backwards, self.plan.backwards, strict=True):
            own = [names[slot] for slot in backward.kept]
            own += [("(gradient)", GRADIENTS)] * (backward.routine.addressed - len(own))
            executor.profile_into(
                folder_for(f"{name}-backward", directory), facts, self.captured, own
            )

    def prepare(self, seconds: float | None) -> None:
        """Work towards native code, keeping the caller for at most about `seconds` if given."""
        for executor in self.executor, *self.backwards:
            if not executor.ready:
                executor.prepare(seconds, twister.prepare if self._draws_much() else None)
                if seconds is not None:
                    break
        self.ready = all(executor.ready for executor in (self.executor, *self.backwards))

    def _draws_much(self) -> bool:
        slots = self.plan.routine.program.slots[len(self.plan.sizes) :][: len(self.plan.draws)]
        return any(prod(slot.shape) >= twister.LEAST for slot in slots)

    def ran_eagerly(self, seconds: float) -> float | None:
        building = any(executor.building for executor in (self.executor, *self.backwards))
        return self.trial.usual_eager if building else super().ran_eagerly(seconds)

    def state(self, found: Found) -> Saved:
        """All that a call would change."""
        generators = [Place(GENERATOR, generator) for generator in self.plan.generators]
        return Saved(self.plan.places(found[2]) + generators)

    def compute(self, found: Found) -> tuple[list[Tensor], list[Tensor]]:
        """Run the program, and give the draws and the outputs."""
        plan, executor, (tensors, numbers, variables) = self.plan, self.executor, found
        addresses = list(map(_address, tensors))
        if self._overlaps is not None and self._overlaps.are_new(addresses):
            raise Stopped("which tensors share memory", True)
        outputs = list(starmap(self._empty, self._fresh))
        for order, number, variable, like in self._reusable:
            outputs.insert(number, self._gradient_for(order, variables[variable], like))
        draws: list[Tensor] = []
        states = list(map(_state, plan.generators)) if plan.generators else ()
        executor.finished[0] = 0
        try:
            if states:
                draws = list(map(call, plan.draws))
            addresses += map(_address, draws + outputs)
            executor.run(addresses, numbers)
        except BaseException as error:
            if executor.finished[0]:  # A signal came as it ran. The call must not stay half made.
                self.calls += 1
                plan.finish(variables, outputs)
                raise
            for generator, state in zip(plan.generators, states, strict=True):
                generator.set_state(state)
            if not isinstance(error, Exception) or _is_from_a_signal(error):
                raise
            self.refusal = executor.refusal_for(error)
            raise Stopped(str(error), str(error) in plan.assumptions) from None
        for number, message in plan.spent:
            outputs[number] = _spent(_ANCHOR, outputs, number, message)
        self.calls += 1
        return draws, outputs


def _is_from_a_signal(error: Exception) -> bool:
    """Whether a handler, which is given a frame, raised `error`."""
    for frame, _ in walk_tb(error.__traceback__):
        given = getargvalues(frame)
        values = [*map(given.locals.get, given.args), *given.locals.get(given.varargs or "", ())]
        if any(type(item) is FrameType for item in values):
            return True
    return False


class _Overlaps:
    """Finds whether a tensor that is written overlaps another, recalling those that stay put."""

    def __init__(self, sizes: Sequence[int], written: Sequence[bool]) -> None:
        self._sizes, self._written = sizes, written
        self._last: list[int] | None = None
        self._moving: set[int] = set()
        self._still: Any = None
        self._pick: Any = len
        self._bounds: list[int] = []

    def are_new(self, addresses: list[int]) -> bool:
        sizes, bounds = self._sizes, self._bounds
        if self._pick(addresses) == self._still:
            for index in self._moving:
                at = bisect_right(bounds, addresses[index])
                if at & 1 or bounds[at] < addresses[index] + sizes[index]:
                    break
            else:
                return False
        spans = [
            (x, x + size, w) for x, size, w in zip(addresses, sizes, self._written, strict=True)
        ]
        if clashes(spans):
            return True
        for index, (old, new) in enumerate(zip(self._last or addresses, addresses, strict=True)):
            if old != new and not self._written[index]:
                self._moving.add(index)
        self._pick = itemgetter(*(n for n in range(len(sizes)) if n not in self._moving))
        self._last, self._still = list(addresses), self._pick(addresses)
        self._bounds = [x for span in sorted(spans) if span[2] for x in span[:2]] + [1 << 64]
        return False
