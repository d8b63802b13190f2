"""Joins a compiled forward pass to autograd, for a backward pass that the caller makes later."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from abele.base import torch_private
from abele.errors import AbeleError
from abele.jit import places
from abele.jit.executor import Workspace
from abele.jit.places import GENERATOR, Place, Saved
from abele.jit.tracing.attempt import History
from abele.jit.variant import Found, Variant

Grads = Sequence[Tensor | None]


def state_of(variant: Variant, found: Found) -> Saved:
    """All that a call would change."""
    generators = [Place(GENERATOR, generator) for generator in variant.plan.generators]
    return Saved(variant.plan.places(found[2]) + generators)


class Forward:
    """One call whose results can be differentiated."""

    def __init__(
        self,
        variant: Variant,
        found: Found,
        call: tuple[Callable[..., Any], Any, Any],
        workspace: Workspace,
        history: History,
    ) -> None:
        assert variant.plan.backward is not None
        self._variant, self._plan, self._found, self._call = (
            variant,
            variant.plan.backward,
            found,
            call,
        )
        self._workspace, self._history = workspace, history
        self._before = state_of(variant, found)
        self._versions = list(map(torch_private.version, found[0]))
        self._inner: list[ref[Tensor]] = []

    def run(self) -> Any:
        variant, plan, (tensors, _, variables) = self._variant, self._plan, self._found
        draws, outputs = variant.compute(self._found)
        everything = [*tensors, *draws, *outputs]
        kept = [everything[index].detach() for index in plan.kept]
        leaves = [variables[index] for index in plan.leaves]
        live = CompiledFunction.apply(
            self, kept, [outputs[number] for number in plan.live], *leaves
        )
        for number, tensor in zip(plan.live, live, strict=True):
            outputs[number] = tensor
        self._inner = [ref(live[number]) for number in plan.inner]
        return variant.plan.finish(variables, outputs)

    def backward(self, kept: Sequence[Tensor], grads: Grads) -> Grads:
        plan, executor = self._plan, self._variant.backward
        given = tuple(number for number, grad in enumerate(grads) if grad is not None)
        for tensor in filter(lambda x: x is not None, (each() for each in self._inner)):
            if len(given) and (tensor.retains_grad or torch_private.has_gradient_hooks(tensor)):  # type: ignore[union-attr, arg-type]
                raise AbeleError(
                    "A hook or retain_grad() is on one result of a compiled function, from which "
                    "it computes another, so part of that gradient would be missed. Add the hook "
                    "inside the function, or compile the two parts separately."
                )
        if not given:
            return [None] * len(plan.leaves)
        if given != plan.chosen and self._history.differentiated is None:
            self._history.differentiated, self._variant.retired = given, True
        ordinary = all(torch_private.is_ordinary(x) for x in grads if x is not None)
        if given != plan.chosen or torch.is_grad_enabled() or not ordinary:
            return self._eagerly(given, grads)
        like = self._variant.plan.outputs
        seeds = [_laid_out(grads[number], like[plan.live[number]]) for number in given]
        results = [grad and torch_private.empty_strided(*grad) for grad in plan.grads]
        tensors = [*kept, *seeds, *(x for x in results if x is not None)]
        with self._workspace.lock:
            executor.run(list(map(Tensor.data_ptr, tensors)), ())  # type: ignore[union-attr]
        return results

    def _eagerly(self, given: Sequence[int], grads: Grads) -> Grads:
        """Make the call again from the state that it had, and let autograd differentiate that."""
        variant, plan, (function, args, kwargs) = self._variant, self._plan, self._call
        leaves = [self._found[2][index] for index in plan.leaves]
        higher, now = torch.is_grad_enabled(), Saved(self._before.places)
        self._before.restore()
        try:
            with (
                torch.enable_grad(),
                torch.autocast("cpu", *plan.autocast),
                torch_private.outside_transforms(),
            ):
                self._check_unchanged(variant.match(function, args, kwargs), given)
                result = function(*args, **kwargs)
                stored = [place.get() for place in self._before.places[: variant.plan.stores]]
        finally:
            now.restore()
        tensors = [
            x for _, x in places.leaves((result, stored), "", set()) if isinstance(x, Tensor)
        ]
        outputs = [tensors[plan.positions[number]] for number in given]  # type: ignore[index]
        variant.repeated += 1
        with ExitStack() as hooks:
            for leaf in leaves:
                hooks.enter_context(torch_private.without_gradient_hooks(leaf))
                if leaf.grad_fn is not None:  # The path through its own history is the caller's.
                    hooks.enter_context(leaf.grad_fn.register_prehook(lambda gs: (None,) * len(gs)))
            seeds = [grads[number] for number in given]
            return torch.autograd.grad(outputs, leaves, seeds, True, higher, allow_unused=True)

    def _check_unchanged(self, found: Any, given: Sequence[int]) -> None:
        tensors, numbers, _ = self._found
        written = self._variant.plan.written
        if (
            type(found) is not tuple
            or found[1] != numbers
            or any(self._plan.positions[number] is None for number in given)
            or any(x.data_ptr() != y.data_ptr() for x, y in zip(found[0], tensors, strict=True))
            or any(
                torch_private.version(x) != version and not own
                for x, version, own in zip(tensors, self._versions, written, strict=True)
            )
        ):
            raise AbeleError(
                "This backward pass has to run the compiled function again, because it is of a "
                "higher order or starts from other results than before, but what the function "
                "read has changed since. Put the backward pass inside the compiled function."
            )


def _laid_out(tensor: Any, like: Any) -> Tensor:
    fits = tensor.stride() == like.stride and tensor.dtype == like.dtype
    result: Tensor = tensor if fits else torch_private.empty_strided(*like).copy_(tensor)
    return result


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Forward, kept: list[Tensor], live: list[Tensor], *_: Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(live)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *ctx.call.backward(ctx.saved_tensors, grads)
