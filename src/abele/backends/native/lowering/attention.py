"""Attention, as calls of the kernel library."""

from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.lowering.calls import dense, reading, single, writing
from abele.backends.native.lowering.reductions import finish
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Call
from abele.backends.native.values import Value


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
