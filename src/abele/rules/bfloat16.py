"""Float32 matrix products whose factors are rounded to bfloat16, if ABELE_PRODUCTS asks for that.

Sums stay in float32. Factors that are bfloat16 already need no rule: the native backend finds them.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from abele.base import settings
from abele.ir.graph import Rules, rule_table
from abele.ops import define

aten = torch.ops.aten

SMALLEST = 64
"""A product with a shorter side takes longer to round than it would save."""

BFLOAT16: Rules = {}
_rule = rule_table(BFLOAT16)


@define(
    "bfloat16_product(Tensor a, Tensor b, Tensor? bias) -> Tensor",
    lambda a, b, _: a.new_empty(*a.shape[:-1], b.shape[-1]),
)
def bfloat16_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """`a @ b + bias` in float32, once the elements of `a` and `b` are rounded to bfloat16."""
    product = a.bfloat16().float() @ b.bfloat16().float()
    return product if bias is None else product.add_(bias)


def is_fast() -> bool:
    """Whether this processor multiplies bfloat16 faster than float32, without AMX.

    AMD's with AVX512-BF16 do, and SSE4a marks AMD's. On Intel's the instruction is slow.
    """
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and features.get("sse4a"))


def _is_chosen() -> bool:
    asked = settings.products() == "bfloat16"
    if asked and not is_fast():
        warnings.warn(
            "ABELE_PRODUCTS is bfloat16, but that is faster only on an AMD processor with "
            "AVX512-BF16, so products stay in float32.",
            stacklevel=1,
        )
    return asked and is_fast()


def _product(rank: int, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    # Operands that do not fit are left to the operator, whose errors say why.
    fit = a.dim() == b.dim() == rank and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    if not fit or min(*a.shape[-2:], b.shape[-1]) < SMALLEST:
        return NotImplemented
    is_chosen = a.dtype == b.dtype == torch.float32 and _is_chosen()
    return bfloat16_product(a, b, bias) if is_chosen else NotImplemented


@_rule(aten.mm.default)
def _mm(a: Tensor, b: Tensor) -> Any:
    return _product(2, a, b)


@_rule(aten.bmm.default)
def _bmm(a: Tensor, b: Tensor) -> Any:
    return _product(3, a, b)


@_rule(aten.addmm.default)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_plain = alpha == beta == 1 and bias.shape == b.shape[1:] and bias.dtype == a.dtype
    return _product(2, a, b, bias) if is_plain else NotImplemented
