"""One captured way through a function, ready to run on the tensors of any call that matches it."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from inspect import getargvalues
from itertools import starmap
from operator import itemgetter
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.errors import Fault
from abele.jit.executor import Executor, Workspace
from abele.jit.plan import Plan
from abele.jit.tracing.memory import clashes

Found = tuple[Sequence[Tensor], Sequence[float], Sequence[Any]]
"""A call's tensors, numbers and variables, as the checks find them."""

_address, _empty = Tensor.data_ptr, torch_private.empty_strided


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

    def __init__(self, reason: str, another_path: bool) -> None:
        super().__init__(reason)
        self.another_path = another_path
        """Whether another variant may serve. If not, eager is likely to raise an error."""


class Variant:
    def __init__(self, plan: Plan, why: str, workspace: Workspace, mode: str) -> None:
        self.plan, self.match, self.why = plan, plan.match, why
        self.refusal = plan.refusal
        """Why calls that match it run eagerly, and where, if they do."""
        routine, backward, loop = plan.routine, plan.backward, plan.loop
        self.executor = Executor(routine, workspace, mode) if routine else None
        self.backward = Executor(backward.routine, workspace, mode) if backward else None
        self._loop = None if loop and loop.routine else self.executor
        self._setting = workspace, mode
        self.calls = self.matches = self.last_used = self.repeated = 0
        self.retired = False
        self.profile: Counter[str] = Counter()
        self.eager_seconds = self.preparing_seconds = 0.0
        self.eager_times: list[float] = []
        self.times: list[float] = []
        """The seconds that its first eager and compiled calls took."""
        self._overlaps = _Overlaps(plan.sizes, plan.written) if any(plan.written) else None

    @property
    def unprepared(self) -> Executor | None:
        return next((x for x in (self.executor, self.backward) if x and not x.ready), None)

    def loop_executor(self) -> Executor:
        if self._loop is None:
            assert self.plan.loop is not None and self.plan.loop.routine is not None
            self._loop = Executor(self.plan.loop.routine(), *self._setting)
        return self._loop

    def run(self, found: Found) -> Any:
        return self.plan.finish(found[2], self.compute(found)[1])

    def compute(self, found: Found) -> tuple[list[Tensor], list[Tensor]]:
        """Run the program, and give the draws and the outputs."""
        plan, (tensors, numbers, variables) = self.plan, found
        addresses = list(map(_address, tensors))
        if self._overlaps is not None and self._overlaps.are_new(addresses):
            raise Stopped("tensors that share memory", True)
        outputs = list(starmap(_empty, plan.outputs))
        for number, variable in plan.reusable:
            if (unused := _unused_gradient(variables[variable], outputs[number])) is not None:
                outputs[number] = unused
        draws: list[Tensor] = []
        states = [generator.get_state() for generator in plan.generators] if plan.generators else ()
        try:
            if states:
                draws = [draw() for draw in plan.draws]
                addresses += map(_address, draws)
            addresses += map(_address, outputs)
            self.executor.run(addresses, numbers)  # type: ignore[union-attr]
        except Exception as error:
            if isinstance(error, Fault) or not _is_from_a_signal(error):
                for generator, state in zip(plan.generators, states, strict=True):
                    generator.set_state(state)
                raise Stopped(str(error), str(error) in plan.assumptions) from None
            raise
        for number, message in plan.spent:
            outputs[number] = _spent(_ANCHOR, outputs, number, message)
        self.calls += 1
        return draws, outputs


def _is_from_a_signal(error: Exception) -> bool:
    """Whether a handler, which is given a frame, raised `error`. The state may then be written."""
    for frame, _ in walk_tb(error.__traceback__):
        given = getargvalues(frame)
        values = [*map(given.locals.get, given.args), *given.locals.get(given.varargs or "", ())]
        if any(type(item) is FrameType for item in values):
            return True
    return False


def _unused_gradient(owner: Tensor, like: Tensor) -> Tensor | None:
    """The old gradient of `owner`, if nothing else can see it."""
    grad = owner.grad
    if type(grad) is not Tensor or sys.getrefcount(grad) > torch_private.GRADIENT_REFERENCES:
        return None
    fits = grad.stride() == like.stride() and grad.dtype == like.dtype and grad.shape == like.shape
    return grad if fits and torch_private.is_only_gradient(grad) else None


class _Overlaps:
    """Finds whether a tensor that is written overlaps another. Most stay put, so it recalls those."""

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
