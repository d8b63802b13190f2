"""Attention, as calls of the kernel library."""

from math import inf
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, where
from abele.backends.native.kernels import library
from abele.backends.native.lowering.calls import dense, reading, single, writing
from abele.backends.native.lowering.factors import are_paired
from abele.backends.native.lowering.pointwise import exp, log
from abele.backends.native.lowering.products import product
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.shapes import positions
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Call
from abele.backends.native.values import Value

_SHORTEST_PAIRED = 64
"""With a shorter side, rounding the factors of each block to bfloat16 costs what it saves."""


def _heads(builder: Builder, x: Value) -> list:
    memory = builder.strided(single(builder, x), lambda s: s[3] == 1 or x.shape[3] == 1, range(4))
    return [reading(memory), *memory.strides[:3]]


def _new_heads(builder: Builder, like: Value) -> tuple[Value, list]:
    """A result laid out as `like` is, since it usually undoes the same reshapes."""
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
    shape = [batch, heads, key_heads, queries, keys, depth, scale, causal]
    is_paired = min(queries, keys, depth) >= _SHORTEST_PAIRED and are_paired(*builder.node.args[:3])
    return [*shape, *["&kRoundedPairs"] * is_paired], operands, 2 * q.size * keys


def _call(builder: Builder, function: str, shape: list, operands: list, work: int) -> None:
    extras = [library.BFLOAT16] * ("&kRoundedPairs" in shape)
    builder.add(Call(function, [shape, *operands], work, None, extras))


class _Whole:
    """Attention from all its scores at once, for float64, which the library lacks.

    The queries of the heads that share keys are the rows of one matrix.
    """

    def __init__(
        self,
        builder: Builder,
        q: Value,
        k: Value,
        v: Value,
        dropout: float,
        causal: bool,
        mask: Value | None,
        scale: float | None,
    ) -> None:
        require(not dropout and k.shape == v.shape and k.shape[::3] == q.shape[::3])
        self.builder, self.count = builder, k.shape[0] * k.shape[1]
        self.scale = q.shape[3] ** -0.5 if scale is None else scale
        self.q, self.k, self.v = map(self._matrices, (q, k, v))
        scores = product(builder, self.q, self.k.transpose()).reshape([*q.shape[:3], k.shape[2]])
        scores = builder.map(lambda score: score * self.scale, scores)
        if mask is not None:
            scores = builder.map(Expr.__add__, scores, builder.convert(mask, q.dtype))
        if causal:
            places = positions(scores.shape, 2), positions(scores.shape, 3)
            scores = builder.map(lambda x, i, j: where(j <= i, x, -inf), scores, *places)
        self.scores = self._matrices(scores)

    def forward(self) -> list[Value]:
        builder = self.builder
        peak = builder.reduce("maximum", builder.share(self.scores), [2])
        terms = builder.map(lambda x, peak: exp(x - peak), self.scores, peak)
        totals = builder.map(
            lambda total, peak: where(peak.eq(-inf), 0, log(total) + peak),
            builder.reduce("add", terms, [2]),
            peak,
        )
        result = product(builder, self._weights(totals), self.v)
        return [finish(builder, result, 0), finish(builder, totals, 1)]

    def backward(self, grad: Value, out: Value, totals: Value) -> list[Value]:
        builder, grad = self.builder, self._matrices(grad)
        weights = builder.share(self._weights(totals.reshape([*grad.shape[:2], 1])))
        mean = builder.reduce("add", builder.map(Expr.__mul__, grad, self._matrices(out)), [2])
        slopes = builder.map(
            lambda weight, slope, mean: weight * (slope - mean) * self.scale,
            *(weights, product(builder, grad, self.v.transpose()), mean),
        )
        pairs = (slopes, self.k), (slopes.transpose(), self.q), (weights.transpose(), grad)
        return [finish(builder, product(builder, *pair), i) for i, pair in enumerate(pairs)]

    def _matrices(self, x: Value) -> Value:
        return x.reshape([self.count, x.size // (self.count * x.shape[3]), x.shape[3]])

    def _weights(self, totals: Value) -> Value:
        return self.builder.map(lambda x, total: exp(x - total), self.scores, totals)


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
    if q.dtype == torch.float64:
        return _Whole(builder, q, k, v, dropout, causal, attn_mask, scale).forward()
    shape, operands, work = _attention(builder, q, k, v, dropout, causal, attn_mask, scale)
    result, heads = _new_heads(builder, q)
    totals = builder.empty(q.shape[:3], torch.float32)
    _call(builder, "attention_forward", shape, [*operands, heads, writing(totals)], work)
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
    if q.dtype == torch.float64:
        whole = _Whole(builder, q, k, v, dropout, causal, attn_mask, scale)
        return whole.backward(grad, out, totals)
    shape, operands, work = _attention(builder, q, k, v, dropout, causal, attn_mask, scale)
    results, heads = zip(*(_new_heads(builder, x) for x in (q, k, v)), strict=True)
    saved = [_heads(builder, out), dense(builder, totals)]
    operands = [_heads(builder, grad), *operands, *saved, *heads]
    _call(builder, "attention_backward", shape, operands, 3 * work)
    return [finish(builder, result, place) for place, result in enumerate(results)]
