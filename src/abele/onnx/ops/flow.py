"""The engine's loops and branches, extended to tensors that are only shapes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abele import control
from abele.onnx.tensors import TensorType

Tensors = list[Tensor]
Trip = tuple[Tensors, Tensors]
"""What one trip of a loop carries to the next, and what it yields."""


def repeat(
    count: int,
    step: Callable[[Tensor, Tensors, Tensors], Trip],
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor] = (),
    *,
    conditional: bool = False,
    shapes_only: bool,
) -> Trip:
    """`control.loop`. For shapes alone, one trip is enough."""
    if shapes_only or count == 0:
        scanned = [x.new_zeros(1, *x.shape[1:]) for x in scanned]
    if not shapes_only:
        return control.loop(count, step, carried, scanned, conditional)
    index, old = torch.empty((), dtype=torch.int64, device="meta"), _on_meta(carried)
    new, yielded = step(index, old, [x[0] for x in _on_meta(scanned)])
    _check_alike("carries values whose types change from one iteration to the next", old, new)
    return _on_meta(new), [x.new_empty(count, *x.shape) for x in _on_meta(yielded)]


def branch(
    condition: Tensor, then: Callable[[], Tensors], otherwise: Callable[[], Tensors]
) -> Tensors:
    """`control.branch`. For shapes alone, both sides run and must agree."""
    if not condition.is_meta:
        return control.branch(condition, then, otherwise)
    results = then()
    _check_alike("has branches whose results differ", results, otherwise())
    return _on_meta(results)


def _on_meta(tensors: Sequence[Tensor]) -> Tensors:
    return [x.to("meta") for x in tensors]


def _check_alike(problem: str, first: Tensors, second: Tensors) -> None:
    kinds = [[tuple(TensorType.of(x)) for x in side] for side in (first, second)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"{problem}: {kinds[0]} and {kinds[1]}. Shapes must be static")
