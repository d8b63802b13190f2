"""What all custom ops share: results checked against examples, and an op for the gradient."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from abele.base import signatures
from abele.capture.context import defer, updates_follow
from abele.errors import AbeleError, CaptureError


class Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


Function = TypeVar("Function", bound=Callable[..., Any])
Attributes = Mapping[str, Any]
Examples = Sequence[Tensor | Example] | None
"""The shapes and dtypes that the results must have, if the caller knows them."""


class CustomOp:
    """An op that runs on real tensors, on meta tensors and during capture."""

    traced = True
    """Whether its torch code is captured with the model, rather than called as the model runs."""
    differentiable = True
    """Whether autograd can differentiate `forward`."""
    per_update = False
    """Whether, in training, it runs once after each update rather than on every micro-batch."""

    def __init__(self, domain: str, name: str) -> None:
        self.domain, self.name = domain, name
        self.gradient: CustomOp | None = None
        self.changes: tuple[int, ...] = ()
        """The positions of the inputs that it changes in place."""

    def __str__(self) -> str:
        return f"{self.domain}.{self.name}"

    def __call__(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples = None
    ) -> list[Tensor]:
        """The results, which for an op that returns nothing are the inputs that it changed."""
        if self.per_update or (self.gradient is None and self.differentiable):
            results = self.forward(inputs, attributes, like)
        else:
            results = list(_WithGradientOp.apply(self, attributes, like, *inputs))
        if like is not None:
            check_results(self, results, like, CaptureError)
        return results

    def forward(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples
    ) -> list[Tensor]:
        raise NotImplementedError

    def signature(self) -> inspect.Signature | None:
        """The inputs and attributes that it takes, if it is a Python function."""
        return None


class FunctionOp(CustomOp):
    """A Python function of torch operators. Inputs are positional and attributes are keywords."""

    def __init__(
        self,
        domain: str,
        name: str,
        function: Callable[..., Any],
        changes: Sequence[int] = (),
        per_update: bool = False,
    ) -> None:
        super().__init__(domain, name)
        self.function, self.changes, self.per_update = function, tuple(changes), per_update

    def signature(self) -> inspect.Signature:
        return signatures.signature(self.function)

    def forward(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples
    ) -> list[Tensor]:
        try:
            self.signature().bind(*inputs, **attributes)
        except TypeError as error:
            raise unsuitable_call(self, self.signature(), inputs, attributes, error) from None
        if not self.per_update:
            results = as_list(self, self.function(*inputs, **attributes))
            return results or [inputs[position].detach() for position in self.changes]

        def change(arguments: Sequence[Tensor]) -> None:
            with torch.no_grad():
                self.function(*arguments, **attributes)

        if updates_follow():
            defer(f"The custom op {self}", change, inputs, self.changes)
        else:
            change(inputs)
        return [inputs[position].detach() for position in self.changes]


class Functions:
    """A table of ops that are Python functions."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[Callable[..., Any], tuple[int, ...], bool]] = {}

    def register(
        self, domain: str, name: str, changes: Sequence[int] = (), per_update: bool = False
    ) -> Callable[[Function], Function]:
        """Make the decorated function of torch operators a custom op, in place of any earlier one.

        It takes the inputs by position and the attributes by name, and returns a tensor or several.
        `changes` lists the positions of the inputs that it changes in place. With `per_update`,
        training runs it once after each update, on the new weights, and it returns nothing.
        """
        if per_update and not changes:
            raise ValueError(
                f"{domain}.{name} runs once per update, when forward is over, so it can act only "
                "by changing an input. List that input's position in `changes`."
            )

        def enter(function: Function) -> Function:
            self._entries[domain, name] = function, tuple(changes), per_update
            return function

        return enter

    def find(self, domain: str, name: str) -> FunctionOp | None:
        entry = self._entries.get((domain, name))
        return None if entry is None else FunctionOp(domain, name, *entry)


def as_list(op: CustomOp, result: Any) -> list[Tensor]:
    """What an op returned (nothing, a tensor or several) as a list."""
    several = isinstance(result, list | tuple)
    results = list(result) if several else [] if result is None else [result]
    for item in results:
        if not isinstance(item, Tensor):
            raise CaptureError(
                f"The custom op {op} must return tensors, but it returned a {type(item).__name__}."
            )
    return results


def unsuitable_call(
    op: CustomOp, signature: object, inputs: Sequence[Tensor], attributes: Attributes, why: object
) -> CaptureError:
    return CaptureError(
        f"The custom op {op} takes {signature}, but was given {len(inputs)} inputs and the "
        f"attributes {dict(attributes)}: {why}"
    )


def check_results(
    op: CustomOp,
    results: Sequence[Tensor],
    like: Sequence[Tensor | Example],
    error: type[AbeleError],
) -> None:
    """Raise `error` unless the results are like their examples. An int32 can stand for an int64."""
    cure = "Correct the op, or the example_outputs that it is called with."
    if len(results) != len(like):
        raise error(
            f"The custom op {op} has {len(results)} results, but should have {len(like)}. {cure}"
        )
    for number, (result, example) in enumerate(zip(results, like, strict=True)):
        fault = None
        if result.shape != example.shape:
            fault = f"the shape {list(result.shape)}, but should have {list(example.shape)}"
        elif result.dtype != example.dtype and {result.dtype, example.dtype} != _INDICES:
            fault = f"the dtype {result.dtype}, but should have {example.dtype}"
        if fault:
            raise error(f"Result {number} of the custom op {op} has {fault}. {cure}")


_INDICES = {torch.int32, torch.int64}


class _WithGradientOp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: CustomOp, attributes: Attributes, like: Examples, *inputs: Tensor
    ) -> Any:
        ctx.op, ctx.attributes = op, attributes
        ctx.save_for_backward(*(x.clone() if i in op.changes else x for i, x in enumerate(inputs)))
        results = op.forward(inputs, attributes, like)
        ctx.floating = [result.is_floating_point() for result in results]
        return tuple(result.clone() for result in results) if op.changes else tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        op, inputs = ctx.op, ctx.saved_tensors
        if op.gradient is None:
            raise CaptureError(
                f"Training needs the gradient of the custom op {op}, which has none. Register an "
                f"op named {op.name}Grad in the same domain, or detach the op's inputs."
            )
        arriving = [grad for grad, floating in zip(grads, ctx.floating, strict=True) if floating]
        like = [x for x in inputs if x.is_floating_point()]
        found = iter(op.gradient([*inputs, *arriving], ctx.attributes, like))
        return None, None, None, *(next(found) if x.is_floating_point() else None for x in inputs)
