"""C++ for the loops and statements of one nest."""

from collections.abc import Callable, Iterable, Sequence
from math import isfinite, isinf, isnan
from typing import NamedTuple

import torch

from abele.backends.native.expressions import WIDE, Buffer, Expr, has_short_nans, identity, load
from abele.backends.native.indexing import Atom, Axis, Clamped, Index, Lookup, Quotient, counter
from abele.backends.native.loops import Loop, count
from abele.backends.native.sharing import marked

TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "Byte",
    torch.uint8: "UnsignedByte",
    torch.bool: "bool",
}
WIDEST = 16
"""A multiple of the number of lanes on every processor."""

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
_VECTORS = {torch.float32: "vf", torch.float64: "vd", torch.int64: "vl"}
_UNROLLED = 4
_SHORT = 24
"""The statements up to which masks would be much of a loop's work, so that it pays to repeat it."""
_FETCHED = 1 << 20
"""The bytes from which a buffer is unlikely to be in the second-level cache."""
_LARGEST_BLOCK = _LARGEST_STEP = 1 << 15
_MANY_STEPS, _LONG_ROW = 16, 256
_ROW = 1
"""The level inside the loop over rows."""
_PREFIX = {"neg": "-", "not": "~"}
_ACROSS = {"add": "sum", "mul": "product", "maximum": "max", "minimum": "min"}

Address = Callable[[Buffer, Index], tuple[str, Index] | None]
"""Gives the pointer and the index to use for an element, or None if it needs no memory."""


class Term(NamedTuple):
    """A C++ expression, the number of loops that it must be inside, and whether it has lanes."""

    text: str
    level: int = 0
    vector: bool = False


class Columns(NamedTuple):
    """The part of the last kept axis to run."""

    begin: str
    end: str
    whole: bool
    """Whether it is cut only between vectors."""


class Body:
    """Statements for the loops of `leader`, each as far out as it can go, and computed once.

    `outer` names the axes that an enclosing loop over rows gives.
    """

    def __init__(
        self,
        leader: Loop,
        outer: dict[Axis, str],
        columns: Columns | None,
        address: Address,
    ) -> None:
        self._axes = [axis for axis in leader.axes if axis not in outer]
        self._kept = _ROW + len(self._axes) - len(leader.serial)
        self._lanes = leader.last if leader.vectorised and leader.last not in outer else None
        if self._lanes and leader.lanes_kept and self._lanes.extent <= WIDEST:
            # Its loop has one turn, so outermost it lets all that depends on it alone be hoisted.
            self._axes.sort(key=lambda axis: axis is not self._lanes)
        elif leader.scatter and leader.lanes_kept:
            self._axes.sort(key=lambda axis: axis is leader.last)  # Whole rows, one after another.
        self._bounds = {leader.kept[-1]: columns[:2]} if columns else {}
        self._address, self._leader = address, leader
        self._counters = {axis: Term(text, _ROW) for axis, text in outer.items()}
        self._counters |= {axis: Term(f"i{n}", n) for n, axis in enumerate(self._axes, _ROW + 1)}
        uneven = columns and not columns.whole
        self._ragged = bool(self._lanes and (uneven or self._lanes.extent % WIDEST))
        self._count = "n" if self._ragged else "W"
        self._opening: list[list[str]] = [[] for _ in range(_ROW + len(self._axes) + 1)]
        self._stores: list[str] = []
        self._closing: list[str] = []
        self._names: dict[str, Term] = {}
        self._stored: dict[Buffer, Term] = {}
        self._terms: dict[Expr, Term] = {}
        self._now: dict[Index, Index] = {}

    def add(self, loop: Loop) -> None:
        """Append `loop`, which is over the same axes."""
        self._terms, self._now = {}, loop.now
        term = self._term(loop.expr)
        if loop.reduces:
            self._reduce(loop, term)
        elif loop.scatter and loop.combine:
            old = self._access("get", loop.target, loop.index)
            total = _applied(loop.combine, [old.text, self._as(old.vector, term, loop.expr).text])
            self._stores.append(self._store(loop, Term(total, vector=old.vector)))
        else:
            self._stored[loop.target] = term
            if self._address(loop.target, loop.index):
                self._stores.append(self._store(loop, self._unrounded(loop)))

    def invariants(self) -> list[str]:
        return self._opening[0]

    def lines(self) -> list[str]:
        """The statements for one row, which need those of `invariants` before them."""
        lines = self._stores  # They come last, so that a result may take the place of an input.
        for level in reversed(range(_ROW, len(self._opening))):
            lines = self._opening[level] + lines + (self._closing if level == self._kept else [])
            if level > _ROW:
                lines = self._looped(self._axes[level - _ROW - 1], lines)
        return lines

    def _looped(self, axis: Axis, body: list[str]) -> list[str]:
        name = self._counters[axis].text
        begin, end = self._bounds.get(axis, ("0", marked(axis.extent)))

        def loop(first: str, last: str, step: str, *opening: str) -> list[str]:
            header = f"for (i64 {name} = {first}; {name} < {last}; {name} += {step}) {{"
            return [header, *indented([*opening, *body]), "}"]

        if axis is not self._lanes:
            short = not self._lanes and axis is self._axes[-1] and axis.extent <= _UNROLLED
            return [f"#pragma GCC unroll {_UNROLLED}"] * short + loop(begin, end, "1")
        if not self._ragged:
            return loop(begin, end, "W")
        if (axis.extent < WIDEST and axis not in self._bounds) or (
            axis in self._bounds and len(body) > _SHORT
        ):
            return loop(begin, end, "W", f"const int n = lanes_left({end} - {name});")
        left = f"u64({end} - {begin}) % W" if axis in self._bounds else f"{end} % W"
        whole = f"{end} - i64({left})" if axis in self._bounds else f"{end} / W * W"
        tail = loop(whole, end, "W", f"const int n = {left};")
        return loop(begin, whole, "W", "constexpr int n = W;") + tail

    def _unrounded(self, loop: Loop) -> Term:
        """What to store, without a last rounding that storing does anyway."""
        expr = loop.expr
        rounds = expr.op == "narrow" and expr.detail == loop.target.dtype
        return self._term(expr.args[0] if rounds else expr)

    def _reduce(self, loop: Loop, term: Term) -> None:
        combine, vector, dtype = loop.combine or "", bool(self._lanes), loop.expr.dtype
        start = self._as(vector, Term(_literal(identity(combine, dtype))), loop.expr).text
        across = vector and not loop.lanes_kept
        total, each = f"total{len(self._closing)}", self._as(vector, term, loop.expr).text
        if across and self._ragged:
            each = f"({_chosen(['lane_numbers() < n', each, start], dtype in WIDE)})"
        self._opening[self._kept].append(f"{_type(dtype, vector)} {total} = {start};")
        self._opening[-1].append(f"{total} = {_applied(combine, [total, each])};")
        result = Term(f"{_ACROSS[combine]}_lanes({total})") if across else Term(total, 0, vector)
        self._closing.append(self._store(loop, result))

    def _store(self, loop: Loop, term: Term) -> str:
        vector = self._lanes in loop.index.terms
        stored = self._as(vector, term, loop.expr)
        return self._access("put", loop.target, loop.index, stored).text + ";"

    def _access(self, verb: str, buffer: Buffer, index: Index, *stored: Term) -> Term:
        place = self._address(buffer, index)
        if place is None:
            raise ValueError("A buffer that has no memory is used outside its nest.")
        offset = self._index(place[1])
        stride = place[1].terms.get(self._lanes, 0) if self._lanes else 0
        if self._lanes and stride == 1 and buffer.bytes >= _FETCHED:
            if self._is_time_step(place[1]):
                self._fetch(f"{place[0]} + {offset.text} + {marked(self._lanes.extent)}")
            elif after := self._next_scattered_row(place[1]):
                self._fetch(f"{place[0]} + {self._index(after).text}", nearness=3)
        arguments = [f"{place[0]} + {offset.text}", *(term.text for term in stored)]
        arguments += [self._count] * (stride != 0) + [str(stride)] * (stride not in (0, 1))
        return Term(f"{verb}({', '.join(arguments)})", offset.level, stride != 0)

    def _fetch_ahead(self, buffer: Buffer, index: Index) -> None:
        """While going down the columns of a block, fetch the next in the order of its memory."""
        if len(self._axes) < 2 or buffer.bytes < _FETCHED or self._bounds:
            return
        columns, rows = self._axes[-2:]
        terms, size = dict(index.terms), columns.extent * rows.extent
        is_block = (terms.pop(columns, 0), terms.pop(rows, 0)) == (1, columns.extent)
        if columns is not self._lanes or not is_block or size not in terms.values():
            return
        after = Index(terms | {columns: rows.extent}, index.constant + size)
        if (
            columns.extent > WIDEST
            and size <= _LARGEST_BLOCK
            and (place := self._address(buffer, after))
        ):
            at = f"{place[0]} + {self._index(place[1]).text} + {self._counters[rows].text} * W"
            self._fetch(at)

    def _is_time_step(self, index: Index) -> bool:
        """Whether `index` takes a short piece of each of some long rows, as `x[:, t]` does.

        The next pieces are likely to be wanted soon, and no processor foresees that.
        """
        if count(self._leader.axes) > _LARGEST_STEP or any(index.nested()):
            return False
        steps = [step for axis, step in index.terms.items() if axis is not self._lanes]
        return bool(steps and self._lanes and min(steps) >= _MANY_STEPS * self._lanes.extent)

    def _next_scattered_row(self, index: Index) -> Index | None:
        """`index` for the next turn of a scatter of long rows, if it looks their places up."""
        leader, terms = self._leader, dict(index.terms)
        if not (leader.scatter and leader.serial and leader.kept[-1].extent >= _LONG_ROW):
            return None
        turn = leader.serial[-1]
        following = {turn: (counter(turn) + 1).clamp(0, turn.high)}
        for atom in index.terms:
            if isinstance(atom, Lookup) and atom.expr.op == "load":
                at = self._now[atom.expr.index].substitute(following)
                self._now = self._now | {at: at}
                terms[Lookup(load(atom.expr.detail, at), atom.high)] = terms.pop(atom)
        return None if terms == index.terms else Index(terms, index.constant)

    def _fetch(self, address: str, nearness: int = 2) -> None:
        if (line := f"__builtin_prefetch({address}, 0, {nearness});") not in self._opening[-1]:
            self._opening[-1].append(line)

    def _index(self, index: Index) -> Term:
        """The value of `index`, in the first lane if it has lanes."""
        atoms = [(self._atom(atom), coefficient) for atom, coefficient in index.terms.items()]
        atoms.sort(key=lambda pair: (pair[0].level, pair[0].text))
        parts = [atom.text if c == 1 else f"{atom.text} * {marked(c)}" for atom, c in atoms]
        if index.constant or not parts:
            parts.append(marked(index.constant))
        text = parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"
        return Term(text, max((atom.level for atom, _ in atoms), default=0))

    def _atom(self, atom: Atom) -> Term:
        if isinstance(atom, Axis):
            return self._counters[atom]
        inner = self._term(atom.expr) if isinstance(atom, Lookup) else self._index(atom.index)
        if isinstance(atom, Quotient):
            text = f"floor_divide({inner.text}, {atom.divisor})"
            text = f"{inner.text} / {atom.divisor}ull" if atom.low >= 0 else text
        elif isinstance(atom, Clamped | Lookup):
            text = f"between({inner.text}, {atom.low}, {atom.high})"
        return self._named("i64", Term(text, inner.level))

    def _term(self, expr: Expr) -> Term:
        if expr not in self._terms:
            self._terms[expr] = self._computed(expr)
        return self._terms[expr]

    def _computed(self, expr: Expr) -> Term:
        if expr.op == "constant":
            return Term(_literal(expr))
        if expr.op == "load" and expr.detail in self._stored:
            return self._stored[expr.detail]
        if expr.index is None:
            term = self._operation(expr)
        elif expr.op == "load":
            term = self._access("get", expr.detail, self._now[expr.index])
            self._fetch_ahead(expr.detail, self._now[expr.index])
        else:
            term = self._counted(self._now[expr.index])
        return self._named(_type(expr.dtype, term.vector), term)

    def _counted(self, index: Index) -> Term:
        first = self._index(index)
        if self._lanes and self._lanes in index.terms:
            steps = f"lane_numbers() * {index.terms[self._lanes]}"
            return Term(f"int({first.text}) + {steps}", first.level, True)
        return first

    def _operation(self, expr: Expr) -> Term:
        terms = [self._term(arg) for arg in expr.args]
        vector = any(term.vector for term in terms)
        texts = [
            self._as(vector, term, arg).text for term, arg in zip(terms, expr.args, strict=True)
        ]
        if expr.op == "narrow" and expr.detail == torch.bfloat16 and has_short_nans(expr.args[0]):
            text = f"nearest_bfloat({texts[0]})"
        elif expr.op == "narrow":
            text = f"narrow<{TYPES[expr.detail]}>({texts[0]})"
        elif expr.op == "cast":
            text = _converted(texts[0], expr.args[0].dtype, expr.dtype, vector)
        elif expr.op == "where":
            text = _chosen(texts, vector and expr.dtype in WIDE)
        else:
            text = _applied(expr.op, texts)
        return Term(text, max(term.level for term in terms), vector)

    def _as(self, vector: bool, term: Term, expr: Expr) -> Term:
        """`term`, in every lane if `vector`."""
        if term.vector or not vector:
            return term
        text = f"splat(-int({term.text}))" if expr.dtype == torch.bool else f"splat({term.text})"
        return self._named(_type(expr.dtype, True), Term(text, term.level, True))

    def _named(self, kind: str, term: Term) -> Term:
        key = f"{kind} {term.text}"
        if key not in self._names:
            self._names[key] = named = term._replace(text=f"v{len(self._names)}")
            self._opening[term.level].append(f"const {kind} {named.text} = {term.text};")
        return self._names[key]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _type(dtype: torch.dtype, vector: bool) -> str:
    return _VECTORS.get(dtype, "vi") if vector else TYPES[dtype]


def _chosen(texts: Sequence[str], wide: bool) -> str:
    return ("select({}, {}, {})" if wide else "{} ? {} : {}").format(*texts)


def _applied(op: str, texts: Sequence[str]) -> str:
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(texts)
    return f"{_PREFIX.get(op, f'abele::{op}')}({', '.join(texts)})"


def _converted(text: str, source: torch.dtype, target: torch.dtype, vector: bool) -> str:
    if not vector:
        return f"{TYPES[target]}({text})"
    if source == torch.bool:
        return f"{text} & 1"
    if source in WIDE or target in WIDE:
        return f"convert<{TYPES[target]}, {TYPES[source]}>({text})"
    return f"to_float({text})" if target == torch.float32 else f"to_int({text})"


def number_text(number: bool | int | float) -> str:
    if isinstance(number, bool):
        return str(number).lower()
    if isinstance(number, int):
        return f"{number}" if number > -(1 << 63) else f"{number + 1} - 1"
    if isnan(number):
        return "kNaN"
    return f"{'-' * (number < 0)}kInfinity" if isinf(number) else repr(number)


def _literal(expr: Expr) -> str:
    if isinstance(expr.detail, float) and isfinite(expr.detail):
        return f"{TYPES[expr.dtype]}({marked(expr.detail, least=0)})"
    return f"{TYPES[expr.dtype]}({number_text(expr.detail)})"
