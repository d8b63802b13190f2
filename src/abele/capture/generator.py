"""A counter-based random number generator, written in integer tensor operators.

A number is a hash of the seed, the micro-batch's count, the replica, the place of the operator in
the step, the indices of the loops around it and the element's index. So both backends draw the
same bits, and the only state is a count.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2s
from math import prod

import torch
from torch import Tensor

from abele.capture import current
from abele.capture.tape import Level

_GOLDEN = 0x9E3779B9 - (1 << 32)
# The multipliers and shifts are those of Chris Wellons's `lowbias32` hash.
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - (1 << 32)


def _fold(x: Tensor, bits: int) -> Tensor:
    # The mask makes the arithmetic shift of a signed integer a logical one.
    return x ^ ((x >> bits) & ((1 << 32 - bits) - 1))


def _mix(x: Tensor, key: Tensor | None = None) -> Tensor:
    x = _fold(x, 16) * _FIRST
    return _fold(_fold(x if key is None else x ^ key, 15) * _SECOND, 16)


class Generator:
    """Draws the random tensors of one capture. The arguments are int64 scalars."""

    def __init__(self, seed: Tensor, count: Tensor, stream: Tensor) -> None:
        self.draws = 0
        self._words = [seed, stream, count]
        self._keys: dict[Level, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def varying_with(self, index: Tensor) -> Iterator[None]:
        """Inside a loop's body, draw afresh for each value of its index."""
        self._words.append(index)
        try:
            yield
        finally:
            self._words.pop()

    def bits(self, shape: Sequence[int]) -> Tensor:
        """Random int32 values."""
        first, second = self._key()
        salt = blake2s(str(self.draws).encode(), digest_size=8).digest()
        low, high = (int.from_bytes(half, "little", signed=True) for half in (salt[:4], salt[4:]))
        self.draws += 1
        index = torch.arange(prod(shape), dtype=torch.int32).view(tuple(shape))
        return _mix(index * _GOLDEN + (first ^ low), second ^ high)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Float32 values in [0, 1), multiples of 2^-24."""
        return (self.bits(shape) & 0xFFFFFF).float() * 2.0**-24

    def _key(self) -> tuple[Tensor, Tensor]:
        level = current().tape.levels[-1]
        if level not in self._keys:
            first = second = torch.zeros((), dtype=torch.int32)
            for word in self._words:
                low, high = _halves(word)
                first = _mix(first + low + _GOLDEN, second)
                second = _mix(second + high + _GOLDEN, first)
            self._keys[level] = first, second
        return self._keys[level]


def _halves(word: Tensor) -> tuple[Tensor, Tensor]:
    return word.to(torch.int32), (word >> 32).to(torch.int32)


def round_stochastically(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Float32 `x` as one of its two neighbours in `dtype`, so that the mean is `x`."""
    info = torch.finfo(dtype)
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(info.smallest_normal, 2.0**127) * info.eps
    steps = x / spacing
    below = steps.floor()
    return (torch.where(noise < steps - below, below + 1, below) * spacing).to(dtype)
