"""Packed sequences whose lengths are constants, as the moves of rows that they then are.

Torch reads lengths and batch sizes straight from memory, so they stay real tensors in a capture.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import current
from abele.ir.graph import Rules


def _real(lengths: Tensor) -> Tensor:
    return current().data_of(lengths, "A packed sequence, for its lengths,")


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    lengths = _real(lengths)
    with current().paused():
        rows = torch.arange(steps.shape[:2].numel()).view(steps.shape[:2])
        rows, sizes = torch_private.pack_padded(rows, lengths, False)
    return steps.flatten(0, 1).index_select(0, rows), sizes


def _pad(
    data: Tensor, sizes: Tensor, batch_first: bool, fill: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes, count = _real(sizes), len(data)
    with current().paused():
        rows = torch.arange(count)
        rows, lengths = torch_private.pad_packed(rows, sizes, batch_first, count, total_length)
    return functional.pad(data, [0, 0] * (data.dim() - 1) + [0, 1], value=fill)[rows], lengths


def _with_real_sizes(layers: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 4 or isinstance(args[3], bool):
            return NotImplemented
        return layers(args[0], _real(args[1]), *args[2:], **kwargs)

    return call


PACKED: Rules = {
    torch_private.pack_padded: _pack,
    torch_private.pad_packed: _pad,
    **{f: _with_real_sizes(f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
"""What capture calls in place of each function. NotImplemented means to call the original."""
