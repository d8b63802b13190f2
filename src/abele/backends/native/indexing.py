"""Integer arithmetic on loop counters: where in memory an element is.

An `Index` is a sum of multiples of atoms. A remainder is written with a quotient, as
x - n (x // n), so the pieces of a reshape cancel by themselves when they are put together again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class Axis:
    """A loop's counter."""

    __slots__ = ("extent", "high")
    low = 0

    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.high = extent - 1


@dataclass(frozen=True, slots=True)
class Quotient:
    """`index // divisor`, rounded down."""

    index: Index
    divisor: int
    low: int
    high: int


@dataclass(frozen=True, slots=True)
class Clamped:
    """`index`, or the nearer of `low` and `high` if it is not between them."""

    index: Index
    low: int
    high: int


@dataclass(frozen=True, slots=True)
class Lookup:
    """A position that depends on data. It is clamped, so no data can reach outside a buffer."""

    expr: Any
    """An expression, which this module never looks inside."""
    high: int
    low: int = 0


Atom = Axis | Quotient | Clamped | Lookup


class Index:
    """`constant` plus each atom times its coefficient. Immutable."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return dot((self, other), (1, 1))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return dot((self,), (factor,))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        rest = Index({a: c for a, c in self.terms.items() if c % divisor}, self.constant % divisor)
        result = Index(whole, self.constant // divisor)
        low, high = (bound // divisor for bound in rest.bounds())
        if low == high:
            return result + low
        atom, coefficient = next(iter(rest.terms.items()))
        if len(rest.terms) == 1 and coefficient == 1 and isinstance(atom, Quotient):
            return result + (atom.index + rest.constant * atom.divisor) // (atom.divisor * divisor)
        return result + Index({Quotient(rest, divisor, low, high): 1})

    def __mod__(self, modulus: int) -> Index:
        return self - self // modulus * modulus

    def bounds(self) -> tuple[int, int]:
        """Limits that the value never passes. It need not reach them."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
        return low, high

    def clamp(self, low: int, high: int) -> Index:
        least, most = self.bounds()
        if low <= least and most <= high:
            return self
        least, most = (min(max(bound, low), high) for bound in (least, most))
        return ZERO + least if least == most else Index({Clamped(self, least, most): 1})

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        """This index with some of its axes replaced."""
        if not self.terms:
            return self
        parts = [_substitute(atom, mapping) for atom in self.terms]
        return dot(parts, list(self.terms.values()), self.constant)

    def nested(self) -> Iterator[Quotient | Clamped | Lookup]:
        """The atoms other than axes, at any depth."""
        for atom in self.terms:
            if not isinstance(atom, Axis):
                yield atom
                if not isinstance(atom, Lookup):
                    yield from atom.index.nested()

    def sums(self) -> Iterator[Index]:
        """This index and those inside its atoms."""
        yield self
        yield from (atom.index for atom in self.nested() if not isinstance(atom, Lookup))

    def slope(self, axis: Axis) -> float:
        """Roughly how far one step along `axis` moves, or 0 if it does not."""
        if axis in self.terms:
            return abs(self.terms[axis])
        slopes = (
            abs(c) * atom.index.slope(axis) / (atom.divisor if isinstance(atom, Quotient) else 1)
            for atom, c in self.terms.items()
            if isinstance(atom, Quotient | Clamped)
        )
        return max(slopes, default=0)


ZERO = Index({})

Position = tuple[Index, ...]
"""An index for each dimension of a tensor."""


def dot(indices: Sequence[Index], factors: Sequence[int], constant: int = 0) -> Index:
    """`constant` plus each index times its factor."""
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, factors, strict=True):
        constant += index.constant * factor
        for atom, coefficient in index.terms.items():
            total = terms.get(atom, 0) + coefficient * factor
            if total:
                terms[atom] = total
            else:
                terms.pop(atom, None)
    return Index(terms, constant)


def counter(axis: Axis) -> Index:
    """The index that is just `axis`."""
    return Index({axis: 1}) if axis.extent > 1 else ZERO


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor without gaps, whose dimensions lie in `order`, outermost first."""
    strides, size = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = size
        size *= shape[dim]
    return tuple(strides)


def flatten(axes: Sequence[Axis]) -> Index:
    """The number of an iteration of loops over `axes`."""
    return dot([counter(axis) for axis in axes], dense_strides([axis.extent for axis in axes]))


def _substitute(atom: Atom, mapping: Mapping[Axis, Index]) -> Index:
    if isinstance(atom, Quotient):
        return atom.index.substitute(mapping) // atom.divisor
    if isinstance(atom, Clamped):
        return atom.index.substitute(mapping).clamp(atom.low, atom.high)
    if isinstance(atom, Axis) and atom in mapping:
        return mapping[atom]
    return Index({atom: 1})
