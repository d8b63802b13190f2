"""Half precision is a way to store tensors: products, sums and norms are computed in float32.

CPUs multiply float16 matrices a hundred times more slowly than float32 ones.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from abele.ir.graph import Rules, map_tensors, tensors_of

HALVES = (torch.float16, torch.bfloat16)

_WIDENED = """
    mm addmm bmm baddbmm addbmm mv addmv dot convolution convolution_backward
    native_batch_norm_backward native_layer_norm_backward native_group_norm_backward
    _scaled_dot_product_flash_attention_for_cpu_backward embedding_dense_backward
    avg_pool3d avg_pool3d_backward _cdist_forward _cdist_backward
    nll_loss_backward nll_loss2d_backward
"""
# What these save for the backward pass stays in float32. A count of labels can overflow a half.
_WIDENED_WITH_STATISTICS = """
    native_batch_norm native_layer_norm native_group_norm nll_loss_forward nll_loss2d_forward
    _scaled_dot_product_flash_attention_for_cpu
"""


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is in half precision, and otherwise as it is."""
    return x.float() if x.dtype in HALVES else x


def at_least_float(x: Tensor) -> Tensor:
    """`x` as float32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def _updates_statistics(operator: Any, args: Sequence[Any]) -> bool:
    is_norm = operator is torch.ops.aten.native_batch_norm.default
    return is_norm and args[3] is not None and args[4] is not None and bool(args[5])


def _in_float32(operator: Any, keeps_statistics: bool) -> Callable[..., Any]:
    def rule(*args: Any, **kwargs: Any) -> Any:
        dtypes = [x.dtype for x in tensors_of((args, kwargs)) if x.is_floating_point()]
        if not any(dtype in HALVES for dtype in dtypes):
            return NotImplemented
        if _updates_statistics(operator, args):
            # A widened copy would take the update. Capture spells it out, and comes back without.
            return NotImplemented

        def narrow(x: Tensor) -> Tensor:
            return x.to(dtype) if x.is_floating_point() else x

        # A layer's result has its input's dtype. Other mixtures are promoted.
        layer = keeps_statistics or operator is torch.ops.aten.convolution.default
        dtype = dtypes[0] if layer else reduce(torch.promote_types, dtypes)
        result = operator(*map_tensors(widened, args), **map_tensors(widened, kwargs))
        return (narrow(result[0]), *result[1:]) if keeps_statistics else map_tensors(narrow, result)

    return rule


def _rules(names: str, keeps_statistics: bool) -> Rules:
    operators = (getattr(torch.ops.aten, name).default for name in names.split())
    return {operator: _in_float32(operator, keeps_statistics) for operator in operators}


HALF: Rules = _rules(_WIDENED, False) | _rules(_WIDENED_WITH_STATISTICS, True)
