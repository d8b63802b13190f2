"""Python numbers that differ from call to call: rates, counters, and what `.item()` returns.

Each is a `Symbol`, which has this call's value and records the arithmetic done on it. An early one
depends only on Python's state, so the checks compute it. A late one depends on a tensor, so the
program computes it if it needs it, and Python does so again afterwards if it is stored or returned.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from abele.jit.tracing.kinds import NUMBERS, same
from abele.jit.tracing.recorder import StepRecorder

MARK = "\ue000"
TEXT = re.compile(f"{MARK}(\\d+){MARK}")
"""What stands in a string for text that is only known once the program has run."""

_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
_SIGNS = {getattr(operator, name): sign for name, sign in _INFIX.items()}
_COMPARISONS = {sign: function for function, sign in _SIGNS.items() if sign[0] in "<>=!"}
_NEVER_FAIL: dict[Any, Callable[..., Any]] = {
    **{f: f for f, sign in _SIGNS.items() if sign not in "//%"},
    **{f: f for f in (operator.neg, operator.pos, abs)},
    max: lambda x, y: torch.where(y > x, y, x),
    min: lambda x, y: torch.where(y < x, y, x),
    float: lambda x: x,
    math.fabs: torch.abs,
    math.isnan: torch.isnan,
    math.isinf: torch.isinf,
    math.isfinite: torch.isfinite,
}
_FAIL_UNLESS_FINITE: dict[Any, Callable[..., Any]] = {
    **{f: f for f in (operator.truediv, operator.floordiv, operator.mod, operator.pow)},
    **{
        getattr(math, name): getattr(torch, name)
        for name in ("sqrt", "exp", "log", "log2", "log10", "log1p", "expm1", "sin", "cos", "tanh")
    },
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    math.trunc: torch.trunc,
    int: torch.trunc,
    math.pow: torch.pow,
    round: torch.round,
}
_FLOATING = {float, *_FAIL_UNLESS_FINITE} - {operator.floordiv, operator.mod}
_IN_TORCH = _NEVER_FAIL | _FAIL_UNLESS_FINITE
_IN_TORCH |= {getattr(np, name): getattr(torch, name) for name in ("sqrt", "exp", "log", "cos")}
_ARRAY_METHODS = {"copy", "flatten", "ravel", "reshape", "squeeze", "astype", "tolist", "clip"}


class Later:
    """`function(*args)`, which Python computes once the program has run."""

    def __init__(self, owner: "Numbers", function: Any, args: tuple[Any, ...], value: Any) -> None:
        self._owner, self._function, self._args, self._value = owner, function, args, value


class Array(Later):
    """What `.numpy()` returns. It can be reshaped, returned and stored."""

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(self._value, name)
        if name not in _ARRAY_METHODS or name == "tolist":
            self._owner.attempt.refuse(f"NumPy's {name} is used on a tensor's values")
        return lambda *args: self._derived(getattr(np.ndarray, name), *args)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | slice):
            self._owner.attempt.refuse("A tensor's values are indexed in NumPy")
        return self._derived(operator.getitem, index)

    def __len__(self) -> int:
        return len(self._value)

    def _compared(self, sign: str, other: Any) -> Any:
        """How a single float compares with a Python number."""
        single = self._function is Tensor.numpy and not self.ndim and self.dtype.kind == "f"
        if not single or type(concrete(other)) not in (int, float):
            self._refuse()
        numbers, function = self._owner, _COMPARISONS[sign]
        with numbers.attempt.aside():
            dtype = getattr(torch, np.result_type(self._value, concrete(other)).name)
            result = function(self._args[0].to(dtype), numbers.tensor(other).to(dtype))
            return np.bool_(bool(result))

    def _derived(self, function: Any, *args: Any) -> Any:
        value = function(self._value, *args)
        kind = Array if isinstance(value, np.ndarray) else Symbol
        return kind(self._owner, function, (self, *args), value)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self._owner.attempt.refuse("NumPy computes with a tensor's values")

    __array__ = __iter__ = __bool__ = __eq__ = __ne__ = __setitem__ = __repr__ = _refuse
    __class__ = property(lambda _: np.ndarray)


class Symbol(Later):
    """It is no subclass of a number, so that C code cannot take its value unseen."""

    _name = ""
    """For an early one, its variable in the checks."""
    _tensor: Tensor | None = None
    __array_priority__ = 1
    __class__ = property(lambda self: type(self._value))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self._owner.fix(self))

    def __int__(self) -> int:
        return int(self._owner.fix(self))

    def __float__(self) -> float:
        return float(self._owner.fix(self))

    def __hash__(self) -> int:
        return hash(self._owner.fix(self))

    def __repr__(self) -> str:
        return repr(self._owner.fix(self))

    def __format__(self, format_spec: str) -> str:
        return format(self._owner.fix(self), format_spec)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._owner.fix(self), name)


def _add_operator(name: str, function: Callable[..., Any], reflected: bool) -> None:
    def method(self: Symbol, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if all(isinstance(other, int | float | np.number) for other in others):
            return self._owner.apply(function, *args)
        if isinstance(others[0], Tensor):
            with self._owner.attempt.aside():
                return function(*(self._owner.beside(x, others[0]) for x in args))
        if others[0] is None or (
            isinstance(others[0], str) and function in _SIGNS.keys() - _TEXTUAL
        ):
            return NotImplemented
        return function(*map(self._owner.fix, args))

    setattr(Symbol, f"__{'r' * reflected}{name}__", method)


_TEXTUAL = {operator.mul, operator.mod}
for _name in (*_INFIX, "pow", "and", "or", "xor", "lshift", "rshift"):
    _add_operator(_name, getattr(operator, f"__{_name}__"), False)
    if _INFIX.get(_name, "+")[0] not in "<>=!":
        _add_operator(_name, getattr(operator, f"__{_name}__"), True)
for _each in (
    operator.neg,
    operator.pos,
    operator.invert,
    abs,
    round,
    math.floor,
    math.ceil,
    math.trunc,
):
    _add_operator(_each.__name__, _each, False)


def is_symbol(item: Any) -> bool:
    return type(item) is Symbol


def concrete(item: Any) -> Any:
    return item._value if type(item) in (Symbol, Array) else item


def map_symbols(function: Callable[[Any], Any], item: Any) -> Any:
    """`item` with `function` applied to each symbol in it. Without any, it is `item` itself."""
    kind = type(item)
    if kind is Symbol:
        return function(item)
    if next(symbols_in(item), None) is None:
        return item
    if kind is slice:
        return slice(*map_symbols(function, (item.start, item.stop, item.step)))
    if kind is dict:
        return {key: map_symbols(function, part) for key, part in item.items()}
    return kind(map_symbols(function, part) for part in item)


def symbols_in(item: Any) -> Iterator[Any]:
    kind = type(item)
    if kind is Symbol:
        yield item
    elif kind is slice:
        yield from symbols_in((item.start, item.stop, item.step))
    elif kind in (list, tuple, dict):
        for part in item.values() if kind is dict else item:
            yield from symbols_in(part)


class Numbers:
    """The symbols of one capture."""

    def __init__(self, recorder: StepRecorder) -> None:
        self.recorder, self.attempt = recorder, recorder.attempt
        self.inputs: list[tuple[fx.Node, str]] = []
        """The placeholder of each early symbol that the program needs, and its variable."""
        self.texts: list[tuple[Later, Any]] = []
        """Each piece of text that is put off, with the line that made it."""
        self.exist = False
        self._late: dict[tuple[Any, ...], Symbol] = {}
        self._converted: dict[tuple[int, torch.dtype], Tensor] = {}
        self._early: dict[str, Symbol] = {}

    def early(self, value: Any, expression: str, label: str, typed: bool = False) -> Symbol:
        """The number that the checks find at `expression`, and whose type they check."""
        if expression not in self._early:
            checks, symbol = self.attempt.checks, Symbol(self, None, (), value)
            symbol._name = checks.bind(expression, label)
            if not typed:
                checks.require(f"type({symbol._name}) is {checks.constant(type(value))}", label)
            self._early[expression], self.exist = symbol, True
        return self._early[expression]

    def item(self, tensor: Tensor) -> Any:
        """`tensor.item()`."""
        recorder = self.recorder
        with self.attempt.aside(), torch.no_grad():
            fixed = tensor.dtype == torch.bool or tensor.is_complex() or tensor.numel() != 1
            if fixed or recorder.constant_value(tensor) is not None:
                return tensor.item()
            now = tensor.detach().reshape(()).clone()
            values = recorder.evaluate(now)
            with recorder.paused():
                symbol = Symbol(self, Tensor.item, (now,), values.item())
            if id(tensor) in recorder.outside and symbol._value % 1 == 0:
                # An optimizer has a counter for each weight, and does the same sums with each.
                first = self._late.setdefault(
                    (self.attempt.line(), now.dtype, symbol._value), symbol
                )
                if first is not symbol:
                    recorder.assume(now == first._args[0], "counters that were equal")
                    return first
            symbol._tensor, self.exist = now.to(_dtype(symbol._value)), True
            self._late[(id(symbol),)] = symbol  # So that its `id` is not used again.
            return symbol

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """A pure function of numbers. Any result but a number is fixed for this variant."""
        symbols = [item for item in args if is_symbol(item)]
        with self.attempt.aside():
            value = function(*map(concrete, args))
            if not symbols:
                return value
            if all(symbol._name for symbol in symbols):
                symbol = self._apply_early(function, args, value)
            else:
                key = function, *(id(x) if is_symbol(x) else repr(x) for x in args)
                if key not in self._late:
                    self._late[key] = Symbol(self, function, args, value)
                    self._lower(self._late[key])
                symbol = self._late[key]
            return symbol if type(value) in NUMBERS else self.fix(symbol)

    def fix(self, item: Any) -> Any:
        """The value of a symbol, which every call of this variant must find again."""
        if not is_symbol(item):
            return item
        checks, value = self.attempt.checks, item._value
        with self.attempt.aside():
            if item._name:
                exact = isinstance(value, bool)
                known = checks.constant(value)
                test = f"{item._name} is {known}" if exact else checks.call(same, item._name, known)
                checks.require(test, f"a {'branch' if exact else 'number'}{self.attempt.here()}")
            elif item._tensor is not None:
                self.recorder.data_of(item._tensor, "A number")
            elif any(type(part) is Array for part in item._args):
                self.attempt.refuse("A number from NumPy is used")
            else:
                map_symbols(self.fix, item._args)
        return value

    def tensor(self, item: Any) -> Tensor:
        """A number as a float64 or int64 scalar of the program."""
        if is_symbol(item) and item._tensor is None and item._name:
            with self.recorder.paused():
                values = torch.tensor(item._value, dtype=_dtype(item._value))
            placeholder, item._tensor = self.recorder.given(values)
            self.inputs.append((placeholder, item._name))
        if is_symbol(item) and item._tensor is not None:
            known: Tensor = item._tensor
            return known
        return torch.full((), self.fix(item), dtype=_dtype(concrete(item)))

    def beside(self, item: Any, other: Tensor) -> Any:
        """What to compute with in place of a symbol, for the result to have eager's type."""
        if not is_symbol(item):
            return item
        with self.recorder.paused():
            dtype = torch.result_type(other, item._value)
        if dtype.itemsize < 4 or not dtype.is_floating_point:
            # Torch does not round a number to such a type, and a scalar must not widen the result.
            if not other.dim() and dtype not in (torch.int64, torch.complex64, torch.complex128):
                return self.fix(item)
            dtype = torch.float32 if dtype.is_floating_point else _dtype(item._value)
        return self.converted(item, dtype)

    def converted(self, symbol: Symbol, dtype: torch.dtype) -> Tensor:
        if (id(symbol), dtype) not in self._converted:
            self._converted[id(symbol), dtype] = self.tensor(symbol).to(dtype)
        return self._converted[id(symbol), dtype]

    def text(self, function: Callable[..., str], *args: Any) -> str:
        """What stands for `function(*args)` until the program has run."""
        self.texts.append((Later(self, function, args, None), self.attempt.line()))
        return f"{MARK}{len(self.texts) - 1}{MARK}"

    def _apply_early(self, function: Any, args: tuple[Any, ...], value: Any) -> Symbol:
        checks = self.attempt.checks
        names = [x._name if is_symbol(x) else checks.constant(x) for x in args]
        sign = _SIGNS.get(function)
        expression = f" {sign} ".join(names) if sign else checks.call(function, *names)
        return self.early(value, expression, f"a number{self.attempt.here()}", typed=bool(sign))

    def _lower(self, symbol: Symbol) -> None:
        """Record a late symbol's arithmetic if torch has it. Python's errors stop the program."""
        function, args, value = symbol._function, symbol._args, symbol._value
        lowered = all(not is_symbol(x) or x._name or x._tensor is not None for x in args)
        arity = 2 if function in (*_SIGNS, min, max, operator.pow, math.pow) else 1
        if function not in _IN_TORCH or not lowered or len(args) != arity:
            return
        if not isinstance(value, (*NUMBERS, bool, np.bool_)):
            return
        fallible = function not in _NEVER_FAIL
        whole = all(isinstance(x, int) for x in args) and function not in _FLOATING
        with torch.no_grad():
            operands = [self.tensor(x) if whole else self.tensor(x).double() for x in args]
            result = _IN_TORCH[function](*operands)
            if whole and type(value) is int:  # Python's integers do not overflow.
                rough = _IN_TORCH[function](*(x.double() for x in operands)).abs()
                self.recorder.assume(rough < 2.0**62, "Python's arithmetic", False)
            elif fallible and math.isfinite(value):
                self.recorder.assume(
                    result.abs() < (2.0**62 if type(value) is int else math.inf),
                    "Python's arithmetic",
                    False,
                )
            elif fallible:
                return
            symbol._tensor = result if result.dtype == torch.bool else result.to(_dtype(value))


def _dtype(number: Any) -> torch.dtype:
    return torch.int64 if isinstance(number, int | np.integer) else torch.float64
