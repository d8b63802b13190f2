"""What a front end calls in place of the torch functions that capture cannot follow.

Each keeps the meaning that the function has in eager PyTorch. A front end applies them from its
`TorchFunctionMode`, after any tables of its own, inside `torch_patched`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import Traced, checkpoint, constant_value, current
from abele.functional import geometry, layers, scattering
from abele.functional.masking import MASKED_WRITES
from abele.functional.packing import PACKED
from abele.functional.slicing import SCALAR_INDEXING
from abele.ir.graph import Rules, rule_table, tensors_of
from abele.ops.recurrent import RECURRENT

_TORCH: Rules = {}
_substitute = rule_table(_TORCH)


def eager_substitutes() -> list[Rules]:
    """The tables for one capture. They depend on which libraries have been loaded by now."""
    return [_TORCH, RECURRENT, PACKED, MASKED_WRITES, SCALAR_INDEXING, _extensions()]


def call_substituted(tables: Iterable[Rules], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the first substitute for `func` that does not return NotImplemented, or else `func`."""
    for table in tables:
        if func in table and (result := table[func](*args, **kwargs)) is not NotImplemented:
            return result
    return func(*args, **kwargs)


@contextmanager
def torch_patched() -> Iterator[None]:
    """Replace what a function mode cannot see: `torch.compile`, checkpoints and causal masks."""
    with (
        torch_private.compiled_functions_uncompiled(),
        torch_private.checkpoints_marked(checkpoint),
        torch_private.causal_masks_detected(lambda mask: constant_value(mask) is not None),
    ):
        yield


_TORCH[functional.one_hot] = layers.one_hot
_TORCH[functional.gaussian_nll_loss] = layers.gaussian_nll_loss
_TORCH[Tensor.__repr__] = Traced.__repr__
_TORCH[Tensor.__format__] = Traced.__format__


def _read(method: str, reader: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    values = current().data_of(x, reader)
    with current().paused():  # Or else NumPy is handed the memory of a traced alias.
        return getattr(values, method)(*args, **kwargs)


_TORCH[Tensor.tolist] = partial(_read, "tolist", ".tolist()")
_TORCH[Tensor.numpy] = partial(_read, "numpy", ".numpy()")
_TORCH[Tensor.__array__] = partial(_read, "__array__", ".numpy()")


@_substitute(vars(Tensor.__base__)["data"].__set__)
def _set_data(x: Tensor, new: Tensor) -> None:
    with torch.no_grad():
        current().rebind(x, new)


@_substitute(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Tensor, places: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(places, Tensor):
        return NotImplemented
    return input.tensor_split(current().data_of(places, "tensor_split").tolist(), *args, **kwargs)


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


@_substitute(functional.ctc_loss)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    *rest: Any,
    **options: Any,
) -> Tensor:
    # Torch writes a list of lengths straight into a tensor's memory.
    lengths = torch.as_tensor(input_lengths), torch.as_tensor(target_lengths)
    return functional.ctc_loss(log_probs, targets, *lengths, *rest, **options)


@_substitute(functional.linear_cross_entropy)
def _linear_cross_entropy(*args: Any, **options: Any) -> Tensor:
    # The options only choose a way to save memory, with an operator that reads its labels.
    options["options"] = None
    return functional.linear_cross_entropy(*args, **options)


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
