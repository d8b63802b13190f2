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
_LEAST_SAVING = 30_000
"""The characters of code that sharing must save. With literals, kernels are slightly faster."""


class Shared(NamedTuple):
    bodies: list[str]
    kernels: list[tuple[int, list[str]]]
    """For each kernel, the number of its body and its table."""


def marked(number: int | float, least: int = _SMALL) -> str:
    """C++ for a finite number that need not be a literal. Tables hold float64."""
    return f"`{number!r}`" if least <= abs(number) < 1 << 53 else repr(number)


def share(kernels: Sequence[str]) -> Shared:
    """The C++ for kernels with marks, as few functions if that saves much."""
    pieces = [_MARKED.split(kernel) for kernel in kernels]
    forms: dict[tuple[str, ...], list[int]] = {}
    for number, parts in enumerate(pieces):
        forms.setdefault((*parts[::2], *map(_kind, parts[1::2])), []).append(number)
    groups = list(forms.values())
    if sum(len(kernels[number]) for members in groups for number in members[1:]) < _LEAST_SAVING:
        groups = [[number] for number in range(len(kernels))]
    bodies, tables = list[str](), {}
    for members in groups:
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
