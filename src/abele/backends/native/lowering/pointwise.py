"""Operators that work element by element, as formulas on expressions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import (
    REGISTERS,
    Expr,
    Number,
    Operand,
    Unsupported,
    call,
    cast,
    compare,
    constant,
    where,
)
from abele.backends.native.lowering import patches
from abele.backends.native.lowering.table import Function, lowers, require
from abele.backends.native.values import Value

aten = torch.ops.aten

Formula = Callable[..., Operand]


def apply(
    builder: Builder, formula: Formula, args: Any, within: torch.dtype, **options: Any
) -> Value:
    """The node's result: `formula` of `args`, whose tensors are converted to `within` first."""
    named = {key: x for key, x in (*enumerate(args), *options.items()) if isinstance(x, Value)}

    def element(*elements: Expr) -> Operand:
        converted = {
            key: x if named[key].dtype == within else cast(x, within)
            for key, x in zip(named, elements, strict=True)
        }
        return formula(
            *(converted.get(key, x) for key, x in enumerate(args)),
            **{key: converted.get(key, x) for key, x in options.items()},
        )

    require(named)
    return builder.map(element, *named.values(), dtype=builder.result.dtype)


def _computed(formula: Formula, builder: Builder, *args: Any, **options: Any) -> Value:
    dtype = builder.result.dtype
    within = REGISTERS[dtype] if dtype.is_floating_point else dtype
    return apply(builder, formula, args, within, **options)


def formula(*names: str) -> Callable[[Function], Function]:
    """Enter a formula that is computed in the type of its result."""

    def enter(function: Function) -> Function:
        lowers(*names)(partial(_computed, function))
        return function

    return enter


def _plain(op: str, *names: str) -> None:
    formula(*(names or (op,)))(lambda *operands: call(op, *operands))


for _name in (
    *("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "erfc", "neg", "abs"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("atan2", "copysign", "hypot", "lgamma"),
):
    _plain(_name)
_plain("maximum", "maximum", "clamp_min", "max.other")
_plain("minimum", "minimum", "clamp_max", "min.other")
_plain("and", "bitwise_and", "__and__", "logical_and")
_plain("or", "bitwise_or", "__or__", "logical_or")
_plain("xor", "bitwise_xor", "__xor__", "logical_xor")


def exp(x: Expr) -> Expr:
    return call("exp", x)


def log(x: Expr) -> Expr:
    return call("log", x)


def rsqrt(x: Expr) -> Expr:
    return 1 / call("sqrt", x)


def sigmoid(x: Expr) -> Expr:
    return call("sigmoid", x)


def sign(x: Expr) -> Expr:
    return cast(cast(x > 0, torch.int32) - cast(x < 0, torch.int32), x.dtype)


def _scaled(x: Operand, factor: Number, like: Operand) -> Operand:
    dtype = like.dtype if isinstance(like, Expr) else None
    return (constant(x, dtype) if dtype and not isinstance(x, Expr) else x) * factor


def _is_float(x: Operand) -> bool:
    return x.dtype.is_floating_point if isinstance(x, Expr) else isinstance(x, float)


@formula("add")
def _add(x: Operand, y: Operand, alpha: Number = 1) -> Operand:
    return x + _scaled(y, alpha, x)


@lowers("add.Tensor")
def _add_tensors(builder: Builder, x: Value, y: Value | Number, alpha: Number = 1) -> Value:
    if isinstance(x, Value) and isinstance(y, Value):
        whole, part = (y, x) if alpha == 1 and not y.patches else (x, y)
        if total := patches.added(builder, whole, patches.scaled(builder, part, alpha)):
            return total
    return _computed(_add, builder, x, y, alpha=alpha)


@lowers("sub.Tensor")
def _sub_tensors(builder: Builder, x: Value, y: Value | Number, alpha: Number = 1) -> Value:
    term = patches.scaled(builder, y, -alpha) if isinstance(x, Value) else None
    return patches.added(builder, x, term) or _computed(_sub, builder, x, y, alpha=alpha)


@lowers("mul")
def _mul(builder: Builder, x: Value | Number, y: Value | Number) -> Value:
    result = _computed(lambda a, b: a * b, builder, x, y)
    result.patches = patches.scaled(builder, x, y) or patches.scaled(builder, y, x)
    return result


@lowers("addcmul")
def _addcmul(builder: Builder, x: Value, y: Value, z: Value, value: Number = 1) -> Value:
    term = patches.scaled(builder, y, z) if value == 1 and x.memory else None
    if total := patches.added(builder, x, term):
        return total
    result = _computed(lambda a, b, c: a + b * value * c, builder, x, y, z)
    result.patches = patches.beside(builder, x, y, z) if value == 1 else None
    return result


@formula("sub")
def _sub(x: Operand, y: Operand, alpha: Number = 1) -> Operand:
    return x - _scaled(y, alpha, x)


@formula("rsub")
def _rsub(x: Operand, y: Operand, alpha: Number = 1) -> Operand:
    return _sub(y, x, alpha)


formula("rsqrt")(rsqrt)
formula("sign", "sgn")(sign)
formula("reciprocal")(lambda x: 1 / x)
formula("bitwise_not", "logical_not")(lambda x: ~x)
formula("log2")(lambda x: call("log2", x))
formula("log10")(lambda x: call("log10", x))
formula("exp2")(lambda x: call("exp2", x))
formula("fmax")(lambda x, y: where(x.ne(x) | (y > x), y, x))
formula("fmin")(lambda x, y: where(x.ne(x) | (y < x), y, x))
formula("deg2rad")(lambda x: x * (math.pi / 180))
formula("rad2deg")(lambda x: x * (180 / math.pi))
formula("special_entr")(lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x))))
formula("native_dropout_backward")(lambda grad, kept, scale: grad * kept * scale)
formula("frac")(lambda x: x - call("trunc", x))
formula("addcdiv")(lambda x, y, z, value=1: x + y * value / z)


@formula("xlogy")
def _xlogy(x: Operand, y: Operand) -> Expr:
    x, y = _like(x, y), _like(y, x)
    return where(x.eq(0) & y.eq(y), 0, x * log(y))


@formula("special_xlog1py")
def _xlog1py(x: Operand, y: Operand) -> Expr:
    x, y = _like(x, y), _like(y, x)
    return where(x.eq(0) & y.eq(y), 0, x * call("log1p", y))


@formula("logaddexp")
def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = where(x.eq(y), 0, call("abs", x - y))  # Equal infinities have no difference.
    return call("maximum", x, y) + call("log1p", exp(-gap))


@formula("logit")
def _logit(x: Expr, eps: float | None = None) -> Expr:
    if eps is not None and eps >= 0:
        high = 1 - constant(eps, x.dtype)
        x = where(x < eps, eps, where(x > high, high, x))
    return log(x / (1 - x))


@formula("logit_backward")
def _logit_backward(grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x < low) | (x > 1 - constant(low, x.dtype)), outside, grad / (x * (1 - x)))


@formula("mvlgamma")
def _mvlgamma(x: Expr, order: int) -> Expr:
    require(order <= 32)
    terms = (call("lgamma", x - step / 2) for step in range(1, order))
    return sum(terms, call("lgamma", x)) + order * (order - 1) * math.log(math.pi) / 4


@formula("digamma")
def _digamma(x: Expr) -> Expr:
    """By reflection and ten steps of recurrence, up to where the asymptotic series is exact."""
    y = where(x < 0, 1 - x, x)
    far, angle = y + 10, (x - call("round", x)) * math.pi
    z = 1 / (far * far)
    terms = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
    series = reduce(lambda total, term: (total + term) * z, terms[1:], z * terms[0])
    result = log(far) - 0.5 / far - series - sum((1 / (y + i) for i in range(1, 10)), 1 / y)
    pole = where(angle.eq(0), math.nan, math.pi * call("cos", angle) / call("sin", angle))
    return where(x < 0, result - pole, result)


@formula("polygamma")
def _trigamma(order: int, x: Expr) -> Expr:
    """With as many terms as torch takes."""
    require(order == 1)
    y = where(x < 0.5, 1 - x, x)
    far, sine = y + 6, call("sin", x * math.pi)
    z = 1 / (far * far)
    series = (1 + 0.5 / far + z * (1 / 6 - z * (1 / 30 - z * (1 / 42)))) / far
    result = sum((1 / ((y + i) * (y + i)) for i in range(6)), series)
    return where(x < 0.5, math.pi**2 / (sine * sine) - result, result)


def _rounding(op: str, name: str) -> None:
    formula(name)(lambda x: call(op, x) if _is_float(x) else x)


for _name in ("floor", "ceil", "trunc"):
    _rounding(_name, _name)
_rounding("round", "round.default")


@lowers("div.Tensor")
def _div_tensors(builder: Builder, x: Value | Number, y: Value | Number) -> Value:
    quick = isinstance(y, Value) and y.size == 1 and _scales_a_root_for_addcdiv(builder.node)
    return _computed(_by_reciprocal if quick else _div, builder, x, y)


def _scales_a_root_for_addcdiv(node: fx.Node) -> bool:
    """As in Adam, whose time goes in dividing. Nothing sees whether the quotient is exact."""
    source, last = node.args[0], node
    if not isinstance(source, fx.Node) or source.target is not aten.sqrt.default:
        return False
    for target in aten.add.Tensor, aten.addcdiv.default:
        if len(last.users) != 1 or (last := next(iter(last.users))).target is not target:
            return False
    return bool(node.meta["val"].dtype == torch.float32)


def _by_reciprocal(root: Expr, divisor: Expr) -> Expr:
    """A power of two keeps the reciprocal of a tiny or a huge divisor in range."""
    size = call("abs", divisor)
    shift = where(size < 2**-100, constant(2**64, size.dtype), 1)
    shift = where(size > 2**100, 2**-64, shift)
    return root * (1 / where(shift.eq(1), divisor, divisor * shift)) * shift


@formula("div")
def _div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Expr:
    x = _like(x, y)
    if rounding_mode is None:
        return x / y
    if _is_float(x):
        return call("trunc", x / y) if rounding_mode == "trunc" else _floor_of_ratio(x, y)
    require(isinstance(y, Expr) or (y and _fits(y, x.dtype)))
    # A divisor that depends on data has been guarded against zero.
    quotient = x / y if isinstance(y, int) and y > 0 else call("quotient", x, y)
    if rounding_mode == "trunc":
        return quotient
    return where(_signs_differ(x - quotient * y, y), quotient - 1, quotient)


def _like(x: Operand, other: Operand) -> Expr:
    if isinstance(x, Expr):
        return x
    if not isinstance(other, Expr):
        raise Unsupported
    return constant(x, other.dtype)


def _signs_differ(left: Expr, divisor: Operand) -> Expr:
    return left.ne(0) & (left < 0).ne(_like(divisor, left) < 0)


def _floor_of_ratio(x: Expr, y: Operand) -> Expr:
    """As Python's, which agrees with the remainder even if the ratio rounds up to a whole."""
    left = call("fmod", x, y)
    near = (x - left) / y
    near = where(_signs_differ(left, y), near - 1, near)
    whole = call("floor", near)
    whole = where(
        near.eq(0), call("copysign", 0, x / y), where(near - whole > 0.5, whole + 1, whole)
    )
    return where(_like(y, x).eq(0), x / y, whole)


formula("floor_divide")(lambda x, y: _div(x, y, "floor"))


@formula("fmod")
def _fmod(x: Operand, y: Operand) -> Expr:
    x = _like(x, y)
    return call("fmod", x, y) if _is_float(x) else x - _div(x, y, "trunc") * y


@formula("remainder")
def _remainder(x: Operand, y: Operand) -> Expr:
    left = _fmod(x, y)
    return where(_signs_differ(left, y), left + y, left)


def _shift(op: str, *names: str) -> None:
    @formula(*names)
    def shift(x: Expr, bits: Operand) -> Expr:
        require(isinstance(bits, int) and 0 <= bits < 8 * x.dtype.itemsize)
        return call(op, x, bits)


_shift("shl", "bitwise_left_shift", "__lshift__")
_shift("shr", "bitwise_right_shift", "__rshift__")


@formula("pow")
def power(x: Operand, exponent: Operand) -> Operand:
    if isinstance(x, Expr) and not isinstance(exponent, Expr):
        if exponent in (0, 1, 2, 3):
            return math.prod([x] * int(exponent))
        if _is_float(x) and exponent in (-1, -2):
            return 1 / power(x, -exponent)
        if _is_float(x) and exponent in (0.5, -0.5):
            return call("sqrt", x) if exponent > 0 else rsqrt(x)
    return call("pow", x, exponent)


@formula("lerp")
def _lerp(start: Expr, end: Expr, weight: Operand) -> Expr:
    weight = cast(weight, start.dtype)
    near = call("abs", weight) < 0.5
    return call("fma", where(near, weight, weight - 1), end - start, where(near, start, end))


@formula("clamp")
def clamp(x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    # The value goes first, since the test for a NaN in a constant limit then folds away.
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


@lowers("nan_to_num")
def _nan_to_num(
    builder: Builder, x: Value, nan: Any = None, up: Any = None, down: Any = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)

    def finite(x: Expr) -> Expr:
        y = where(x.eq(math.inf), limits.max if up is None else up, x)
        y = where(x.eq(-math.inf), limits.min if down is None else down, y)
        return where(x.ne(x), nan or 0, y)

    return builder.map(finite, x, dtype=x.dtype)


# Comparing, choosing and converting.


def _fits(number: Number, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype == torch.bool:
        return True
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _common_type(x: Value, y: Value | Number) -> torch.dtype:
    """PyTorch's promotion: a number or a 0-d tensor counts only if it is of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else dtype != torch.bool

    if not isinstance(y, Value):
        require(not isinstance(y, complex))
        other = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}[type(y)]
        return other if kind(other) > kind(x.dtype) else x.dtype
    if bool(x.rank) == bool(y.rank):
        return torch.promote_types(x.dtype, y.dtype)
    strong, weak = (x.dtype, y.dtype) if x.rank else (y.dtype, x.dtype)
    return weak if kind(weak) > kind(strong) else strong


def _comparison(name: str, op: str, swapped: bool = False) -> None:
    @lowers(name)
    def lower(builder: Builder, x: Value, y: Value | Number) -> Value:
        within = _common_type(x, y)
        require(isinstance(y, Value) or _fits(y, within))
        operands = [x, y if isinstance(y, Value) else cast(y, within)]
        return apply(
            builder, lambda a, b: compare(op, a, b), operands[:: -1 if swapped else 1], within
        )


for _name in ("eq", "ne", "lt", "le"):
    _comparison(_name, _name)
_comparison("gt", "lt", swapped=True)
_comparison("ge", "le", swapped=True)


@lowers("isnan")
def _isnan(builder: Builder, x: Value) -> Value:
    return builder.map(lambda x: x.ne(x), x)


def _infinity_test(name: str, test: Callable[[Expr], Expr]) -> None:
    @lowers(name)
    def lower(builder: Builder, x: Value) -> Value:
        if x.dtype.is_floating_point:
            return builder.map(test, x)
        return builder.full(x.shape, False, torch.bool)


_infinity_test("isinf", lambda x: call("abs", x).eq(math.inf))
_infinity_test("isposinf", lambda x: x.eq(math.inf))
_infinity_test("isneginf", lambda x: x.eq(-math.inf))


@lowers("signbit")
def _signbit(builder: Builder, x: Value) -> Value:
    return builder.map(lambda x: (call("copysign", 1, x) if _is_float(x) else x) < 0, x)


@lowers("where.self")
def _where(builder: Builder, condition: Value, x: Value, y: Value) -> Value:
    dtype = builder.result.dtype
    operands = builder.convert(condition, torch.bool), *(builder.convert(v, dtype) for v in (x, y))
    result = builder.map(where, *operands, dtype=dtype)
    result.patches = patches.chosen(builder, *operands)
    return result


@lowers("masked_fill")
def _masked_fill(builder: Builder, x: Value, mask: Value, fill: Value | Number) -> Value:
    return _where(
        builder, mask, fill if isinstance(fill, Value) else builder.full((), fill, x.dtype), x
    )


@lowers("view.dtype")
def _reinterpret(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    require({x.dtype, dtype} == {torch.float32, torch.int32})
    return builder.map(lambda x: Expr("reinterpret", dtype, (x,)), x)


@lowers("_to_copy")
def _to_copy(builder: Builder, x: Value, **_: Any) -> Value:
    return builder.convert(x, builder.result.dtype)
