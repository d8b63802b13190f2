"""Matrix products, convolutions and attention, as calls of the kernel library."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import REGISTERS, Number
from abele.backends.native.kernels import library
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, per_axis, require
from abele.backends.native.tasks import Call, Matrix, Pointer
from abele.backends.native.values import Strided, Value

aten = torch.ops.aten


def single(builder: Builder, x: Value) -> Value:
    """`x` as float32, the only type that the library takes."""
    require(REGISTERS[x.dtype] == torch.float32)
    return builder.widen(x)


def reading(memory: Strided) -> Pointer:
    return Pointer(memory.buffer, memory.offset)


def writing(value: Value) -> Pointer:
    """The address of a value made by `Builder.empty`."""
    (buffer,) = value.buffers()
    return Pointer(buffer, written=True)


def dense(builder: Builder, x: Value | None, order: Sequence[int] | None = None) -> Pointer | None:
    return None if x is None else reading(builder.dense(single(builder, x), order))


def _scratch(builder: Builder, size: int) -> Pointer:
    return writing(builder.empty([size], torch.float32))


# Matrix products.


def _product(builder: Builder, a: Value, b: Value, bias: Value | None = None) -> Value:
    """The product of two matrices, or of two batches of them, in float32."""
    a, b = single(builder, a), single(builder, b)
    *batch, m, k = a.shape
    n, count = b.shape[-1], prod(batch)
    left, right = builder.strided(a), builder.strided(b)
    shape = [count, m, n, k, *(0, *left.strides)[-3:], *(0, *right.strides)[-3:], m * n, n]
    operand = reading(right)
    if right.buffer.constant and not left.buffer.constant:
        packed = _scratch(builder, library.gemm_packed_size(count, k, n))
        builder.add(Call("gemm_pack", [shape, operand, packed], 16 * b.size))
        shape, operand = [*shape, True], Pointer(packed.buffer)
    result = builder.empty([*batch, m, n], torch.float32)
    target = writing(result)
    arguments = [shape, reading(left), operand, dense(builder, bias), target]
    builder.add(Call("gemm", arguments, result.size * k, Matrix(target.buffer, m, n, True)))
    return result


def _is_wanted_transposed(builder: Builder) -> bool:
    """Whether the node's result is transposed before any other use, as a weight's gradient may be."""
    node, flips = builder.node, 0
    while len(node.users) == 1 and (node := next(iter(node.users))).target is aten.t.default:
        flips += 1
    return flips % 2 == 1


@lowers("mm.default", "bmm.default")
def _mm(builder: Builder, a: Value, b: Value) -> Value:
    if _is_wanted_transposed(builder):
        return finish(builder, _product(builder, b.transpose(), a.transpose()).transpose())
    return finish(builder, _product(builder, a, b))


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


# Convolutions.


class _Convolution:
    """The geometry of a plain convolution from `x` to `y`, whichever way it is run."""

    def __init__(
        self,
        builder: Builder,
        x: Sequence[int],
        y: Sequence[int],
        weight: Value,
        settings: Sequence[Any],
        groups: int,
    ) -> None:
        axes = len(x) - 2
        require(axes in (1, 2) and prod(weight.shape[2:]) <= library.MAX_TAPS)
        sliding = [per_axis(setting, axes) for setting in settings]
        spatial = [
            list(axis) for axis in zip(x[2:], y[2:], weight.shape[2:], *sliding, strict=True)
        ]
        self.builder, self.x, self.y, self.weight, self.groups = builder, x, y, weight, groups
        self.shape = [x[0], x[1], y[1], groups, *[[1, 1, 1, 1, 0, 1], *spatial][-2:]]
        self.order = [0, *range(2, len(x)), 1]
        self.work = prod(y) * max(prod(weight.shape[1:]), 32)

    def forward(self, x: Value, bias: Value | None) -> Value:
        shape, weight = self.shape, self.builder.dense(single(self.builder, self.weight))
        operand = reading(weight)
        if weight.buffer.constant:
            packed = _scratch(
                self.builder, library.conv_packed_size(self.weight.shape, self.groups)
            )
            self.builder.add(Call("conv_pack", [shape, operand, packed], 16 * self.weight.size))
            shape, operand = [*shape, True], Pointer(packed.buffer)
        return self._image("conv_forward", shape, x, operand, bias, self.y)

    def input_grad(self, dy: Value, bias: Value | None = None) -> Value:
        return self._image(
            "conv_input_grad", self.shape, dy, dense(self.builder, self.weight), bias, self.x
        )

    def weight_grad(self, x: Value, dy: Value) -> Value:
        builder, shape = self.builder, self.weight.shape
        result = builder.empty(shape, torch.float32)
        target, shared = (
            writing(result),
            _scratch(builder, library.conv_weight_grad_shared_size(shape)),
        )
        images = [dense(builder, image, self.order) for image in (x, dy)]
        matrix = Matrix(target.buffer, shape[0], prod(shape[1:]), True)
        builder.add(
            Call("conv_weight_grad", [self.shape, *images, target, shared], self.work, matrix)
        )
        return result

    def _image(
        self, function: str, shape: list, source: Value, weight: Any, bias: Any, size: Sequence[int]
    ) -> Value:
        builder = self.builder
        result = builder.empty(size, torch.float32, self.order)
        target = writing(result)
        arguments = [
            shape,
            dense(builder, source, self.order),
            weight,
            dense(builder, bias),
            target,
        ]
        matrix = Matrix(target.buffer, result.size // size[1], size[1], False)
        builder.add(Call(function, arguments, self.work, matrix))
        return result


@lowers("convolution")
def _convolution(
    builder: Builder, x: Value, weight: Value, bias: Value | None, *settings: Any
) -> Value:
    *sliding, transposed, _, groups = settings
    if transposed:
        plain = _Convolution(builder, builder.result.shape, x.shape, weight, sliding, groups)
        return finish(builder, plain.input_grad(x, bias))
    plain = _Convolution(builder, x.shape, builder.result.shape, weight, sliding, groups)
    return finish(builder, plain.forward(x, bias))


@lowers("convolution_backward")
def _convolution_backward(
    builder: Builder, grad: Value, x: Value, weight: Value, _: Any, *settings: Any
) -> Any:
    *sliding, transposed, _, groups, wanted = settings
    source, result = (grad, x) if transposed else (x, grad)
    plain = _Convolution(builder, source.shape, result.shape, weight, sliding, groups)
    dx = dw = db = None
    if wanted[0]:
        dx = finish(builder, plain.forward(grad, None) if transposed else plain.input_grad(grad), 0)
    if wanted[1]:
        dw = finish(builder, plain.weight_grad(source, result), 1)
    if wanted[2]:
        db = finish(builder, builder.reduce("add", grad, plain.order[:-1]), 2)
    return dx, dw, db


# Attention.


def _heads(builder: Builder, x: Value) -> list:
    memory = builder.strided(single(builder, x), lambda s: s[3] == 1 or x.shape[3] == 1, range(4))
    return [reading(memory), *memory.strides[:3]]


def _new_heads(builder: Builder, like: Value) -> tuple[Value, list]:
    """A result laid out as `like` is, since it usually goes through the same reshapes in reverse."""
    order = [dim for dim in builder.order_of(like) if dim != 3]
    result = builder.empty(like.shape, torch.float32, [*order, 3])
    return result, [writing(result), *builder.strided(result).strides[:3]]


def _attention(
    builder: Builder,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> tuple[list, list, int]:
    """The shape, the operands and the work of an attention."""
    batch, heads, queries, depth = q.shape
    require(not dropout and k.shape == v.shape and k.shape[0] == batch and k.shape[3] == depth)
    key_heads, keys = k.shape[1:3]
    operands = [_heads(builder, x) for x in (q, k, v)]
    if mask is None:
        operands.append([None, 0, 0, 0])
    else:
        mask = single(builder, mask).reshape([1] * (4 - mask.rank) + list(mask.shape))
        mask = mask.expand([*mask.shape[:3], keys])
        pointer, *strides = _heads(builder, mask)
        operands.append(
            [pointer, *(s * (n > 1) for s, n in zip(strides, mask.shape, strict=False))]
        )
    scale = depth**-0.5 if scale is None else float(scale)
    return (
        [batch, heads, key_heads, queries, keys, depth, scale, causal],
        operands,
        2 * q.size * keys,
    )


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention_forward(
    builder: Builder,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    shape, operands, work = _attention(builder, q, k, v, dropout, causal, attn_mask, scale)
    result, heads = _new_heads(builder, q)
    totals = builder.empty(q.shape[:3], torch.float32)
    builder.add(Call("attention_forward", [shape, *operands, heads, writing(totals)], work))
    return finish(builder, result, 0), finish(builder, totals, 1)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    builder: Builder,
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    totals: Value,
    *settings: Any,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    dropout, causal = settings
    shape, operands, work = _attention(builder, q, k, v, dropout, causal, attn_mask, scale)
    results, heads = zip(*(_new_heads(builder, x) for x in (q, k, v)), strict=True)
    saved = [_heads(builder, out), dense(builder, totals)]
    builder.add(
        Call(
            "attention_backward",
            [shape, _heads(builder, grad), *operands, *saved, *heads],
            3 * work,
        )
    )
    return [finish(builder, result, place) for place, result in enumerate(results)]
