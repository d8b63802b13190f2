"""The pieces of work, other than loops, that a segment is lowered to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from abele.backends.native.expressions import Buffer
from abele.backends.native.loops import NO_ORIGIN, Loop, Origin


class Pointer(NamedTuple):
    """An argument of a library call: the address of an element of a buffer."""

    buffer: Buffer
    offset: int = 0
    written: bool = False
    as_floats: bool = False
    """Whether the library takes it as floats, whatever it holds."""


class Matrix(NamedTuple):
    """A result that a library call hands to an epilogue in blocks."""

    buffer: Buffer
    rows: int
    """In each matrix of the batch."""
    columns: int
    optional: bool
    """Whether the call can do without memory for it."""


class Rows(NamedTuple):
    """How a call can run in bands: in equal ones, if their number divides `total`."""

    total: int
    most: int
    """With more bands it would be slow, or would read beyond the next band."""
    buffers: Sequence[Buffer]
    """Those of which each band touches only its own part."""
    near: Buffer | None = None
    """One of them, of which a band also reads the parts on each side, within its image."""
    images: int = 0


@dataclass(eq=False)
class Call:
    """A call of `function(team, *arguments)` in the kernel library.

    An argument is a number, a `Pointer`, None for a null one, a function's name, or a list for a
    struct.
    """

    function: str
    arguments: Sequence[Any]
    work: int
    """Roughly how many multiply-adds it takes as long as."""
    matrix: Matrix | None = None
    extras: Sequence[str] = ()
    """Other parts of the library that it needs for these arguments."""
    rows: Rows | None = None
    origin: Origin = NO_ORIGIN

    @cached_property
    def reads(self) -> list[Buffer]:
        return [pointer.buffer for pointer in _pointers(self.arguments) if not pointer.written]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [pointer.buffer for pointer in _pointers(self.arguments) if pointer.written]


@dataclass(eq=False)
class Check:
    """A fault with `message`, unless the int32 in `flag` is nonzero."""

    flag: Buffer
    message: str
    origin: Origin = NO_ORIGIN

    @property
    def reads(self) -> list[Buffer]:
        return [self.flag]

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(frozen=True)
class Dense:
    """A contiguous tensor that PyTorch reads or writes."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(eq=False)
class Fallback:
    """An operator that PyTorch runs. `Dense` stands for a tensor, and None for an unused result."""

    operator: Any
    args: Any
    kwargs: Any
    results: Any
    has_effect: bool
    origin: Origin = NO_ORIGIN

    @cached_property
    def reads(self) -> list[Buffer]:
        return _buffers((self.args, self.kwargs))

    @cached_property
    def writes(self) -> list[Buffer]:
        return _buffers(self.results)


Task = Loop | Call | Check | Fallback


def _pointers(arguments: Sequence[Any]) -> Iterator[Pointer]:
    for argument in arguments:
        if isinstance(argument, Pointer):
            yield argument
        elif isinstance(argument, list):
            yield from _pointers(argument)


def _buffers(structure: Any) -> list[Buffer]:
    found: list[Any] = []
    fx.node.map_aggregate(structure, found.append)
    return [item.buffer for item in found if isinstance(item, Dense)]
