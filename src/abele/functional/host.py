"""Calls a Python function from inside a running step, on real tensors, for each micro-batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abele.capture import current
from abele.errors import CaptureError, Fault
from abele.ir.graph import describe
from abele.ir.slots import Place
from abele.passes.segments import Exchange

Tensors = list[Tensor]
HostFunction = Callable[[Tensors], Sequence[Tensor]]


def call(function: HostFunction, tensors: Sequence[Tensor], name: str) -> Tensors:
    """`function(tensors)`, as a cut. It is tried on zeros now, to find the shapes of its results.

    Gradients come from torch's autograd, so they exist if the function is made of torch operators.
    """
    return list(_Differentiable.apply(_Call(function, tensors, name), *tensors))


class _Call(Exchange):
    effect = True

    def __init__(self, function: HostFunction, examples: Sequence[Tensor], name: str) -> None:
        super().__init__("host_call")
        self.function, self.name = function, name
        self.wanted = [False] * len(examples)
        """Which arguments the backward pass asks about."""
        self.runs: dict[int, tuple[Tensors, Tensors]] = {}
        """Each replica's latest arguments and results, kept until their backward pass."""
        with current().suspended():
            self.zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in examples]
            self.like = self._run(self.zeros)[1]

    def want_gradients(self, wanted: Sequence[bool]) -> None:
        self.wanted = list(wanted)
        problem = (
            f"The host function {self.name!r} has no gradient, since torch's autograd cannot "
            "follow it from its arguments to its results. Detach its arguments."
        )
        try:
            with current().suspended():
                results = self._run(self.zeros)[1]
        except RuntimeError as error:
            raise CaptureError(f"{problem} It raised: {error}") from error
        if not any(x.requires_grad for x in results):
            raise CaptureError(problem)

    def exchange(self, values: list[Tensors], places: Sequence[Place]) -> list[Tensors]:
        answers = []
        for own, place in zip(values, places, strict=True):
            arguments, results = self._run(own)
            if describe(results) != describe(self.like):
                raise Fault(
                    f"The host function {self.name!r} returned {describe(results)}, but for zeros "
                    f"it returned {describe(self.like)}. Shapes and dtypes cannot depend on values."
                )
            if any(self.wanted):
                self.runs[place.replica] = arguments, results
            answers.append([x.detach() for x in results])
        return answers

    def _run(self, values: Tensors) -> tuple[Tensors, Tensors]:
        with torch.inference_mode(False), torch.set_grad_enabled(any(self.wanted)):
            pairs = zip(values, self.wanted, strict=True)
            arguments = [x.to("cpu", copy=True).requires_grad_(wanted) for x, wanted in pairs]
            copies = [x.clone() if x.requires_grad else x for x in arguments]
            return arguments, list(self.function(copies))


class _Backward(Exchange):
    """Takes the gradients of a call's results, then the results, which make it follow the call."""

    def __init__(self, forward: _Call) -> None:
        super().__init__("host_call_backward")
        self.forward = forward

    def exchange(self, values: list[Tensors], places: Sequence[Place]) -> list[Tensors]:
        answers = []
        for grads, place in zip(values, places, strict=True):
            arguments, results = self.forward.runs.pop(place.replica)
            wanted = [x for x in arguments if x.requires_grad]
            used = [i for i, x in enumerate(results) if x.requires_grad]
            outputs, seeds = [results[i] for i in used], [grads[i].cpu() for i in used]
            found = torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True)
            answers.append(list(found))
        return answers


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Call, *tensors: Tensor) -> Any:
        results = current().call(forward, tensors, forward.like)
        ctx.call, ctx.results = forward, [x.clone() for x in results]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted = ctx.needs_input_grad[1:]
        ctx.call.want_gradients(wanted)
        like = [x for x, needed in zip(ctx.call.zeros, wanted, strict=True) if needed]
        found = iter(current().call(_Backward(ctx.call), [*grads, *ctx.results], like))
        return None, *(next(found) if needed else None for needed in wanted)
