"""The time loops of recurrent layers, as calls of the kernel library."""

from collections.abc import Sequence

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import dense, scratch, writing
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers
from abele.backends.native.tasks import Call, Pointer
from abele.backends.native.values import Value

_CELLS = ("lstm", "gru", "tanh", "relu")
"""As kernels.h numbers them."""


def _loop(
    builder: Builder,
    function: str,
    cell: str,
    steps: Sequence[int],
    weight: Value,
    operands: Sequence[Value | None],
) -> list[Value]:
    """`steps` is the number of steps and the number of sequences."""
    pointers: list[Pointer | None] = [dense(builder, operand) for operand in operands]
    results = [builder.empty(result.shape, torch.float32) for result in builder.result]
    shared = scratch(builder, library.recurrent_shared_size(weight.shape))
    shape = [_CELLS.index(cell), *steps, weight.shape[1]]
    arguments = [shape, *pointers, *map(writing, results), shared]
    builder.add(Call(function, arguments, steps[0] * steps[1] * weight.size))
    return [finish(builder, result, place) for place, result in enumerate(results)]


@lowers("abele::recurrent")
def _forward(
    builder: Builder, cell: str, inputs: Value, initial: Value, weight: Value, bias: Value | None
) -> list[Value]:
    operands = [inputs, initial, weight, bias]
    return _loop(builder, "recurrent_forward", cell, inputs.shape[:2], weight, operands)


@lowers("abele::recurrent_backward")
def _backward(builder: Builder, cell: str, *operands: Value) -> list[Value]:
    d_hidden, *_, weight = operands
    return _loop(builder, "recurrent_backward", cell, d_hidden.shape[:2], weight, operands)
