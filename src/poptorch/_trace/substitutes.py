"""The torch functions that mean something else, or need help, in a model that is being compiled.

Each table maps a function to what is called in its place. NotImplemented passes the call on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import Traced, current
from abele.functional import geometry, layers, scattering
from abele.functional.packing import PACKED
from abele.functional.slicing import SCALAR_INDEXING
from abele.ir.graph import Rules, map_tensors, rule_table, tensors_of
from abele.ops.recurrent import RECURRENT
from poptorch.options import Options

_IPU = torch.device("ipu", 0)

_TORCH: Rules = {}
_substitute = rule_table(_TORCH)


def substitutes(options: Options, training: bool) -> list[Rules]:
    """The tables to try in turn."""
    chosen: Rules = {}
    if options._Popart.options.get("groupNormStridedChannelGrouping"):
        chosen[functional.group_norm] = layers.strided_group_norm
    if not training:
        chosen[functional.batch_norm] = _batch_norm_without_update
    return [chosen, _TORCH, RECURRENT, PACKED, SCALAR_INDEXING, _extensions()]


def _getter(name: str) -> Callable[..., Any]:
    getter: Callable[..., Any] = getattr(Tensor, name).__get__
    return getter


DEVICE = _getter("device")

_TORCH[DEVICE] = lambda x: _IPU
_TORCH[_getter("is_ipu")] = lambda x: True
_TORCH[_getter("dtype")] = lambda x: torch.int32 if x.dtype == torch.int64 else x.dtype
_TORCH[Tensor.ipu] = lambda x, *args, **kwargs: x  # type: ignore[attr-defined]
_TORCH[torch_private.mask_is_left_aligned] = lambda *_: False
_TORCH[Tensor.int] = Tensor.long
_TORCH[Tensor.double] = Tensor.float
_TORCH[functional.one_hot] = layers.one_hot
_TORCH[functional.gaussian_nll_loss] = layers.gaussian_nll_loss
for _name in ("tolist", "numpy", "__repr__", "__format__"):
    _TORCH[getattr(Tensor, _name)] = getattr(Traced, _name)


@_substitute(vars(Tensor.__base__)["data"].__set__)
def _set_data(x: Tensor, new: Tensor) -> None:
    with torch.no_grad():
        current().rebind(x, new)


@_substitute(Tensor.view)
def _view_bits(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The bits of an integer are those of the int32 that the model sees."""
    dtype = kwargs.get("dtype", args[0] if args else None)
    if x.dtype != torch.int64 or not isinstance(dtype, torch.dtype) or dtype.itemsize == 8:
        return NotImplemented
    return x.int().view(dtype)


@_substitute(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, places: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(places, Tensor):
        return NotImplemented
    return input.tensor_split(current().data_of(places, "tensor_split").tolist(), *args, **kwargs)


def _with_dense_gradient(function: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    return function(*args, **options | {"sparse": False})


for _lookup in (functional.embedding, functional.embedding_bag):
    _TORCH[_lookup] = partial(_with_dense_gradient, _lookup)


@_substitute(torch.tensor, torch.as_tensor)
def _tensor_of_tensors(data: Any, dtype: torch.dtype | None = None, *_: Any, **options: Any) -> Any:
    """Torch would read the tensors in a list straight from memory."""
    if isinstance(data, Tensor) or next(tensors_of(data), None) is None:
        return NotImplemented

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(stacked, item)))
        return torch.as_tensor(item, dtype=dtype).detach().reshape(())

    return stacked(data).requires_grad_(options.get("requires_grad", False))


def _with_pivots(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These want their integers in the 32 bits that the model sees."""
    args, kwargs = map_tensors(lambda x: x.int() if x.dtype == torch.int64 else x, (args, kwargs))
    return function(*args, **kwargs)


for _solver in (torch.lu_unpack, torch.lu_solve, torch.linalg.lu_solve, torch.linalg.ldl_solve):
    _TORCH[_solver] = partial(_with_pivots, _solver)


@_substitute(functional.ctc_loss)
def _ctc_loss(log_probs: Tensor, targets: Tensor, *lengths: Any, **options: Any) -> Tensor:
    # Torch writes a list of lengths straight into a tensor's memory.
    inputs, labels = (torch.as_tensor(each) for each in lengths)
    return functional.ctc_loss(log_probs, targets, inputs, labels, **options)


def _batch_norm_without_update(input: Tensor, *statistics: Any, **options: Any) -> Tensor:
    mean, variance = map_tensors(torch.clone, statistics)
    return functional.batch_norm(input, mean, variance, **options)


def _scatter(
    how: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Any:
    if out is not None:
        size = out.shape[dim]
    elif size is None:
        size = max(current().data_of(index, "A scatter without dim_size").flatten().tolist()) + 1
    if how == "prod":
        values = scattering.product(src, index, dim, out, size)
        return values if out is None else out.copy_(values)
    values, positions = scattering.extreme(src, index, dim, out, size, how)
    return values if out is None else out.copy_(values), positions


_EXTENSIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch_scatter", "scatter_max"): partial(_scatter, "amax"),
    ("torch_scatter", "scatter_min"): partial(_scatter, "amin"),
    ("torch_scatter", "scatter_mul"): partial(_scatter, "prod"),
    ("torch_spline_conv", "spline_basis"): geometry.spline_basis,
    ("torch_spline_conv", "spline_weighting"): geometry.spline_weighting,
}


def _extensions() -> Rules:
    """Substitutes for the C++ operators of PyTorch Geometric's libraries, if they are loaded."""
    return {
        operator: substitute
        for (library, name), substitute in _EXTENSIONS.items()
        if (operator := getattr(getattr(torch.ops, library), name, None)) is not None
    }
