"""What the operands of each kind of bytecode instruction show that a step reads or writes.

To change what an instruction does, or to make it raise a refusal, an operand is swapped for a
stand-in.
"""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from abele.jit import wrappers
from abele.jit.tracing import containers, kinds, questions, scalars, showing, stack
from abele.jit.tracing.attempt import Refusal
from abele.jit.tracing.attributes import is_code
from abele.jit.tracing.calls import Calls
from abele.jit.tracing.heap import Known
from abele.jit.tracing.kinds import Kind, class_attribute, is_library, is_value, kind_of
from abele.jit.tracing.numbers import Array, is_symbol
from abele.jit.tracing.stack import NULL, Instruction, Operands

_HARMLESS = """
    NOP CACHE RESUME POP_TOP POP_ITER PUSH_NULL COPY SWAP PRECALL KW_NAMES MAKE_CELL COPY_FREE_VARS
    LOAD_CONST LOAD_SMALL_INT LOAD_CLOSURE LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT LOAD_FAST
    STORE_FAST DELETE_FAST BUILD_ LIST_APPEND LIST_TO_TUPLE JUMP_FORWARD JUMP_BACKWARD NOT_TAKEN
    RETURN_ END_FOR END_SEND POP_EXCEPT PUSH_EXC_INFO CHECK_EXC_MATCH RAISE_VARARGS RERAISE
    WITH_EXCEPT_START CLEANUP_THROW CALL_INTRINSIC SET_FUNCTION_ATTRIBUTE MATCH_MAPPING
    MATCH_SEQUENCE EXIT_INIT_CHECK FOR_ITER SEND IMPORT_NAME
"""
_HARMLESS_PREFIXES = tuple(_HARMLESS.split())
_IN_PLACE = {"+=": "__iadd__", "*=": "__imul__", "|=": "__ior__", "&=": "__iand__"}
_IN_PLACE |= {"-=": "__isub__", "^=": "__ixor__"}

Handler = Callable[["Handlers", Operands], None]
Plan = dict[int, tuple[Handler, Instruction]]


class _StandIn:
    """Answers whatever is done to it with a call of `action`, given the other operands."""

    def __init__(self, action: Callable[..., Any]) -> None:
        object.__setattr__(self, "action", action)


def _act(self: _StandIn, *args: Any, **_: Any) -> Any:
    return object.__getattribute__(self, "action")(*args)


_OPERATIONS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = """
    call getattribute setattr delattr getitem setitem delitem contains iter next bool enter exit
    len format repr str hash lt le eq ne gt ge neg pos invert
"""
for _name in (
    *_OTHERS.split(),
    *(prefix + name for name in _OPERATIONS.split() for prefix in ("", "r", "i")),
):
    setattr(_StandIn, f"__{_name}__", _act)


class Handlers:
    def __init__(self, judge: Calls) -> None:
        self.calls, self.attributes, self.heap = judge, judge.attributes, judge.heap
        self.numbers, self.attempt = self.heap.numbers, self.heap.attempt
        self.plans: dict[int, tuple[CodeType, Plan]] = {}
        """By the `id` of the code, whose hash is slow."""

    def plan(self, code: CodeType) -> None:
        if id(code) not in self.plans:
            self.plans[id(code)] = code, _plan(code)

    def _globals(self, frame: FrameType) -> Known:
        module = frame.f_globals.get("__name__")
        return self.heap.root(frame.f_globals, str(module) * is_library(module), attributes=True)

    def _load_global(self, operands: Operands) -> None:
        frame, name = operands.frame, operands.instruction.value
        self.attributes.read_global(self._globals(frame), name, _is_trusted(frame))

    def _store_global(self, operands: Operands) -> None:
        removes = operands.instruction.name.startswith("DELETE")
        self.heap.write_item(self._globals(operands.frame), operands.instruction.value, removes)

    def _cell(self, operands: Operands) -> None:
        heap, (name, number, label, *_) = self.heap, operands.instruction
        cell = stack.variable(operands.frame, number)
        if id(cell) in heap.fresh or label == "__class__":
            return
        known = heap.root(cell, label)
        if name == "LOAD_DEREF":
            value = heap.read_attribute(known, "cell_contents")
            self.attributes.forbid_late_read(not is_code(value), label)
        else:
            heap.write_attribute(known, "cell_contents")

    def _made(self, operands: Operands, maker: Instruction) -> None:
        # From Python 3.12 on, a comprehension makes its cells in the frame around it.
        is_cell = maker.name == "MAKE_CELL"
        item = stack.variable(operands.frame, maker.arg) if is_cell else operands[1]
        self.heap.fresh[id(item)] = item

    def _load_attribute(self, operands: Operands) -> None:
        self.attributes.read(operands[1], operands.instruction.value, _is_trusted(operands.frame))

    def _load_super_attribute(self, operands: Operands) -> None:
        self.attributes.read(super(operands[2], operands[1]), operands.instruction.value)

    def _load_special(self, operands: Operands) -> None:
        self._look_at(operands[1])

    def _store_attribute(self, operands: Operands) -> None:
        owner, name = operands[1], operands.instruction.value
        if setter := self.attributes.setter(owner, name):
            operands[1] = _StandIn(lambda _, new: setter(new))
        else:
            self.attributes.write(owner, name, operands.instruction.name.startswith("DELETE"))

    def _look_at(self, item: Any, method: str = "", deep: bool = False) -> None:
        """Python is about to use `item` through `method`, which may be Python code itself."""
        if not isinstance(class_attribute(type(item), method)[1], types.FunctionType):
            self.heap.use(item, deep)
        elif isinstance(item, Tensor):
            self.heap.use(item)

    def _iterate(self, operands: Operands) -> None:
        self._look_at(operands[1], "__iter__")

    def _hash(self, operands: Operands) -> None:
        key = operands[2 if operands.instruction.name == "MAP_ADD" else 1]
        self.heap.compare(key)
        self.heap.use_key(key)

    def _build_table(self, operands: Operands) -> None:
        name, count = operands.instruction[:2]
        step = 2 if name == "BUILD_MAP" else 1
        for number in range(step, step * count + 1, step):
            self.heap.compare(operands[number])
            self.heap.use_key(operands[number])

    def _hand_over(self, operands: Operands) -> None:
        """A frame yields or returns an item, perhaps to C code that will look at it."""
        frame, heap = operands.frame, self.heap
        source = stack.variable(frame, 0) if _gives_items(frame.f_code) else frame
        if type(source) is types.CellType:
            source = source.cell_contents
        if id(frame) in heap.sources or id(source) in heap.sources:
            heap.use(operands[1])
            heap.compare(operands[1])

    def _fill_set(self, operands: Operands) -> None:
        self.heap.use(operands[1])

    def _test(self, operands: Operands) -> None:
        item = operands[1]
        if (known := self.heap.find(item)) is None:
            if type(item) is str:
                self.heap.use_key(item)
            return
        if known.kind is Kind.OBJECT and not is_library(type(item).__module__):
            for name in ("__bool__", "__len__"):
                self.attributes.read_class(type(item), name)
        if known.kind is Kind.CONTAINER and kinds.is_written_in_c(type(item)):
            if known.changed:
                bool(self.heap.read_length(known))
            else:
                test = known.name if item else f"not {known.name}"
                self.heap.checks.require(test, f"the length of {known.label}")
        elif hasattr(type(item), "__bool__") or hasattr(type(item), "__len__"):
            self._look_at(item, "__bool__" if hasattr(type(item), "__bool__") else "__len__")

    def _unary(self, operands: Operands) -> None:
        self._look_at(operands[1])

    def _identical(self, operands: Operands) -> None:
        first, second = operands[2], operands[1]
        if first is not second and self.heap.find(first) and self.heap.find(second):
            self.heap.compare(first, second)

    def _binary(self, operands: Operands) -> None:
        left, right, sign = operands[2], operands[1], operands.instruction.value
        heap, numbers = self.heap, self.numbers
        if sign == "[]":
            return self._subscript(operands)
        if type(left) is str and sign == "%" and showing.is_late(right):
            operands[2] = self._formatter(operator.mod, left)
        elif isinstance(left, Tensor) or isinstance(right, Tensor):
            for number, item, other in (2, left, right), (1, right, left):
                if is_symbol(item):
                    with self.attempt.aside():
                        operands[number] = numbers.beside(item, other)
                else:
                    heap.use(item)
        elif type(left) is Array and operands.instruction.name == "COMPARE_OP":
            operands[2] = _StandIn(functools.partial(left._compared, sign))
        elif type(left) is str is type(right) and sign in ("+", "+="):
            pass
        elif sign in _IN_PLACE and kind_of(left) is Kind.CONTAINER:
            method = class_attribute(type(left), _IN_PLACE[sign])[1]
            if method:
                self.calls.judge(method, (left, right), {}, True)
            else:
                heap.use((left, right))
        else:
            comparing = operands.instruction.name == "COMPARE_OP"
            if comparing:
                heap.compare(left, right)
            for item in left, right:
                heap.use(item, deep=comparing or sign == "%" or type(item) is Array)
            if is_symbol(right) and isinstance(left, np.number):  # NumPy would not defer to it.
                operands[2] = numbers.early(left, heap.checks.constant(left), "a number", True)
        return None

    def _formatter(self, function: Callable[..., str], first: Any) -> _StandIn:
        def format_later(*others: Any) -> str:
            with self.attempt.aside():
                return showing.formatted(self.heap, function, first, *others)

        return _StandIn(format_later)

    def _format(self, operands: Operands) -> None:
        name, arg = operands.instruction[:2]
        number = 2 if name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and arg & 4) else 1
        conversion = arg & 3 if name in ("FORMAT_VALUE", "CONVERT_VALUE") else 0
        item = operands[number]
        if type(item) is str and number == 1 and conversion < 2:
            return None
        if not showing.is_late(item):
            return self._look_at(item, "__repr__", deep=True)
        if conversion and number == 2:
            self.attempt.refuse("A changing value is both converted and formatted")
        operands[number] = self._formatter((format, str, repr, ascii)[conversion], item)
        return None

    def _contains(self, operands: Operands) -> None:
        container, item, heap = operands[1], operands[2], self.heap
        known = heap.find(container)
        if isinstance(class_attribute(type(container), "__contains__")[1], types.FunctionType):
            return
        if is_symbol(item) and kind_of(container) in (Kind.CONTAINER, Kind.TUPLE, Kind.VALUE):
            heap.use(container, deep=False)
            members = container if type(container) is range else tuple(container)
            if is_value(members):
                operands[1] = _StandIn(lambda x: self.numbers.apply(operator.contains, members, x))
                return
        heap.compare(item)
        if kind_of(item) in (Kind.CONTAINER, Kind.TUPLE):  # Its contents are compared.
            heap.use(item)
        elif not heap.find(item):
            heap.use(item, deep=False)
        if known and isinstance(container, dict):
            heap.read_item(known, item)
        elif known or not isinstance(container, dict | set):
            heap.use(container, deep=not isinstance(container, set))
            if kind_of(container) in (Kind.CONTAINER, Kind.TUPLE):
                heap.compare(*container)

    def _subscript(self, operands: Operands) -> None:
        name = operands.instruction.name
        sliced = name.endswith("SLICE")
        number = 3 if sliced else 2
        owner, key = operands[number], slice(operands[2], operands[1]) if sliced else operands[1]
        method = {"STORE": "__setitem__", "DELET": "__delitem__"}.get(name[:5], "__getitem__")
        known, heap = self.heap.find(owner), self.heap
        if method == "__setitem__" and type(key) is slice and isinstance(owner, list):
            heap.use(operands[number + 1], deep=False)
        if isinstance(owner, Tensor):
            new = operands[number + 1] if method == "__setitem__" else None
            heap.use((owner, key, new))
            if scalars.has_moving_part(key) or is_symbol(new):
                function = getattr(Tensor, method)
                operands[number] = _StandIn(lambda *args: self._call_now(function, owner, *args))
        elif isinstance(class_attribute(type(owner), method)[1], types.FunctionType):
            pass
        elif (
            type(owner) is np.ndarray
            and method == "__getitem__"
            and (found := questions.element(heap, owner, key)) is not NotImplemented
        ):
            operands[number] = _StandIn(lambda _: found)
        elif known is None or known.kind is not Kind.CONTAINER:
            heap.use(owner, deep=False)
            heap.use_key(key)
            if heap.find(key) and not isinstance(owner, dict):
                heap.use(key)
            else:
                heap.compare(key)
        elif method != "__getitem__":
            heap.write_item(known, key, removes=method == "__delitem__")
        elif (symbol := self._entry(known, key)) is not None:
            operands[number] = _StandIn(lambda _: symbol)
        else:
            containers.subscript(heap, known, key, inserts=True)

    def _entry(self, known: Known, key: Any) -> Any:
        """An entry of a table of numbers, such as a schedule, at a position that changes."""
        if not (is_symbol(key) and key._name and type(known.item) is list and not known.changed):
            return None
        with suppress(IndexError, TypeError):
            if type(value := known.item[key._value]) in kinds.NUMBERS:
                known.sampled = True
                return self.numbers.early(value, f"{known.name}[{key._name}]", known.label)
        return None

    def _call_now(self, function: Any, *args: Any) -> Any:
        thunk = self.calls.judge(function, args, {}, True)
        return thunk() if thunk else function(*args)

    def _call(self, operands: Operands) -> None:
        name, count, _, _, keywords, following = operands.instruction
        if name == "CALL_FUNCTION_EX":
            has_keywords = sys.version_info >= (3, 14) or count & 1
            place = 2 + bool(has_keywords) + (sys.version_info >= (3, 13))
            spread, kwargs = operands[1 + bool(has_keywords)], operands[1] if has_keywords else NULL
            if type(spread) is not tuple:
                self._look_at(spread, "__iter__")
                if type(spread) is not list:
                    # Running its iterator here would go unwatched.
                    function, options = operands[place], {} if kwargs is NULL else kwargs
                    operands[place] = _StandIn(
                        lambda *args: wrappers.call_watched(function, *args, **options)
                    )
                    return
            function, args, kwargs = (
                operands[place],
                tuple(spread),
                {} if kwargs is NULL else kwargs,
            )
        else:
            if name == "CALL_KW":
                keywords = operands[1]
            first = count + 2 + (name == "CALL_KW")
            items = [operands[number] for number in range(first, first - count - 2, -1)]
            place = first - (items[0] is NULL)
            function, *rest = (item for item in items if item is not NULL)
            cut = len(rest) - len(keywords)
            args, kwargs = tuple(rest[:cut]), dict(zip(keywords, rest[cut:], strict=True))
        if type(function) is _StandIn:
            return
        if operands.frame.f_globals is vars(contextlib) and function in (
            sys.exc_info,
            sys.exception,
        ):
            return  # An `ExitStack` asks, in order to chain any exception that it meets.
        try:
            thunk = self.calls.judge(function, args, kwargs, following != "POP_TOP")
        except Refusal as refusal:
            operands[place] = _raising(refusal)
            return
        if thunk is not None:
            operands[place] = _StandIn(lambda *_: thunk())

    def _match_class(self, operands: Operands) -> None:
        subject, kind, names = operands[3], operands[2], operands[1]
        if isinstance(kind, type) and isinstance(subject, kind):
            positional = getattr(kind, "__match_args__", ())[: operands.instruction.arg]
            for name in (*positional, *names):
                self.attributes.read(subject, name)

    def _match_keys(self, operands: Operands) -> None:
        self._look_at(operands[2], "get")

    def _unknown(self, operands: Operands) -> None:
        self.attempt.refuse(f"Python's {operands.instruction.name} cannot be followed")


_HANDLERS: dict[Handler, str] = {
    Handlers._load_global: "LOAD_GLOBAL",
    Handlers._store_global: "STORE_GLOBAL DELETE_GLOBAL",
    Handlers._cell: "LOAD_DEREF STORE_DEREF DELETE_DEREF",
    Handlers._load_attribute: "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    Handlers._load_super_attribute: "LOAD_SUPER_ATTR",
    Handlers._load_special: "BEFORE_WITH LOAD_SPECIAL",
    Handlers._store_attribute: "STORE_ATTR DELETE_ATTR",
    Handlers._iterate: "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND "
    "DICT_MERGE DICT_UPDATE GET_LEN",
    Handlers._hash: "SET_ADD MAP_ADD",
    Handlers._build_table: "BUILD_MAP BUILD_SET",
    Handlers._fill_set: "SET_UPDATE",
    Handlers._hand_over: "YIELD_VALUE",
    Handlers._test: "TO_BOOL UNARY_NOT",
    Handlers._unary: "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT",
    Handlers._identical: "IS_OP",
    Handlers._binary: "BINARY_OP COMPARE_OP",
    Handlers._format: "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE",
    Handlers._contains: "CONTAINS_OP",
    Handlers._subscript: "BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR BINARY_SLICE STORE_SLICE",
    Handlers._match_class: "MATCH_CLASS",
    Handlers._match_keys: "MATCH_KEYS",
    Handlers._call: "CALL CALL_KW CALL_FUNCTION_EX",
}
_BY_NAME = {name: handler for handler, names in _HANDLERS.items() for name in names.split()}
_FIRST_OPERAND = {"BINARY_OP": 2, "COMPARE_OP": 2, "BINARY_SLICE": 3, "STORE_SLICE": 3}
_FIRST_OPERAND |= dict.fromkeys(("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"), 2)
_POISONED: tuple[Handler, ...] = (
    Handlers._load_attribute,
    Handlers._store_attribute,
    Handlers._contains,
    Handlers._binary,
)
_POISONED += (Handlers._subscript, Handlers._load_special, Handlers._iterate, Handlers._test)
_POISONED += (Handlers._fill_set,)


@functools.lru_cache(maxsize=2048)
def _plan(code: CodeType) -> Plan:
    plan: Plan = {}
    maker = None
    for offset, instruction in stack.instructions(code).items():
        name = instruction.name
        handler = _BY_NAME.get(name)
        if "_IF_" in name:
            handler = None if name.endswith("NONE") else Handlers._test
        elif name == "RETURN_VALUE" and _gives_items(code):
            handler = Handlers._hand_over
        elif (
            handler is None and name != "MAKE_FUNCTION" and not name.startswith(_HARMLESS_PREFIXES)
        ):
            handler = Handlers._unknown
        if maker:
            handler = _after_making(maker, handler)
        if handler is not None:
            plan[offset] = handler, instruction
        maker = instruction if name in ("MAKE_FUNCTION", "MAKE_CELL") else None
    return plan


def _gives_items(code: CodeType) -> bool:
    """Whether C code may run `code` to get items from its first argument."""
    is_method = code.co_argcount > 0 and code.co_name in ("__iter__", "__next__", "__getitem__")
    return is_method or code is wrappers.call_back.__code__


def _after_making(maker: Instruction, handler: Handler | None) -> Handler:
    def note(handlers: Handlers, operands: Operands) -> None:
        handlers._made(operands, maker)
        if handler is not None:
            handler(handlers, operands)

    return note


def _raising(refusal: Refusal) -> _StandIn:
    details = refusal.args

    def refuse(*_: Any) -> None:
        raise Refusal(*details)

    return _StandIn(refuse)


def poison(operands: Operands, refusal: Refusal) -> bool:
    """Make the instruction raise `refusal`, or else let it run if that does no harm."""
    name = operands.instruction.name
    handler = _BY_NAME.get(name, Handlers._test if "_IF_" in name else None)
    exact_bool = "_IF_" in name and sys.version_info >= (3, 13)
    if handler in _POISONED and not exact_bool:
        operands[_FIRST_OPERAND.get(name, 1)] = _raising(refusal)
        return True
    return False


def _is_trusted(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))
