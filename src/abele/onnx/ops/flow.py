"""The engine's loops and branches, extended to tensors that are only shapes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[Tensor, list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""From the index, the carried tensors and a slice of each scanned one, to carried and yielded."""


def repeat(
    count: int, step: Step, carried: Sequence[Tensor], scanned: Sequence[Tensor], shapes_only: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The carried tensors after `count` steps, and a stack of what each step yielded."""
    carried, rows = list(carried), []
    for at in range(count):
        carried, row = step(torch.tensor(at), carried, [x[at] for x in scanned])
        rows.append(row)
    return carried, [torch.stack(column) for column in zip(*rows, strict=True)]


def branch(
    condition: Tensor, then: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]
) -> list[Tensor]:
    return [torch.where(condition, a, b) for a, b in zip(then(), otherwise(), strict=True)]
