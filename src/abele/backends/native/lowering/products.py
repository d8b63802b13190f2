"""Matrix products, as calls of the kernel library."""

from math import prod

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Number
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import dense, packed, reading, single, writing
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers
from abele.backends.native.tasks import Call, Matrix
from abele.backends.native.values import Value

aten = torch.ops.aten


def _product(
    builder: Builder, a: Value, b: Value, bias: Value | None = None, rounds: bool = False
) -> Value:
    """The product of two matrices, or of two batches of them, in float32.

    If it `rounds`, the factors are taken to bfloat16 first.
    """
    a, b = single(builder, a), single(builder, b)
    *batch, m, k = a.shape
    n, count = b.shape[-1], prod(batch)
    if batch and not builder.strided(b).strides[0]:
        matrix = b.narrow(0, 0, 1).reshape([k, n])
        return _product(builder, a.reshape([count * m, k]), matrix, bias, rounds).reshape(
            [count, m, n]
        )
    if rounds:
        a, b = _in_pairs(builder, a), _in_pairs(builder, b.transpose()).transpose()
        k = a.shape[-1]
    left, right = builder.strided(a), builder.strided(b)
    shape = [count, m, n, k, *(0, *left.strides)[-3:], *(0, *right.strides)[-3:], m * n, n]
    operand = reading(right)
    if right.buffer.constant and not left.buffer.constant:
        operand = packed(builder, "gemm_pack", shape, right, library.gemm_packed_size(count, k, n))
        shape = [*shape, True]
    result = builder.empty([*batch, m, n], torch.float32)
    target = writing(result)
    arguments = [shape, reading(left), operand, dense(builder, bias), target]
    function = "gemm_of_pairs" if rounds else "gemm"
    builder.add(Call(function, arguments, result.size * k, Matrix(target.buffer, m, n, True)))
    return result


def _in_pairs(builder: Builder, x: Value) -> Value:
    """`x` in bfloat16, with two elements of a row in each element of the result."""
    *batch, rows, k = x.shape
    memory = builder.strided(x, lambda strides: 1 in strides[-2:], range(x.rank))
    order = list(range(x.rank))
    if memory.strides[-1] != 1:
        order[-2:] = order[-1], order[-2]
    pairs = builder.empty([*batch, rows, (k + 1) // 2], torch.float32, order)
    shape = [prod(batch), rows, k, *(0, *memory.strides)[-3:]]
    builder.add(Call("round_in_pairs", [shape, reading(memory), writing(pairs)], 16 * x.size))
    return pairs


def _is_wanted_transposed(builder: Builder) -> bool:
    """Whether the result is transposed before any other use, as a weight's gradient may be."""
    node, flips = builder.node, 0
    while len(node.users) == 1 and (node := next(iter(node.users))).target is aten.t.default:
        flips += 1
    return flips % 2 == 1


@lowers("mm.default", "bmm.default")
def _mm(builder: Builder, a: Value, b: Value, rounds: bool = False) -> Value:
    if _is_wanted_transposed(builder):
        return finish(
            builder, _product(builder, b.transpose(), a.transpose(), None, rounds).transpose()
        )
    return finish(builder, _product(builder, a, b, None, rounds))


@lowers("abele::bfloat16_product")
def _bfloat16_product(builder: Builder, a: Value, b: Value, bias: Value | None) -> Value:
    if bias is None:
        return _mm(builder, a, b, rounds=True)
    return finish(builder, _product(builder, a, b, bias, rounds=True))


@lowers("mv")
def _mv(builder: Builder, a: Value, x: Value) -> Value:
    return finish(builder, _product(builder, x.reshape([1, x.size]), a.transpose()))


@lowers("addmm.default", "baddbmm.default")
def _addmm(
    builder: Builder, c: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    if alpha == beta == 1 and c.shape[-1:] == (c.size,) == b.shape[-1:]:
        return finish(builder, _product(builder, a, b, c))
    product = builder.map(lambda x: x * alpha, _product(builder, a, b))
    if beta != 0:
        product = builder.map(lambda x, c: x + c * beta, product, single(builder, c))
    return finish(builder, product)
