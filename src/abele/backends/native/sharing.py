"""Lets kernels that differ only in their sizes share a function, which saves compiling.

The code of a kernel marks the numbers that could as well be read as it runs. Those that differ
among kernels of one form go in a table, whose address comes just before the kernel's arguments.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

OPENING = "`numbers`"
"""A line at the start of each C++ function, at which the numbers may be read."""

_MARKED = re.compile(r"`(-?\d[^`]*)`")
_OPENING_LINE = re.compile(rf" *{OPENING}\n")
_SMALL = 16
"""Smaller sizes are usually literals, since compilers unroll loops by them."""
_LARGE_PROGRAM = 100_000
"""The characters of code from which kernels share. With literals they are slightly faster."""


class Shared(NamedTuple):
    bodies: list[str]
    kernels: list[tuple[int, list[str]]]
    """For each kernel, the number of its body and its table."""


def marked(number: int | float, least: int = _SMALL) -> str:
    """C++ for a finite number that need not be a literal. Tables hold float64."""
    return f"`{number!r}`" if least <= abs(number) < 1 << 53 else repr(number)


def share(kernels: Sequence[str]) -> Shared:
    """The C++ for kernels with marks, as few functions if there is much of it."""
    is_large = sum(map(len, kernels)) >= _LARGE_PROGRAM
    pieces = [_MARKED.split(kernel) for kernel in kernels]
    forms: dict[object, list[int]] = {}
    for number, parts in enumerate(pieces):
        form = (*parts[::2], *map(_kind, parts[1::2]))
        forms.setdefault(form if is_large else number, []).append(number)
    bodies, tables = list[str](), {}
    for members in forms.values():
        parts = list(pieces[members[0]])
        columns: dict[tuple[str, ...], int] = {}
        for place in range(1, len(parts), 2):
            column = tuple(pieces[member][place] for member in members)
            if len(set(column)) > 1:
                parts[place] = f"s{columns.setdefault(column, len(columns))}"
        for row, member in enumerate(members):
            tables[member] = len(bodies), [column[row] for column in columns]
        reads = "".join(
            f"  const {_kind(column[0])} s{i} = ((const double*)a[-1])[{i}];\n"
            for i, column in enumerate(columns)
        )
        bodies.append(_OPENING_LINE.sub(reads, "".join(parts)))
    return Shared(bodies, [tables[number] for number in range(len(kernels))])


def _kind(number: str) -> str:
    return "i64" if number.lstrip("-").isdigit() else "double"
