"""Custom ops that are `torch.library` operators: a captured model calls them as it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.base.torch_private import Operator
from abele.capture import Recorder, active, mutation, shapes
from abele.errors import CaptureError, Fault
from abele.functional.custom.op import (
    Attributes,
    CustomOp,
    Example,
    Examples,
    as_list,
    check_results,
    unsuitable_call,
)
from abele.ir.graph import Opaque, map_tensors, stand_in, tensors_of


class LibraryOp(CustomOp):
    def __init__(self, domain: str, name: str, operator: Operator) -> None:
        super().__init__(domain, name)
        self.operator = operator
        self.schema = torch_private.schema(operator)
        self.traced = torch_private.is_composite(operator)
        self.differentiable = self.traced or torch_private.has_kernel(operator, "Autograd")
        self.changes = tuple(place for place, _ in mutation.written_arguments(operator))

    def forward(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples
    ) -> list[Tensor]:
        args, kwargs = self._arguments(inputs, attributes), dict(attributes)
        refusal = torch_private.schema_refusal(self.operator, args, kwargs)
        if refusal:
            raise unsuitable_call(self, self.schema, inputs, attributes, refusal)
        recorder = active()
        if any(x.is_meta for x in tensors_of(args)):
            result = shapes.infer(self.operator, args, kwargs, may_run=False)
        elif recorder is None or self.traced:
            result = self.operator(*args, **kwargs)
        else:
            with _Intercepted(self, like, recorder):
                result = self.operator(*args, **kwargs)
        changed = tensors_of(mutation.written_values(self.operator, args, kwargs))
        return as_list(self, result) or [x.detach() for x in changed]

    def _arguments(self, inputs: Sequence[Tensor], attributes: Attributes) -> list[Any]:
        """A first argument that is a list of tensors takes all the inputs."""
        first = next(iter(self.schema.arguments), None)
        if first is not None and first.type == torch.ListType.ofTensors():
            return [list(inputs)]
        return list(inputs)


class _Intercepted(torch_private.DispatchMode):
    """Records one operator as a `_Call`, beneath whatever autograd does for it."""

    def __init__(self, op: LibraryOp, like: Examples, recorder: Recorder) -> None:
        super().__init__()
        self._op, self._like, self._recorder = op, like, recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = self._op, kwargs or {}
        if func is not op.operator:
            return func(*args, **kwargs)
        changed = list(tensors_of(mutation.written_values(func, args, kwargs)))
        with self._recorder.paused():
            like = self._examples(args, kwargs)
            call = _Call(op, map_tensors(_hollow, (args, kwargs)), like)
        results = self._recorder.call(call, list(tensors_of((args, kwargs))), [*like, *changed])
        for target, new in zip(changed, results[len(like) :], strict=True):
            target.copy_(new)
        returns = op.schema.returns
        if len(returns) == 1 and isinstance(returns[0].type, torch.ListType):
            return results[: len(like)]
        return results[0] if len(returns) == 1 else tuple(results[: len(like)]) or None

    def _examples(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        op, like, returns = self._op, self._like, self._op.schema.returns
        if not returns:
            return []
        if like is None:
            return as_list(op, shapes.infer(op.operator, args, kwargs, may_run=False))
        if len(returns) != len(like) and not isinstance(returns[0].type, torch.ListType):
            check_results(op, [stand_in((), torch.float32)] * len(returns), like, CaptureError)
        return list(map(_hollow, like))


def _hollow(tensor: Tensor | Example) -> Tensor:
    return stand_in(tuple(tensor.shape), tensor.dtype)


class _Call(Opaque):
    """Takes an operator's tensors. Returns its results, then the new values of what it changes."""

    def __init__(self, op: LibraryOp, arguments: Any, like: Sequence[Tensor]) -> None:
        super().__init__(op.name)
        self._op, self._arguments, self._like = op, arguments, like
        self._run = mutation.OnCopies(op.operator)
        self.effect = bool(op.changes) or not like

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(remaining), self._arguments)
        result, *changed = self._run(*args, **kwargs)
        results = as_list(self._op, result)
        check_results(self._op, results, self._like, Fault)
        # A result must not share memory with an input, which the backend may go on to overwrite.
        memory = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        own = [
            _in_dtype(x.clone() if x.untyped_storage().data_ptr() in memory else x, like.dtype)
            for x, like in zip(results, self._like, strict=True)
        ]
        return [*own, *tensors_of(changed)]


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    converted = result.to(dtype)
    if converted is not result and not torch.equal(converted.to(result.dtype), result):
        raise Fault(f"An integer that a custom op returned does not fit in {dtype}.")
    return converted
