"""Joins a compiled forward pass to autograd, for a backward pass that the caller makes later."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture.shapes import Geometry
from abele.errors import AbeleError
from abele.jit import places
from abele.jit.partial_gradients import partial_gradients
from abele.jit.places import Saved
from abele.jit.plan import Args, Kwargs
from abele.jit.tracing.attempt import History
from abele.jit.tracing.placement import CPU
from abele.jit.variant import Found, Variant, empty_on

Grads = Sequence[Tensor | None]


class Forward:
    """One call whose results can be differentiated."""

    def __init__(
        self,
        variant: Variant,
        found: Found,
        call: tuple[Callable[..., Any], Args, Kwargs],
        history: History,
    ) -> None:
        self._variant, self._plan = variant, variant.plan
        self._found, self._call, self._history = found, call, history
        self._before = variant.state(found)
        self._versions = list(map(torch_private.version, found[0]))
        self._results: dict[int, tuple[Tensor, int | None]] = {}
        self._again: dict[int, Tensor] | None = None

    def run(self) -> Any:
        tensors, _, variables = self._found
        draws, outputs = self._variant.compute(self._found)
        everything = [*tensors, *draws, *outputs]
        for number, group in enumerate(self._plan.backwards):
            kept = [everything[index].detach() for index in group.kept]
            own = [outputs[index] for index in group.outputs]
            for index, result in zip(group.outputs, own, strict=True):
                self._results[index] = result.detach(), torch_private.version(result)
            sources = [variables[x] for x in group.leaves] + [outputs[x] for x in group.parents]
            joined = _join((self, number, kept, own), *sources)
            for index, result in zip(group.outputs, joined, strict=True):
                outputs[index] = result
        return self._plan.finish(variables, outputs)

    def backward(self, number: int, kept: Sequence[Tensor], grads: Grads) -> Grads:
        group, learned = self._plan.backwards[number], self._history.differentiated
        given = {n: grad for n, grad in enumerate(grads) if grad is not None}
        if not given:
            return [None] * len(group.grads)
        expected = tuple(given) == group.chosen
        if not expected and group.outputs not in learned:
            learned[group.outputs], self._variant.outdated = tuple(given), True
        ordinary = all(map(torch_private.is_ordinary, given.values()))
        if not (expected and ordinary) or torch.is_grad_enabled():
            again = self._run_again()
            sources = [self._found[2][x] for x in group.leaves] + [again[x] for x in group.parents]
            results = [again[group.outputs[position]] for position in given]
            return partial_gradients(results, sources, [*given.values()], torch.is_grad_enabled())
        seeds = [_laid_out(x, self._plan.outputs[group.outputs[n]]) for n, x in given.items()]
        devices = iter(group.routine.devices[len(kept) + len(seeds) :])
        filled = [grad and empty_on(grad, next(devices, CPU)) for grad in group.grads]
        tensors = [*kept, *seeds, *(x for x in filled if x is not None)]
        with self._variant.workspace.lock:
            self._variant.backwards[number].run(list(map(Tensor.data_ptr, tensors)), ())
        return filled

    def _run_again(self) -> dict[int, Tensor]:
        """Make the call eagerly from the state that it had, and give its results by output."""
        if self._again is not None:
            return self._again
        plan, (function, args, kwargs) = self._plan, self._call
        now = Saved(self._before.places)
        self._before.restore()
        try:
            with (
                torch.enable_grad(),
                contextlib.ExitStack() as autocasts,
                torch_private.outside_transforms(),
                contextlib.redirect_stdout(None),
            ):
                for arguments in plan.autocast:
                    autocasts.enter_context(torch.autocast(*arguments))
                self._require(self._is_same(plan.match(function, args, kwargs)))
                result = function(*args, **kwargs)
                stored = [x.get() for x in self._before.places if x.access in places.IN_PYTHON]
        finally:
            now.restore()
        tensors = places.tensors((result, stored))
        self._require(self._results.keys() <= plan.positions.keys())
        again = {
            index: torch_private.base(tensors[position]) if is_view else tensors[position]
            for index, (position, is_view) in plan.positions.items()
        }
        for index, (first, version) in self._results.items():
            self._require(torch_private.version(first) != version or _agree(first, again[index]))
        self._variant.repeated += 1
        self._again = again
        return again

    def _is_same(self, found: Any) -> bool:
        tensors, numbers, _ = self._found
        if type(found) is not tuple or found[1] != numbers:
            return False
        rows = zip(found[0], tensors, self._versions, self._plan.written, strict=True)
        return all(
            new.data_ptr() == old.data_ptr() and (written or torch_private.version(old) == version)
            for new, old, version, written in rows
        )

    @staticmethod
    def _require(unchanged: bool) -> None:
        if not unchanged:
            raise AbeleError(
                "This backward pass has to run the compiled function again, because it is of a "
                "higher order or starts from other results than before, but what the function "
                "read has changed since. Put the backward pass inside the compiled function."
            )


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two runs differ by no more than rounding may explain."""
    first, second = first.nan_to_num(0, 0, 0), second.detach().nan_to_num(0, 0, 0)
    share = max(1e-2, 16 * torch.finfo(first.dtype).eps)
    return bool((first - second).norm() <= share * first.norm() + 1e-5)


def _laid_out(tensor: Tensor, like: Geometry) -> Tensor:
    fits = tensor.stride() == like.stride and tensor.dtype == like.dtype
    return tensor if fits else empty_on(like, tensor.device).copy_(tensor)


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Any:
        ctx.call, ctx.number, kept, results = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *ctx.call.backward(ctx.number, ctx.saved_tensors, grads)


torch_private.hide_from_dynamo(CompiledFunction.backward)  # It may run under torch.compile.
_join = torch_private.quick_apply(CompiledFunction)
