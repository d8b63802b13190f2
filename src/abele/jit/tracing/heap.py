"""The Python objects that were there before the call: what a step reads of them, and writes.

Each read adds a line to the checks, which follows the same path again, so a variant holds none of
the user's objects and serves any that are alike. Each write is undone when the capture ends.
"""

import functools
import gc
import types
import weakref
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from abele.capture import Traced
from abele.jit import places
from abele.jit.places import ATTRIBUTE, CONTENTS, ITEM, MISSING, Place, Saved
from abele.jit.script import listed
from abele.jit.tracing import kinds
from abele.jit.tracing.kinds import NUMBERS, Kind, UnreadTexts, is_value, kind_of, same
from abele.jit.tracing.numbers import MARK, TEXT, Array, Numbers, Symbol, is_symbol
from abele.jit.wrappers import call_back

MOST_CHECKS = 200_000
_MOST_ITEMS = 10_000
_TOLD_APART = (Kind.TUPLE, Kind.FIXED, Kind.TENSOR)
"""What other checks keep distinct, or need not."""
_EXACT = (dict, OrderedDict, list, deque)


@dataclass(eq=False)
class Known:
    """An object from outside, and the variable of the checks that holds it."""

    item: Any
    name: str
    label: str
    kind: Kind
    read: dict[Any, Any] = field(default_factory=dict)
    """What the step was given for each key or attribute that it read before any write."""
    written: dict[Any, None] = field(default_factory=dict)
    removed: set[Any] = field(default_factory=set)
    appended: list[Any] = field(default_factory=list)
    keys: list[Any] | None = None
    """The keys that a dict had before its first write."""
    writes: int = 0
    whole: bool = False
    rewritten: bool = False
    behind: bool = False
    """Whether a call that changes it has been put off."""
    sampled: bool = False
    """Whether it is a list that was read at a position which changes."""
    compared: bool = False
    """Whether it matters that it is none of the other objects."""
    attributes: bool = False
    """Whether it is the `__dict__` of an object or a module."""

    @property
    def changed(self) -> bool:
        return bool(self.written or self.appended or self.rewritten)


class Heap:
    def __init__(self, numbers: Numbers) -> None:
        self.numbers, self.recorder, self.attempt = numbers, numbers.recorder, numbers.attempt
        self.checks = self.attempt.checks
        self.known: dict[int, Known] = {}
        self.saved = Saved([])
        self.fresh: dict[int, Any] = {}
        """The cells, functions and classes that the step made. Any other is from outside."""
        self.afterwards: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        """The calls that only show something, which are made once the program has run."""
        self.sources: dict[int, Any] = {}
        """The generators' frames, iterable objects and callbacks whose items C code looks at."""
        self._tables: dict[type, Any] = {}
        self._kept: list[Any] = []  # So that no `id` is used again.

    def find(self, item: Any) -> Known | None:
        return self.known.get(id(item))

    def label(self, known: Known, key: Any) -> str:
        """A name for a place, for messages and for knowing it again in a later capture."""
        if not is_value(key):
            owner = self.find(key)
            return f"{known.label}[{owner.label if owner else '...'}]"
        if known.kind is Kind.CONTAINER and not known.attributes:
            return f"{known.label}[{key!r}]"
        if key == "cell_contents":
            return known.label
        return f"{known.label}.{key}" if known.label else str(key)

    def root(self, item: Any, label: str, attributes: bool = False) -> Known:
        """An object that is the same in every call, such as a class or a module's globals."""
        if id(item) not in self.known:
            name = self.checks.constant(item)
            self.known[id(item)] = Known(item, name, label, kind_of(item), attributes=attributes)
        return self.known[id(item)]

    def meet(self, item: Any, expression: str, label: str, replace: bool = True) -> Any:
        """Check that `expression` gives the like of `item`. Return what the step is to be given."""
        checks, kind = self.checks, kind_of(item)
        if len(checks.lines) > MOST_CHECKS:
            self.attempt.refuse("The function reads too many Python objects")
        if type(item) in NUMBERS and replace and self.attempt.history.varies(label, item):
            return self.numbers.early(item, expression, label)
        if replace and kinds.is_texts(item) and self.attempt.history.varies(label, item):
            item, name = UnreadTexts(item), checks.bind(expression, label)
            checks.require(f"type({name}) is tuple", label)
            self.known[id(item)] = Known(item, name, label, kind)
        elif item is MISSING or item is None or type(item) is bool:
            checks.require(f"{expression} is {checks.constant(item)}", label)
        elif kind is Kind.VALUE or (is_value(item) and not self._varies(item, label)):
            name, constant = checks.bind(expression, label), checks.constant(item)
            checks.require(f"{name} is {constant} or {checks.call(same, name, constant)}", label)
        elif kind is not Kind.TUPLE and (known := self.find(item)):
            checks.require(f"{expression} is {known.name}", label)
            return known.item
        elif kind is Kind.FIXED or kinds.is_c_function(item):
            constant = checks.constant(item)
            sign = "==" if kinds.is_c_function(item) else "is"
            checks.require(f"{expression} {sign} {constant}", label)
            self.root(item, label)
        else:
            return self._enter(item, checks.bind(expression, label), label, replace)
        return item

    def _varies(self, item: Any, label: str) -> bool:
        if type(item) is tuple:
            return any([self._varies(part, f"{label}[{n}]") for n, part in enumerate(item)])  # noqa: C419
        return type(item) in NUMBERS and self.attempt.history.varies(label, item)

    def _enter(self, item: Any, name: str, label: str, replace: bool) -> Any:
        checks, kind = self.checks, kind_of(item)
        # Tensors are checked together at the end, and torch has a great many tables of hooks.
        is_hooks = type(item) is OrderedDict and label.endswith("_hooks")
        if kind is not Kind.TENSOR and not is_hooks:
            checks.require(f"type({name}) is {checks.constant(type(item))}", label)
        known = self.known[id(item)] = Known(item, name, label, kind)
        if kind is Kind.TENSOR:
            known.item = self.recorder.meet(item, name, label, replace).tensor
            if known.item is not item and not replace:
                self.attempt.refuse(f"{label} has a history of gradients")
        elif kind is Kind.TUPLE:
            checks.require(f"len({name}) == {len(item)}", f"the length of {label}")
            given = [
                self.meet(part, f"{name}[{number}]", f"{label}[{number}]", replace)
                for number, part in enumerate(tuple.__iter__(item))
            ]
            if any(new is not old for new, old in zip(given, item, strict=True)):
                structure = hasattr(item, "n_fields")
                known.item = type(item)(given) if structure else tuple.__new__(type(item), given)
        elif kind is Kind.WRAPPER:
            for part in kinds.parts(item):
                own = "self" if (label, part) == ("function", "__self__") else f"{label}.{part}"
                self.meet(getattr(item, part), f"{name}.{part}", own, replace=False)
        elif type(item) in weakref.ProxyTypes:
            self.meet(kinds.referent(item), checks.call(kinds.referent, name), label, replace=False)
        elif kind is Kind.FUNCTION:
            code, scope = map(checks.constant, (item.__code__, item.__globals__))
            checks.require(f"{name}.__code__ is {code} and {name}.__globals__ is {scope}", label)
        self.known[id(known.item)] = known
        self._kept.append(item)
        return known.item

    def expression(self, item: Any) -> str | None:
        """How the checks get `item`, unless the step made it."""
        if is_symbol(item):
            item = self.numbers.fix(item)
        if isinstance(item, str) and MARK in item:
            self.use(item)
        if is_value(item):
            return self.checks.constant(item)
        if known := self.find(item):
            return known.name
        if type(item) is tuple:
            names = list(map(self.expression, item))
            return None if None in names else listed(names)
        return self.checks.constant(item) if kind_of(item) is Kind.FIXED else None

    def _key(self, known: Known, key: Any) -> Any:
        """`key` without symbols. For a sequence, MISSING if it is not a plain position."""
        self.use_key(key)
        key = self.numbers.fix(key)
        if type(key) is tuple:
            return (
                tuple(self._key(known, part) for part in key)
                if hasattr(known.item, "keys")
                else MISSING
            )
        if isinstance(known.item, dict):
            return key
        length = places.base_of(known.item).__len__(known.item)
        return key if type(key) is int and -length <= key < length else MISSING

    def read_item(self, known: Known, key: Any) -> None:
        if known.rewritten:
            return None
        container, key = known.item, self._key(known, key)
        if isinstance(container, set) or key is MISSING:
            return self.read_all(known)
        if not isinstance(container, dict):
            if -len(known.appended) <= key < 0:
                return None
            if known.changed or known.whole or (key < 0 and known.read):
                return self.read_all(known)
        if key in known.read or key in known.written:
            return None
        if (expression := self.expression(key)) is None:
            by_identity = type(key).__hash__ in (object.__hash__, Tensor.__hash__)
            return None if by_identity else self.read_all(known)
        return self._read_item(known, key, expression)

    def _read_item(self, known: Known, key: Any, expression: str) -> None:
        container, checks = known.item, self.checks
        label = self.label(known, key)
        place = Place(ITEM, container, key)
        if (value := place.get()) is MISSING and type(container) in _EXACT:
            checks.require(f"{expression} not in {known.name}", label)
            known.read[key] = MISSING
        elif type(container) in _EXACT:
            self._read(known, place, value, f"{known.name}[{expression}]", label)
        else:
            getter = dict.get if isinstance(container, dict) else places.get_item
            extra = [checks.constant(MISSING)] * isinstance(container, dict)
            self._read(
                known, place, value, checks.call(getter, known.name, expression, *extra), label
            )

    def _read(self, known: Known, place: Place, value: Any, expression: str, label: str) -> None:
        known.read[place.key] = given = self.meet(value, expression, label)
        if given is not value:
            self.saved.add(place)
            place.set(given)

    def read_all(self, known: Known) -> None:
        """The step has seen every key and element, but not necessarily what those hold."""
        if known.whole or known.rewritten:
            return
        known.whole, container, name = True, known.item, known.name
        base, checks = places.base_of(container), self.checks
        if base.__len__(container) > _MOST_ITEMS:
            self.attempt.refuse(f"All of the long {base.__name__} {known.label} is read")
        if base is deque and known.appended and container.maxlen is not None:
            self.attempt.refuse(f"The bounded deque {known.label} is read after it is added to")
        if base in (list, deque):
            length = base.__len__(container) - len(known.appended)
            self._require_length(known, length)
            for table in known.read, known.written:
                table.update({k + length: table.pop(k) for k in list(table) if k < 0})
            for number in range(length):
                if number not in known.read and number not in known.written:
                    self._read_item(known, number, str(number))
            return
        keys = list(base.__iter__(container)) if known.keys is None else known.keys
        own = name if type(container) is base else checks.call(base.__iter__, name)
        if not keys:
            self._require_length(known, 0)
        elif all(type(key) is str for key in keys):
            checks.require(f"tuple({own}) == {checks.constant(tuple(keys))}", known.label)
        else:
            self.meet(tuple(keys), f"tuple({own})", f"the keys of {known.label}", replace=False)
        for key in keys if base is not set else ():
            if key not in known.read and key not in known.written:
                self._read_item(known, key, self.expression(key) or "")

    def _length(self, known: Known) -> str:
        base = places.base_of(known.item)
        return (
            f"len({known.name})"
            if type(known.item) is base
            else self.checks.call(base.__len__, known.name)
        )

    def _require_length(self, known: Known, length: int) -> None:
        plain = not length and type(known.item) is places.base_of(known.item)
        test = f"not {known.name}" if plain else f"{self._length(known)} == {length}"
        self.checks.require(test, f"the length of {known.label}")

    def read_length(self, known: Known) -> Any:
        """The length of a container, as a symbol if it has been seen to change."""
        length = places.base_of(known.item).__len__(known.item)
        bounded = getattr(known.item, "maxlen", None) is not None and known.appended
        if known.keys is not None or known.whole or known.rewritten or bounded:
            self.read_all(known)
            return length
        label, added = f"the length of {known.label}", len(known.appended)
        if self.attempt.history.varies(label, length - added):
            symbol: Any = self.numbers.early(length - added, self._length(known), label, True)
            return symbol + added if added else symbol
        self._require_length(known, length - added)
        return length

    def read_attribute(self, known: Known, name: str) -> Any:
        """An attribute that a class, a cell or a descriptor written in C holds."""
        place = Place(ATTRIBUTE, known.item, name)
        if name not in known.read and name not in known.written:
            value = place.get()
            quick = name.isidentifier() and name.isascii() and value is not MISSING
            if isinstance(known.item, type):
                table, key = map(
                    self.checks.constant,
                    (self._tables.setdefault(known.item, vars(known.item)), name),
                )
                expression = f"{table}[{key}]"
                if value is MISSING:
                    self.checks.require(f"{key} not in {table}", self.label(known, name))
                    return value
            elif quick and isinstance(known.item, Tensor | types.CellType | types.FunctionType):
                expression = f"{known.name}.{name}"
            else:
                expression = self.checks.call(
                    places.get_attribute, known.name, self.checks.constant(name)
                )
            self._read(known, place, value, expression, self.label(known, name))
        return place.get()

    def attributes_of(self, known: Known) -> Known:
        """The `__dict__` of an object."""
        odd = isinstance(type(known.item).__getattribute__, types.FunctionType)
        table = object.__getattribute__(known.item, "__dict__") if odd else known.item.__dict__
        if isinstance(known.item, types.ModuleType):
            return self.root(table, known.label, attributes=True)
        if id(table) not in self.known:
            getter = self.checks.call(object.__getattribute__, known.name, "'__dict__'")
            name = self.checks.bind(getter if odd else f"{known.name}.__dict__", known.label)
            self.known[id(table)] = Known(table, name, known.label, Kind.CONTAINER, attributes=True)
        elif not (other := self.known[id(table)]).attributes or other.label != known.label:
            self.checks.require(f"{known.name}.__dict__ is {other.name}", known.label)
        return self.known[id(table)]

    def write_item(self, known: Known, key: Any, removes: bool = False) -> None:
        container, key = known.item, self._key(known, key)
        if not isinstance(container, dict):
            if removes or key is MISSING or known.appended or key < 0:
                return self.rewrite(known)
            self.checks.require(f"{self._length(known)} > {key}", f"the length of {known.label}")
            if any(number < 0 for number in known.read):
                self.read_all(known)
        elif known.keys is None:
            known.keys = list(places.base_of(container).__iter__(container))
        if removes:
            self.read_item(known, key)
            known.removed.add(key)
        self.saved.add(Place(CONTENTS, container) if removes else Place(ITEM, container, key))
        known.written[key] = None
        known.writes += 1
        return None

    def write_attribute(self, known: Known, name: str) -> None:
        self.saved.add(Place(ATTRIBUTE, known.item, name))
        known.written[name] = None
        known.writes += 1

    def append(self, known: Known, items: list[Any]) -> None:
        if known.written or known.rewritten:
            return self.rewrite(known)
        if not known.appended:
            self.saved.add(Place(CONTENTS, known.item))
        known.appended += items
        return None

    def rewrite(self, known: Known, reads: bool = True) -> None:
        """The step is about to change a container in a way that is not followed key by key."""
        known.writes += 1
        if not known.rewritten:
            if reads:
                self.read_all(known)
            self.saved.add(Place(CONTENTS, known.item))
            known.rewritten = True

    def use(self, item: Any, deep: bool = True, seen: set[int] | None = None) -> None:
        """C code is about to look at `item`, and if `deep` at all that it holds."""
        kind, known = kind_of(item), self.known.get(id(item))
        if kind is Kind.VALUE:
            if self.numbers.texts and isinstance(item, str) and (text := TEXT.search(item)):
                self.attempt.retry_exactly(self.numbers.texts[int(text[1])][1])
            return
        if known is not None:
            if (table := kinds.proxied(item)) is not None:
                self.meet(table, self.checks.call(kinds.proxied, known.name), known.label)
                self.use(table, deep, seen)
            elif type(item) is UnreadTexts:
                self.meet(tuple(item), known.name, known.label, replace=False)
            elif kind is Kind.OPAQUE:
                self.refuse_opaque(known)
            elif kind is Kind.CONTAINER:
                self.read_all(known)
            elif kind is Kind.TENSOR:
                self.recorder.examine(self.recorder.outside[id(known.item)])
            elif isinstance(item, types.SimpleNamespace):
                self.use(self.attributes_of(known).item, deep, seen)
        elif type(item) is types.MappingProxyType and "__module__" in item:
            self.attempt.refuse("A class's __dict__ is read")
        elif type(item) is Array and deep:
            self.attempt.refuse("NumPy computes with a tensor's values", "Compute it in torch.")
        if deep and (source := _source(item, kind)) is not None:
            self.sources[id(source)] = source
        seen = set() if seen is None else seen
        if deep and id(item) not in seen and (parts := _parts(item, kind)):
            seen.add(id(item))
            self._kept.append(parts)
            for part in parts:
                self.use(part, True, seen)

    def use_key(self, key: Any) -> None:
        """`key` is about to be hashed."""
        for part in key if type(key) is tuple else ():
            self.use_key(part)
        if isinstance(key, str | UnreadTexts):
            self.use(key)

    def compare(self, *items: Any) -> None:
        """The step tells these objects apart by their identity."""
        for item in items:
            if isinstance(item, Tensor | UnreadTexts):
                self.use(item)
            if (known := self.find(item)) and known.kind not in _TOLD_APART:
                known.compared = True

    def refuse_opaque(self, known: Known) -> None:
        label, kind = known.label.removesuffix(".__func__"), type(known.item).__name__
        what = "is called, which" if callable(known.item) else f"is a {kind}, whose state"
        self.attempt.refuse(f"{label} {what} cannot be followed")

    def check_distinct(self) -> None:
        """Require that objects which were separate stay so, wherever that could matter."""
        everything = list({id(known): known for known in self.known.values()}.values())
        chosen = {known for known in everything if known.compared}
        for known in everything:
            if known.changed and known.kind is not Kind.TENSOR:
                rivals = [
                    other
                    for other in everything
                    if type(other.item) is type(known.item) and _collide(known, other)
                ]
                chosen.update(rivals if len(rivals) > 1 else ())
        names = [known.name for known in everything if known in chosen]
        if len(names) > 1 and any(name[0] != "c" for name in names):
            ids = ", ".join(f"id({name})" for name in names)
            self.checks.require(f"len({{{ids}}}) == {len(names)}", "which objects are the same")

    def effects(self) -> tuple[int, ...]:
        """Counts that grow whenever the step writes, draws or assumes anything."""
        recorder = self.recorder
        written = sum(len(x.appended) + x.writes for x in self.known.values())
        changes = sum(root.changes for root in recorder.regions)
        return (
            written,
            changes,
            len(recorder.draws),
            len(recorder.assumptions),
            len(self.afterwards),
        )

    def learn_changing_numbers(self) -> None:
        """Note the numbers that the step has read as constants and changed, for another attempt."""
        labels: set[str] = set()

        def compare(old: Any, new: Any, label: str) -> None:
            if type(old) is tuple is type(new) and len(old) == len(new):
                for number, pair in enumerate(zip(old, new, strict=True)):
                    compare(*pair, f"{label}[{number}]")
            elif type(old) in NUMBERS and (type(new) is Symbol or not same(old, new)):
                labels.add(label)

        for known in self.known.values():
            access = ITEM if known.kind is Kind.CONTAINER else ATTRIBUTE
            for key in known.written if not known.rewritten else ():
                if key in known.read and not isinstance(new := access.get(known.item, key), Traced):
                    compare(known.read[key], new, self.label(known, key))
            if known.appended and not known.whole:
                label = f"the length of {known.label}"
                labels.update([label] * (label in self.checks.labels))
        varying = self.attempt.history.varying
        self.attempt.retry |= not labels <= varying
        varying |= labels


_TABLES: tuple[dict[Any, Any], ...] = {}, OrderedDict()
_VIEWS = tuple(
    type(view) for table in _TABLES for view in (table.keys(), table.values(), table.items())
)


def _parts(item: Any, kind: Kind) -> list[Any]:
    """What C code can reach through `item` without running any Python."""
    if kind is Kind.CONTAINER:
        return places.get_contents(item)
    if kind is Kind.TUPLE or type(item) in _VIEWS:
        return list(item)
    is_iterator = kind is Kind.OPAQUE and hasattr(item, "__next__")
    if is_iterator and type(item) is not types.GeneratorType:
        return [
            part
            for part in gc.get_referents(item)
            if not callable(part) or hasattr(part, "__iter__") or _is_callback(part)
        ]
    return []


def _is_callback(item: Any) -> bool:
    return type(item) is functools.partial and item.func is call_back


def _source(item: Any, kind: Kind) -> Any:
    """What marks the frames of Python that would give C code more to look at, through `item`."""
    if type(item) is types.GeneratorType:
        return item.gi_frame
    if _is_callback(item):
        return item.args[0]
    return item if kind is Kind.OBJECT else None


def _collide(written: Known, other: Known) -> bool:
    """Whether it would matter if `other` were the object that is written."""
    all_written = written.rewritten or written.appended
    if other is written or all_written or other.whole or other.sampled or other.rewritten:
        return True
    return any(key in other.read or key in other.written for key in written.written)
