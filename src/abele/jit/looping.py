"""Makes many calls of a compiled function, in one native loop unless Python must come between."""

import operator
from collections.abc import Callable
from math import inf, prod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from abele.base import settings
from abele.base.torch_private import empty_strided, pytree
from abele.errors import CompilerError
from abele.jit.executor import Workspace
from abele.jit.plan import Args, Kwargs
from abele.jit.tracing import memory
from abele.jit.variant import Variant
from abele.jit.wrappers import BOUND

Row = tuple[Args, Kwargs, dict[int, int]]
"""A call's arguments, and the bytes from each of its tensors, by `id`, to the next call's."""

_PLAIN, _LEAF = (Tensor, float, type(None)), pytree.tree_structure(0)
_FEWEST = 3
"""The calls that are worth setting a loop up for."""


class Function(Protocol):
    __wrapped__: Callable[..., Any]
    latest: Variant | None
    workspace: Workspace

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class _Looped(NamedTuple):
    """Calls that native code has made one after another."""

    length: int
    leaves: list[Tensor | None]
    """Their stacked results, or None for a leaf that is the same in the next call."""


def scan(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Anything that is not a tensor is given whole to every call."""
    first = (kwargs.pop(BOUND),) if BOUND in kwargs else ()
    flat = not kwargs and all(isinstance(item, Tensor) for item in args)
    leaves, structure = (args, None) if flat else pytree.tree_flatten((args, kwargs))
    stacks = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    lengths = {stack.shape[:1].numel() * bool(stack.dim()) for stack in stacks.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [list(stack.shape) for stack in stacks.values()]
        raise ValueError(
            f"scan needs tensors whose first axes have one length above 0, but got {shapes}."
        )
    steps = {n: stack.stride(0) * stack.element_size() for n, stack in stacks.items()}

    def row(number: int) -> Row:
        parts = [leaf[number] if n in stacks else leaf for n, leaf in enumerate(leaves)]
        own, options = (parts, {}) if flat else pytree.tree_unflatten(parts, structure)
        return (*first, *own), options, {id(parts[n]): step for n, step in steps.items()}

    return _run(function, lengths.pop(), row)


def repeat(function: Function, count: int, args: Args, kwargs: Kwargs) -> Any:
    if operator.index(count) < 1:
        raise ValueError(f"repeat needs a count of at least 1, but got {count}.")
    return _run(function, count, lambda _: (args, kwargs, {}))


def _run(function: Function, count: int, row: Callable[[int], Row]) -> Any:
    """Each native loop is followed by an ordinary call, which leaves the gradients."""
    parts: list[list[Any]] = []
    done, structure = 0, None
    while done < count:
        variant, looped = function.latest, None
        if variant and variant.loops and variant.executor.unaided and count - done > _FEWEST:
            with function.workspace.lock:
                looped = _loop(function, variant, count - done - 1, row(done))
            done += looped.length if looped else 0
        args, kwargs, _ = row(done)
        result = function(*args, **kwargs)
        leaves, shape = ([result], _LEAF) if type(result) in _PLAIN else pytree.tree_flatten(result)
        if (structure is not None and shape != structure) or (
            looped and len(leaves) != len(looped.leaves)
        ):
            raise ValueError(f"The result of call {done} has another structure than the first.")
        structure, done, last = shape, done + 1, list(map(_one_row, leaves))
        if looped and looped.length:
            parts.append(
                [_like(x, one, looped.length) for x, one in zip(looped.leaves, last, strict=True)]
            )
        parts.append(last)
    joined = [_joined(column) for column in zip(*parts, strict=True)]
    return joined[0] if structure is _LEAF else pytree.tree_unflatten(joined, structure)


def _one_row(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.stack([leaf])  # A copy, since a later call may change it.
    if isinstance(leaf, int | float):
        return torch.tensor([leaf], dtype=torch.float64 if isinstance(leaf, float) else None)
    return [leaf]


def _like(stack: Tensor | None, one: Any, length: int) -> Any:
    if stack is not None:
        return stack if stack.dtype == one.dtype else stack.to(one.dtype)
    return one.expand(length) if isinstance(one, Tensor) else one * length


def _joined(column: Any) -> Any:
    if all(isinstance(part, Tensor) for part in column):
        return torch.cat(column)
    items = [item for part in column for item in part]
    return None if all(item is None for item in items) else items


def _loop(function: Function, variant: Variant, count: int, row: Row) -> _Looped | None:
    """Make up to `count` calls from `row` on, if `variant` can."""
    plan, executor, (args, kwargs, row_steps) = variant.plan, variant.loop, row
    assert plan.loop is not None
    if not executor.ready:
        try:
            # The default backend does not wait, but generates the code at once.
            waits = settings.backend() == "native"
            executor.prepare(None if waits else 0 if executor.building else inf)
        except CompilerError:
            variant.loops = False
    found = variant.match(function.__wrapped__, args, kwargs) if executor.unaided else None
    if type(found) is not tuple:
        return None
    tensors, numbers, _ = found
    addresses = [tensor.data_ptr() for tensor in tensors]
    steps = [row_steps.get(id(tensor), 0) for tensor in tensors]
    spans = list(zip(addresses, plan.sizes, steps, plan.written, strict=True))
    if memory.clashes([(x, x + size + step * count, w) for x, size, step, w in spans]):
        return None
    if any(written and step for _, _, step, written in spans):
        return None
    outputs = []
    for shape, stride, dtype in plan.loop.outputs:
        outputs.append(empty_strided((count, *shape), (prod(shape) or 1, *stride), dtype))
        addresses.append(outputs[-1].data_ptr())
        steps.append(prod(shape) * dtype.itemsize)
    done = executor.run_many(count, addresses, steps, numbers)
    variant.calls += done
    outputs = outputs if done == count else [output[:done] for output in outputs]
    return _Looped(done, [None if n is None else outputs[n] for n in plan.loop.leaves])
