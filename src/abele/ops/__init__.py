"""The few operators that graphs hold beside ATen's. The Python bodies are their meaning."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from abele.errors import Fault
from abele.ir.graph import declare_effect

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("abele", "FRAGMENT")


def define(schema: str, shape: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the decorated function the body of a new operator `torch.ops.abele.NAME`.

    `shape` takes the same arguments and returns empty tensors like the results. The decorated name
    is bound to the operator, so calling it during capture records one node.
    """

    def register(body: Function) -> Function:
        name = _library.define(schema)
        _library.impl(name, body, "CompositeExplicitAutograd")
        _library.impl(name, shape, "Meta")
        operator: Function = getattr(torch.ops.abele, name).default
        return operator

    return register


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.clone()  # On a meta tensor, `empty_like` is Python that imports sympy.


@define("guard(Tensor value, Tensor ok, str message) -> Tensor", _like_first)
def guard(value: Tensor, ok: Tensor, message: str) -> Tensor:
    """`value`, after a fault with `message` unless all of `ok` is true.

    `value` is safe to use either way (an index has been clamped), so a backend may go on computing
    and report the fault later, provided that it does so before it writes any state.
    """
    if not ok.all():
        raise Fault(message)
    return value.clone()


@define("check(Tensor ok, str message) -> Tensor", _like_first)
def check(ok: Tensor, message: str) -> Tensor:
    """A fault with `message` unless all of `ok` is true, even if nothing uses the result."""
    return guard(ok, ok, message)


declare_effect(check)


@define(
    "strided(Tensor flat, int[] size, int[] stride, int offset) -> Tensor",
    lambda flat, size, *_: flat.new_empty(size),
)
def strided(flat: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """The elements of the vector `flat` at `offset + index . stride`."""
    flat = flat.contiguous()
    return flat.as_strided(size, stride, flat.storage_offset() + offset).clone()


@define(
    "strided_scatter(Tensor flat, Tensor part, int[] stride, int offset) -> Tensor",
    _like_first,
)
def strided_scatter(flat: Tensor, part: Tensor, stride: Sequence[int], offset: int) -> Tensor:
    """The vector `flat` with the elements that `strided` reads replaced by `part`."""
    result = flat.clone(memory_format=torch.contiguous_format)
    result.as_strided(part.shape, stride, offset).copy_(part)
    return result
