"""Loops, branches and calls to Python that happen when the model runs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from abele.functional import control, host
from poptorch._errors import Error
from poptorch._trace.dialect import current_dialect, one_operation
from poptorch._trace.eager_forms import typed_like

Body = Callable[..., Tensor | Sequence[Tensor]]


@one_operation
def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Call `body` `count` times: first on copies of `inputs`, then on what it last returned."""
    _check_tensors(inputs, "The inputs of poptorch.for_loop")
    if (count := int(count)) < 0:
        raise ValueError(f"The count of poptorch.for_loop must not be negative, but it is {count}.")

    def trip(_: Any, state: Sequence[Tensor], __: Any) -> tuple[list[Tensor], list[Tensor]]:
        return _call(body, typed_like(state, inputs)), []

    return typed_like(control.loop(count, trip, inputs)[0], inputs)


@one_operation
def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    """`then_body(*then_inps)` if `condition` is true, else `else_body(*else_inps)`, as a list.

    The body is given copies, and both bodies must return the same shapes and dtypes.
    """
    _check_tensors(then_inps, "The then_inps of poptorch.cond")
    _check_tensors(else_inps, "The else_inps of poptorch.cond")
    if not isinstance(condition, Tensor):
        raise ValueError(f"The condition of poptorch.cond must be a tensor, not {condition!r}.")
    returned: list[Tensor] = []

    def side(body: Body, inputs: list[Tensor]) -> list[Tensor]:
        returned[:] = _call(body, typed_like([x.clone() for x in inputs], inputs))
        return list(returned)

    sides = partial(side, then_body, then_inps), partial(side, else_body, else_inps)
    return typed_like(control.branch(condition, *sides), returned)


def _check_tensors(items: Any, what: str) -> None:
    if not isinstance(items, list):
        raise ValueError(f"{what} must be a list of tensors (Object is not list).")
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise ValueError(
                f"{what} must be a list of tensors "
                f"(Object contained in list at index {index} is not torch.tensor)."
            )


def _call(body: Body, arguments: Sequence[Tensor]) -> list[Tensor]:
    dialect = current_dialect()
    with dialect or nullcontext():
        results = _listed(body(*arguments), "The body of a loop or branch")
    return results if dialect is None else [dialect.twin(x) for x in results]


def _listed(result: Any, what: str) -> list[Tensor]:
    results = [] if result is None else result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(item, Tensor) for item in results):
        kinds = ", ".join(type(item).__name__ for item in results)
        raise Error(f"{what} must return a tensor or a flat list of tensors, not {kinds}.")
    return list(results)


class CPU:
    """Wraps a function or module so that its Python code runs for every micro-batch.

    It is called once more, on zeros, when the model is compiled. A module's own parameters are not
    trained.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str):
        self._layer_to_call, self._ID = layer_to_call, ID
        if isinstance(layer_to_call, nn.Module):
            layer_to_call.requires_grad_(False)

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        if current_dialect() is None:
            return self._layer_to_call(*input, **kwargs)
        if kwargs or not all(isinstance(item, Tensor) for item in input):
            raise Error(f"poptorch.CPU {self._ID!r} takes only tensors, and only by position.")
        return self._record(*input)

    @one_operation
    def _record(self, *tensors: Tensor) -> Tensor | list[Tensor]:
        single = False

        def run(arguments: list[Tensor]) -> list[Tensor]:
            nonlocal single
            dialect = current_dialect()
            with dialect.on_host() if dialect else nullcontext():
                result = self._layer_to_call(*arguments)
            single = isinstance(result, Tensor)
            return _listed(result, f"poptorch.CPU {self._ID!r}")

        results = host.call(run, tensors, self._ID)
        return results[0] if single else results
