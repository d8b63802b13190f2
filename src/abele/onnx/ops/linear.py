"""Matrix products, and the attention that is built from them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.registry import onnx_op
from abele.onnx.tensors import spaced


@onnx_op("MatMul")
def matmul(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    for side, x in (("lhs", a), ("rhs", b)):
        if x.dim() == 0:
            raise ValueError(f"doesn't support scalar tensor input as the {side} input")
    if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
        left, right = call.node.proto.input
        raise ValueError(
            f"contracting dimensions unequal: lhs '{left}' {spaced(a.shape)}, "
            f"rhs '{right}' {spaced(b.shape)}"
        )
    return a @ b


@onnx_op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    broadcast: int = 0,
    call: Call,
) -> Tensor:
    if call.node.opset < 29 and a.dim() > 2:
        # Caffe2's exports rely on a batch of images becoming a matrix.
        a = a.flatten(1)
    a = a.mT if trans_a and a.dim() > 1 else a
    weight = b if trans_b else b.mT
    if c is not None and c.shape == weight.shape[:1] and alpha == beta == 1:
        return F.linear(a, weight, c)
    result = F.linear(a, weight) if alpha == 1 else alpha * F.linear(a, weight)
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else beta * c)
    return result.to(a.dtype)


@onnx_op("Einsum", since=12)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs).to(inputs[0].dtype)


@onnx_op("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


@onnx_op("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    call: Call,
) -> Tensor | tuple[Tensor, ...]:
    extras = cache or softcap or softmax_precision or max(left_window_size, right_window_size) >= 0
    awkward_mask = mask is not None and (is_causal or mask.shape[-1] != key.shape[-2])
    if extras or awkward_mask or call.output_count > 1:
        return call.run_function()
    joined_heads = query.dim() == 3
    if joined_heads:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (key, value))
    if (sharers := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(sharers, 1) for x in (key, value))
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale
    )
    return result.transpose(1, 2).flatten(2) if joined_heads else result
