"""What a GPU runs in place of the CPU's attention operators, which are what graphs hold.

In half precision it is torch's public function, so that torch chooses among its fused kernels and
gives each the strides that it needs. Otherwise it is plain products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.ir.graph import Rules, map_tensors
from abele.ops import define

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_OPERANDS = "Tensor query, Tensor key, Tensor values, Tensor? mask, bool causal, float? scale"


def _by_torch(
    query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: Any
) -> Tensor:
    if mask is not None and mask.dtype != query.dtype:
        limits = torch.finfo(query.dtype)
        mask = mask.where(mask.isinf(), mask.clamp(limits.min, limits.max)).to(query.dtype)
    if mask is not None and causal:  # Not every kernel takes both.
        visible = mask.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        mask, causal = mask.where(visible, -torch.inf), False
    key, values = _for_each_head(key, query), _for_each_head(values, query)
    return functional.scaled_dot_product_attention(
        query, key, values, mask, is_causal=causal, scale=scale
    )


@define(f"fused_attention({_OPERANDS}) -> Tensor", lambda query, *_: query.new_empty(query.shape))
def fused_attention(*operands: Any) -> Tensor:
    return _by_torch(*operands).contiguous()


@define(
    f"fused_attention_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    lambda _, *operands: tuple(x.new_empty(x.shape) for x in operands[:3]),
)
def fused_attention_backward(grad: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """It makes the forward pass again, since what that saves is each kernel's own affair."""
    # Autograd is off within an operator, and leaving inference mode is what turns it on.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        given = map_tensors(lambda x: x.clone() if x.is_inference() else x.detach(), operands)
        leaves = [x.requires_grad_() for x in given[:3]]
        return tuple(x.contiguous() for x in torch.autograd.grad(_by_torch(*given), leaves, grad))


def _weights(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float) -> Any:
    scores = query @ key.mT * scale
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.masked_fill(~visible, -torch.inf)
    scores = scores if mask is None else scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    total = total.masked_fill(total == -torch.inf, 0)  # A row that sees nothing gives zeros.
    return (scores - total).exp(), total.squeeze(-1)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    copies = query.shape[1] // x.shape[1]
    return x.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)


def _attention(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, total = _weights(query, _for_each_head(key, query), causal, attn_mask, scale)
    return weights @ _for_each_head(values, query), total


def _attention_backward(
    grad: Tensor, *args: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, ...]:
    query, key, values, result, _, _, causal = args
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    heads, key, values = key.shape[1], _for_each_head(key, query), _for_each_head(values, query)
    weights, _ = _weights(query, key, causal, attn_mask, scale)
    scores = weights * (grad @ values.mT - (grad * result).sum(-1, keepdim=True)) * scale
    shared = (scores.mT @ query, weights.mT @ grad)
    return scores @ key, *(x.unflatten(1, (heads, -1)).sum(2) for x in shared)


AS_PRODUCTS: Rules = {
    FORWARD: _attention,
    BACKWARD: _attention_backward,
}
