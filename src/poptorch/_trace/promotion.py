"""What happens when one call is given tensors of several floating-point dtypes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.nn import functional

from abele.ir.graph import map_tensors, tensors_of
from poptorch._trace.losses import LOSS_FUNCTIONS

_LAYER_NAMES = """
    linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    multi_head_attention_forward prelu
"""
_LAYERS = frozenset(getattr(functional, name) for name in _LAYER_NAMES.split())


def call_mixed(
    func: Any, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`call`, which does the work of `func`, with promotion wherever PyTorch refuses a mixture.

    A layer returns the dtype of its input, and a tensor that is changed in place keeps its own.
    """
    dtypes = [x.dtype for x in tensors_of((args, kwargs)) if x.is_floating_point()]
    if len(set(dtypes)) < 2:
        return call(*args, **kwargs)

    def call_in(dtype: torch.dtype) -> Any:
        return call(*_cast(args, dtype), **_cast(kwargs, dtype))

    widest = reduce(torch.promote_types, dtypes)
    if func in _LAYERS:
        return _cast(call_in(widest), dtypes[0])
    if func in LOSS_FUNCTIONS:
        return call_in(widest)
    try:
        return call(*args, **kwargs)
    except RuntimeError:
        ours = getattr(func, "__module__", None) or ""
        if kwargs.get("out") is not None or kwargs.get("inplace") or ours.startswith("poptorch"):
            raise
    name = getattr(func, "__name__", "")
    return call_in(dtypes[0] if is_in_place(name) else widest)


def is_in_place(name: str) -> bool:
    """Whether the torch function of this name changes its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _cast(item: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, item)
