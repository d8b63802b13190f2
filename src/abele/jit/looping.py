"""Makes many calls of a compiled function, in one native loop unless Python must come between."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from abele.base import settings, torch_private
from abele.errors import CompilerError
from abele.jit.executor import Workspace
from abele.jit.plan import Args, Kwargs
from abele.jit.tracing import memory
from abele.jit.variant import Variant
from abele.jit.wrappers import BOUND

_FEWEST = 3
"""The calls that are worth setting a loop up for."""


class Function(Protocol):
    __wrapped__: Callable[..., Any]
    latest: Variant | None
    workspace: Workspace

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


def scan(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Anything that is not a tensor is given whole to every call."""
    first = (kwargs.pop(BOUND),) if BOUND in kwargs else ()
    leaves, structure = torch_private.pytree.tree_flatten((args, kwargs))
    stacks = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    lengths = {len(stack) if stack.dim() else 0 for stack in stacks.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [list(stack.shape) for stack in stacks.values()]
        raise ValueError(
            f"scan needs tensors whose first axes have one length above 0, but got {shapes}."
        )

    def row(number: int) -> tuple[Args, Kwargs, dict[int, int]]:
        rows = {n: stack[number] for n, stack in stacks.items()}
        parts = [rows.get(n, leaf) for n, leaf in enumerate(leaves)]
        own, options = torch_private.pytree.tree_unflatten(parts, structure)
        steps = {id(rows[n]): x.stride(0) * x.element_size() for n, x in stacks.items()}
        return (*first, *own), options, steps

    return _run(function, lengths.pop(), row)


def repeat(function: Function, count: int, args: Args, kwargs: Kwargs) -> Any:
    if operator.index(count) < 1:
        raise ValueError(f"repeat needs a count of at least 1, but got {count}.")
    return _run(function, count, lambda _: (args, kwargs, {}))


def _run(function: Function, count: int, row: Callable[[int], Any]) -> Any:
    parts: list[list[Any]] = []
    done, structure = 0, None
    while done < count:
        args, kwargs, _ = row(done)
        leaves, shape = torch_private.pytree.tree_flatten(function(*args, **kwargs))
        if structure is not None and shape != structure:
            raise ValueError(
                f"Call {done} returned another structure than the first, so they cannot be stacked."
            )
        structure, done = shape, done + 1
        parts.append([_one_row(leaf) for leaf in leaves])
        variant = function.latest
        # The last call is an ordinary one, which leaves the gradients.
        if variant and variant.loops and variant.executor.unaided and count - done > _FEWEST:
            with function.workspace.lock:
                looped, rows = _loop(function, variant, count - done - 1, row(done), parts[-1])
            parts += [rows] * bool(looped)
            done += looped
    columns = zip(*parts, strict=True)
    return torch_private.pytree.tree_unflatten([_joined(column) for column in columns], structure)


def _one_row(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.unsqueeze(0).clone()  # A later call may change it.
    if isinstance(leaf, int | float):
        return torch.tensor([leaf], dtype=torch.float64 if isinstance(leaf, float) else None)
    return [leaf]


def _joined(column: Any) -> Any:
    if all(isinstance(part, Tensor) for part in column):
        return torch.cat(column)
    items = [item for part in column for item in part]
    return None if all(item is None for item in items) else items


def _loop(
    function: Function, variant: Variant, count: int, row: Any, like: list[Any]
) -> tuple[int, list[Any]]:
    """Run up to `count` calls, and give their number and their stacked leaves."""
    plan, executor, (args, kwargs, row_steps) = variant.plan, variant.loop, row
    assert plan.loop is not None
    if not executor.ready:
        try:
            executor.prepare(
                None if settings.backend() == "native" else 0.0 if executor.building else 60.0
            )
        except CompilerError:
            variant.loops = False
            return 0, []
    found = variant.match(function.__wrapped__, args, kwargs)
    if not executor.unaided or type(found) is not tuple:
        return 0, []
    tensors, numbers, _ = found
    addresses = [tensor.data_ptr() for tensor in tensors]
    steps = [row_steps.get(id(tensor), 0) for tensor in tensors]
    spans = list(zip(addresses, plan.sizes, steps, plan.written, strict=True))
    if memory.clashes((x, x + size + step * (count - 1), w) for x, size, step, w in spans):
        return 0, []
    if any(written and step for _, _, step, written in spans):
        return 0, []
    outputs = [
        torch_private.empty_strided(
            (count, *shape), (max(torch.Size(shape).numel(), 1), *stride), dtype
        )
        for shape, stride, dtype in plan.loop.outputs
    ]
    addresses += [output.data_ptr() for output in outputs]
    steps += [output.stride(0) * output.element_size() for output in outputs]
    done = executor.run_many(count, addresses, steps, numbers)
    variant.calls += done
    return done, [
        (one.expand(done) if isinstance(one, Tensor) else one * done)
        if number is None
        else outputs[number][:done].to(one.dtype)
        for number, one in zip(plan.loop.leaves, like, strict=True)
    ]
