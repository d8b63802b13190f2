"""Sparse tensors from outside `forward`. Graphs hold none, so they are constants of the host."""

from typing import Any

import torch
from torch import Tensor

from abele.capture import Traced, current
from abele.ir.graph import map_tensors, tensors_of
from poptorch._errors import Error
from poptorch._trace.promotion import is_in_place

_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "addmm")
_SPARSE_PRODUCTS = ("_sparse_mm", "spmm")


def is_sparse(x: Tensor) -> bool:
    return not isinstance(x, Traced) and x.layout != torch.strided


def call_with_sparse(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A product is recorded under `mode` with the dense matrix. Anything else is computed now."""
    recorder, name = current(), getattr(func, "__name__", "")
    if name in _PRODUCTS + _SPARSE_PRODUCTS and (name in _PRODUCTS or len(args) + len(kwargs) == 2):
        with recorder.paused():
            args, kwargs = map_tensors(_dense, (args, kwargs))
        return mode.__torch_function__(func if name in _PRODUCTS else torch.mm, (), args, kwargs)
    others = [x for x in tensors_of((args, kwargs)) if not is_sparse(x)]
    values = {id(x): recorder.constant_value(mode.twin(x)) for x in others}
    if "out" in kwargs or is_in_place(name) or any(x is None for x in values.values()):
        raise Error(
            f"{name}{recorder.origins.here()} takes a sparse tensor, which a compiled model can "
            "only read, or use in a matrix product. Convert it with to_dense()."
        )
    args, kwargs = map_tensors(lambda x: values.get(id(x), x), (args, kwargs))
    with recorder.paused():
        return func(*args, **kwargs)


def _dense(x: Tensor) -> Tensor:
    if not is_sparse(x):
        return x
    if x.requires_grad:
        raise Error("A sparse tensor cannot be trained. Detach it, or make it a dense parameter.")
    return x.to_dense()
