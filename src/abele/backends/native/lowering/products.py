"""Matrix products, as calls of the kernel library, or as loops for integers."""

from itertools import islice
from math import prod
from typing import Any, cast

import torch
from torch import fx

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import REGISTERS, Expr, Number
from abele.backends.native.kernels import library
from abele.backends.native.lowering import factors
from abele.backends.native.lowering.calls import as_floats, packed, reading, single, writing
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.shapes import concatenate
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Call, Matrix
from abele.backends.native.values import Value
from abele.ir.graph import value
from abele.rules.bfloat16 import bfloat16_product

aten = torch.ops.aten
_PLAIN = (aten.mm.default, aten.addmm.default)
_PASSED_THROUGH = (aten.t.default, aten.add.Tensor)

_THIN = 2
"""A float64 product with this few rows is faster as loops."""
_NARROW = 16
"""A row that is shorter than this leaves most of a tile's registers idle."""
_KEPT_PACKED = 1 << 16
"""The most elements of a matrix that stay in the cache from one product to the next."""


def product(
    builder: Builder, a: Value, b: Value, bias: Value | None = None, rounds: bool = False
) -> Value:
    """The product of two matrices, or of two batches of them, in the type of their registers.

    If it `rounds`, the factors are taken to bfloat16, and multiplied in pairs.
    """
    require(REGISTERS[a.dtype] == REGISTERS[b.dtype] != torch.bool)
    if not rounds:
        a, b = builder.widen(a), builder.widen(b)
    *batch, m, k = a.shape
    n, count = b.shape[-1], prod(batch)
    is_double = a.dtype == torch.float64

    def biased(result: Value) -> Value:
        return builder.map(Expr.__add__, result, builder.widen(bias)) if bias else result

    # Gradients of sums have equal rows, and second derivatives bring factors that are all zero.
    if builder.repeats(a, -2):
        return product(builder, a.narrow(-2, 0, 1), b, bias, rounds).expand([*batch, m, n])
    if builder.repeats(b, -1):
        return biased(product(builder, a, b.narrow(-1, 0, 1), None, rounds).expand([*batch, m, n]))
    is_outer = k == 1 and not rounds and (is_double or n % _NARROW == 0)
    if not a.dtype.is_floating_point or is_outer or (is_double and (m <= _THIN or n == 1)):
        return biased(_by_loops(builder, a, b))
    if batch and not builder.strided(b).strides[0]:
        only = b.narrow(0, 0, 1).reshape([k, n])
        return product(builder, a.reshape([count * m, k]), only, bias, rounds).reshape(
            [count, m, n]
        )
    is_reused = _repays_packing(builder, m, n, k)
    if rounds:
        first, second = factors.in_place(factors.paired(builder, a), k), factors.paired(builder, b)
    else:
        narrow = None if batch or is_reused else factors.narrow_weight(b)
        first = factors.Factor(builder.strided(a))
        second = narrow or factors.Factor(builder.strided(b))
    left, right = first.memory, second.memory
    is_narrow = n < _NARROW and m >= min(4 * n, 2 * _NARROW) and k >= 2 * _NARROW
    if is_narrow and left.strides[-2] == 1 and not rounds:
        result = product(builder, b.transpose(), a.transpose()).transpose()
        builder.dense(result)
        return biased(result)
    depth = (k + 1) // 2 if rounds else k
    shape = [count, m, n, depth, *(0, *left.strides)[-3:], *(0, *right.strides)[-3:], m * n, n]
    options = [False, first.packing, second.packing, 2 * depth > k] if rounds else []
    extras = [library.BFLOAT16] * rounds
    if second.packing and not rounds:
        options, extras = [False, None, second.packing], [library.WIDENING]
    operand, is_packed = as_floats(right), False
    fixed = right.buffer.constant and not left.buffer.constant
    fixed &= not (left.strides[-1] == right.strides[-2] == 1 and library.reads_in_place(m, n, k))
    if not is_double and (fixed or (right.strides[-1] != 1 and is_reused)):
        if (key := (right, count, k, n, rounds)) not in builder.packings:
            size = library.gemm_packed_size(count, depth, n)
            unpacked = [*shape, False, *options]
            builder.packings[key] = packed(builder, "gemm_pack", unpacked, right, size)
        operand, is_packed = builder.packings[key], True
    result = builder.empty([*batch, m, n], REGISTERS[a.dtype])
    target = writing(result)
    added = bias and reading(builder.dense(builder.convert(bias, result.dtype)))
    arguments: list = [[*shape, is_packed, *options], as_floats(left), operand, added, target]
    function, work = ("gemm_double", 2 * k) if is_double else ("gemm", k)
    matrix = Matrix(target.buffer, m, n, True)
    builder.add(Call(function, arguments, result.size * work, matrix, extras))
    return result


def _repays_packing(builder: Builder, m: int, n: int, k: int) -> bool:
    """Whether the node's last factor, [k, n], serves enough products to be packed for all."""
    node = builder.node
    if node.target not in _PLAIN or n < _NARROW or k * n > _KEPT_PACKED:
        return False
    factor = cast(fx.Node, node.args[-1])
    users = (user for user in factor.users if user.target in _PLAIN and user.args[-1] is factor)
    enough = max(2, -(-128 // m))
    return len([*islice(users, enough)]) == enough and value(factor).shape == (k, n)


def _by_loops(builder: Builder, a: Value, b: Value) -> Value:
    *batch, m, k = a.shape
    n = b.shape[-1]
    if k <= _THIN:
        parts = [
            builder.map(Expr.__mul__, a.narrow(-1, i, 1), b.narrow(-2, i, 1)) for i in range(k)
        ]
        return builder.map(lambda first, *rest: sum(rest, first), *parts)
    if n < m:  # The shorter side is the outer loop.
        return _by_loops(builder, b.transpose(), a.transpose()).transpose()
    terms = builder.map(Expr.__mul__, a.reshape([*batch, m, k, 1]), b.reshape([*batch, 1, k, n]))
    return builder.reduce("add", terms, [-2]).reshape([*batch, m, n])


def _of_node(builder: Builder, a: Value, b: Value, bias: Value | None = None) -> Value:
    """The product of the node's factors, in pairs if they are bfloat16 and that is faster."""
    rounds = factors.is_paired_product(builder.node)
    if rounds and builder.node.target is not bfloat16_product:
        a, b = (builder.convert(x, torch.bfloat16) for x in (a, b))
    if bias is None and _is_wanted_transposed(builder):
        return product(builder, b.transpose(), a.transpose(), None, rounds).transpose()
    return product(builder, a, b, bias, rounds)


def _is_wanted_transposed(builder: Builder) -> bool:
    """Whether the result is transposed before any use but a sum, as a weight's gradient may be."""
    node, chain, known = builder.node, [], builder.transposed_later
    while node not in known and len(node.users) == 1:
        if (node := next(iter(node.users))).target not in _PASSED_THROUGH:
            break
        chain.append(node)
    flipped = False
    for node in reversed(chain):
        flipped = known.setdefault(node, flipped) != (node.target is aten.t.default)
    return flipped


@lowers("mm.default", "bmm.default", "abele::bfloat16_product")
def _mm(builder: Builder, a: Value, b: Value, bias: Value | None = None) -> Value:
    return finish(builder, _of_node(builder, a, b, bias))


@lowers("mv")
def _mv(builder: Builder, a: Value, x: Value) -> Value:
    return finish(builder, product(builder, x.reshape([1, x.size]), a.transpose()))


@lowers("addmm.default", "baddbmm.default")
def _addmm(
    builder: Builder, c: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    if alpha == beta == 1 and c.shape[-1:] == (c.size,) == b.shape[-1:]:
        return _mm(builder, a, b, c)
    result = builder.map(lambda x: x * alpha, _of_node(builder, a, b))
    if beta != 0:
        result = builder.map(lambda x, c: x + c * beta, result, builder.widen(c))
    return finish(builder, result)


@lowers("addmv.default")
def _addmv(builder: Builder, c: Value, a: Value, x: Value, **factors: Number) -> Value:
    return _addmm(builder, c, x.reshape([1, x.size]), a.transpose(), **factors)


@lowers("addr.default")
def _addr(
    builder: Builder, c: Value, x: Value, y: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    def element(c: Expr, x: Expr, y: Expr) -> Expr:
        return c * beta + x * alpha * y if beta else x * alpha * y

    dtype = builder.result.dtype
    operands = (builder.convert(each, dtype) for each in (c, x.reshape([x.size, 1]), y))
    return builder.map(element, *operands, dtype=dtype)


@lowers("_grouped_mm")
def _grouped_mm(builder: Builder, a: Value, b: Value, ends: Any = None, *others: Any) -> Value:
    require(a.rank == 2 and ends is not None and ends.dtype == torch.int32 and not any(others))
    left, right = (builder.strided(single(builder, x)) for x in (a, b))
    (m, k), n = a.shape, b.shape[-1]
    shape = [ends.size, m, n, k, 0, *left.strides, *(0, *right.strides)[-3:], m * n, n]
    result = builder.empty(builder.result.shape, torch.float32)
    operands = map(reading, (builder.dense(ends), left, right))
    builder.add(Call("gemm_grouped", [shape, b.rank == 2, *operands, writing(result)], m * n * k))
    return finish(builder, result)


@lowers("linalg_cross.default")
def _cross(builder: Builder, x: Value, y: Value, *, dim: int = -1) -> Value:
    shape, dtype = builder.result.shape, builder.result.dtype
    xs, ys = ([builder.share(z).expand(shape).narrow(dim, i, 1) for i in range(3)] for z in (x, y))
    parts = [
        builder.map(lambda a, b, c, d: a * b - c * d, xs[i - 2], ys[i - 1], xs[i - 1], ys[i - 2])
        for i in range(3)
    ]
    return concatenate(builder, parts, dim, dtype)
