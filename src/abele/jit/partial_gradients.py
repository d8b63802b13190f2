"""Gradients that stop at their sources, for a function that is one node of a larger graph."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abele.base.torch_private import without_gradient_hooks


def partial_gradients(
    results: Sequence[Tensor], sources: Sequence[Tensor], seeds: Sequence[Any], create_graph: bool
) -> Sequence[Tensor | None]:
    """Nothing passes through one source to another, and the sources' hooks are left for later."""
    with ExitStack() as hooks:
        for source in sources:
            hooks.enter_context(without_gradient_hooks(source))
            if source.grad_fn is not None:
                hooks.enter_context(
                    source.grad_fn.register_prehook(partial(_cut, source.output_nr))
                )
        return torch.autograd.grad(results, sources, seeds, True, create_graph, allow_unused=True)


def _cut(position: int, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*grads[:position], None, *grads[position + 1 :])
