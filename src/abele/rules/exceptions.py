"""Floating-point exceptions: a fault at the first operator that makes an infinity or a NaN."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.base.torch_private import Operator, operator_name, schema
from abele.capture import current
from abele.ir.graph import Rules, map_tensors, tensors_of
from abele.ops.gradients import with_gradient

_ARITHMETIC = """
    add sub rsub mul div pow reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit xlogy
    sin cos tan sinh cosh asin acos acosh atanh erfinv lgamma digamma fmod remainder floor_divide
    addcmul addcdiv lerp hypot _to_copy sum mean prod cumsum cumprod var std linalg_vector_norm
    index_add scatter_add mm addmm bmm baddbmm addbmm mv addmv dot convolution _softmax _log_softmax
    native_batch_norm native_layer_norm native_group_norm mse_loss smooth_l1_loss huber_loss
    nll_loss_forward nll_loss2d_forward _scaled_dot_product_flash_attention_for_cpu
"""
_COMPARISONS = "lt le gt ge"

Rule = Callable[..., Any]


@contextmanager
def trapping(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Check the result of each operator that is recorded inside, and the gradients of `weights`.

    An operator may pass on an infinity or a NaN that it was given. The backward pass is checked
    only at its end, since torch's formulas divide by zero in elements that they then discard.
    """
    for name, weight in weights.items():
        if weight.requires_grad:
            weight.register_hook(partial(_checked_gradient, name))
    with current().applying(_rules()):
        yield


def checked_finite(x: Tensor, sources: Sequence[Tensor], message: str) -> Tensor:
    """`x`, after a fault if computing it from `sources`, in any way, overflowed or was invalid."""
    check = partial(_checked, args=sources, pointwise=False, invalid=message, overflow=message)
    return with_gradient(x, check, lambda grad: grad)


def _checked(x: Tensor, args: Any, pointwise: bool, invalid: str, overflow: str) -> Tensor:
    if not x.is_floating_point():
        return x
    x = ops.guard(x, _anywhere(torch.isnan, args, pointwise) | ~x.isnan(), invalid)
    return ops.guard(x, _anywhere(torch.isinf, args, pointwise) | ~x.isinf(), overflow)


def _checked_gradient(name: str, grad: Tensor) -> Tensor:
    message = f"Floating-point exception: the gradient of {name} is not finite."
    return ops.guard(grad, grad.isfinite(), message)


@cache
def _rules() -> Rules:
    return {
        operator: make(operator)
        for names, make in ((_ARITHMETIC, _checked_arithmetic), (_COMPARISONS, _checked_comparison))
        for packet in (getattr(torch.ops.aten, name) for name in names.split())
        for operator in (getattr(packet, overload) for overload in packet.overloads())
        if not schema(operator).is_mutable
    }


def _anywhere(test: Callable[[Tensor], Tensor], args: Any, pointwise: bool) -> Tensor:
    """For each element of the result, whether `test` holds of an argument that it depends on."""
    special = [torch.tensor(x) for x in args if isinstance(x, float) and not math.isfinite(x)]
    found = torch.tensor(False)
    for x in (*tensors_of(args), *special):
        if x.is_floating_point():
            found = found | (test(x) if pointwise else test(x).any())
    return found


def _message(operator: Operator, event: str) -> str:
    name = operator_name(operator).strip("_").replace("to_copy", "a conversion")
    return f"Floating-point exception: {name}{current().tape.origin} {event}."


def _checked_arithmetic(operator: Operator) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Any:
        pointwise = torch.Tag.pointwise in operator.tags
        invalid = _message(operator, "has no real result")
        overflow = _message(operator, "overflowed or divided by zero")
        result = operator(*args, **kwargs)
        return map_tensors(lambda x: _checked(x, args, pointwise, invalid, overflow), result)

    return rule


def _checked_comparison(operator: Operator) -> Rule:
    def rule(*args: Any) -> Tensor:
        ordered = ~_anywhere(torch.isnan, args, torch.Tag.pointwise in operator.tags)
        return ops.guard(operator(*args), ordered, _message(operator, "compared a NaN"))

    return rule
