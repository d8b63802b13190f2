"""Operations that say something about a model and leave its values as they are."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from abele import capture
from abele.ops import printing
from poptorch._errors import Error
from poptorch._structures import tensors_in
from poptorch._trace.dialect import current_dialect, isRunningOnIpu, one_operation
from poptorch.enums import MatMulSerializationMode, OverlapMode

Structure = TypeVar("Structure")


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Mark `x`, reduced by "sum", "mean" or "none", as the loss that training should lower."""
    if reduction not in ("sum", "mean", "none"):
        raise AssertionError(f"Unsupported reduction type {reduction!r}: use sum, mean or none.")
    loss = x if reduction == "none" else x.sum() if reduction == "sum" else x.mean()
    dialect = current_dialect()
    return loss if dialect is None else dialect.losses.mark(dialect.twin(loss), chosen=True)


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keep these values for the backward pass, which computes the earlier ones again.

    Returns its one argument, or a tuple of several.
    """
    capture.checkpoint()
    return tensors[0] if len(tensors) == 1 else tensors


@one_operation
def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """`tensor`, which an executor prints to stderr for each micro-batch.

    `float_format` is "auto", "fixed", "scientific" or "none". A tensor with more elements than
    `summarise_threshold` shows only `edge_items` at each end of each dimension.
    """
    if not isRunningOnIpu():
        return tensor
    sizes = summarise_threshold, edge_items, max_line_width, digits
    style = printing.Style(*sizes, float_format.lower(), separator, open_bracket, close_bracket)
    return printing.printed(tensor, title, style, f"{title}_gradient" if print_gradient else None)


def nop(tensor: Tensor) -> Tensor:
    """`tensor` itself."""
    return _checked_tensor(tensor, "nop")


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """`tensor` itself. The proportion only tunes an IPU."""
    return _checked_tensor(tensor, "set_available_memory")


def _checked_tensor(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"poptorch.{name} takes a tensor, not a {type(tensor).__name__}.")
    return tensor


def set_overlap_for_input(input_tensors: Structure, mode: OverlapMode) -> Structure:
    """`input_tensors` themselves. The mode only tunes an IPU."""
    return _overlapped("input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Structure, mode: OverlapMode) -> Structure:
    """`output_tensors` themselves. The mode only tunes an IPU."""
    return _overlapped("output", output_tensors, mode)


def _overlapped(kind: str, tensors: Structure, mode: OverlapMode) -> Structure:
    if OverlapMode(mode) != OverlapMode.NoOverlap and (dialect := current_dialect()):
        dialect.overlapped[kind] += tensors_in(tensors)
    return tensors


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """The matrix product. The other arguments only tune an IPU."""
    MatMulSerializationMode(mode)
    return torch.matmul(lhs, rhs)


class NameScope:
    """A context that names the operations inside it, in messages and profiles."""

    def __init__(self, name: str):
        if not isinstance(name, str):
            raise AssertionError(f"The name of a NameScope must be a string, not {name!r}.")
        self.name = name
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._open.append(capture.scope(self.name))
        self._open[-1].__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)


class Attribute(nullcontext[None]):
    """A context whose attributes are hints to an IPU's compiler. They have no effect."""

    def __init__(self, **kwargs: Any):
        super().__init__()
        self.attributes = kwargs
