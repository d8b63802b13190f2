"""The torch functions that mean something else in a PopTorch model than in eager PyTorch.

Each table maps a function to what is called in its place. NotImplemented passes the call on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abele.base import torch_private
from abele.capture import current
from abele.functional import layers
from abele.functional.substitutes import eager_substitutes
from abele.ir.graph import Rules, map_tensors, rule_table
from poptorch.options import Options

_IPU = torch.device("ipu", 0)

_TORCH: Rules = {}
_substitute = rule_table(_TORCH)


def substitutes(options: Options, training: bool) -> list[Rules]:
    """The tables to try in turn: PopTorch's, then the engine's."""
    chosen: Rules = {}
    if options._Popart.options.get("groupNormStridedChannelGrouping"):
        chosen[functional.group_norm] = layers.strided_group_norm
    if not training:
        chosen[functional.batch_norm] = _batch_norm_without_update
    return [chosen, _TORCH, *eager_substitutes()]


@contextmanager
def layers_patched() -> Iterator[None]:
    """In this thread, replace what a function mode cannot see."""
    with (
        torch_private.autocast_device_renamed(_IPU.type, "cpu"),
        torch_private.cumulative_batch_norms(_cumulative_batch_norm),
    ):
        yield


def _cumulative_batch_norm(layer: Any, x: Tensor) -> Tensor:
    """With `momentum=None`, the statistics are the means of those of all batches so far."""
    running = layer.running_mean, layer.running_var
    latest = list(map(torch.zeros_like, running))
    y = functional.batch_norm(
        x, latest[0], latest[1], layer.weight, layer.bias, True, 1.0, layer.eps
    )
    share = 1 / layer.num_batches_tracked.add_(1)
    for mean, new in zip(running, latest, strict=True):
        mean.copy_(mean.float().lerp(new.float(), share))
    return y


def _getter(name: str) -> Callable[..., Any]:
    getter: Callable[..., Any] = getattr(Tensor, name).__get__
    return getter


DEVICE = _getter("device")

_TORCH[DEVICE] = lambda x: _IPU
_TORCH[_getter("is_ipu")] = lambda x: True
_TORCH[_getter("dtype")] = lambda x: torch.int32 if x.dtype == torch.int64 else x.dtype
_TORCH[Tensor.ipu] = lambda x, *args, **kwargs: x  # type: ignore[attr-defined]
_TORCH[Tensor.int] = Tensor.long
_TORCH[Tensor.double] = Tensor.float
# An encoder then computes its padded positions, which eager inference skips.
_TORCH[torch_private.mask_is_left_aligned] = lambda *_: False


@_substitute(Tensor.view)
def _view_bits(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The bits of an integer are those of the int32 that the model sees."""
    dtype = kwargs.get("dtype", args[0] if args else None)
    if x.dtype != torch.int64 or not isinstance(dtype, torch.dtype) or dtype.itemsize == 8:
        return NotImplemented
    return current().converted_view(x, torch.int32).view(dtype)


def _with_dense_gradient(function: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    return function(*args, **options | {"sparse": False})


for _lookup in (functional.embedding, functional.embedding_bag):
    _TORCH[_lookup] = partial(_with_dense_gradient, _lookup)


def _with_pivots(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These want their integers in the 32 bits that the model sees."""
    args, kwargs = map_tensors(lambda x: x.int() if x.dtype == torch.int64 else x, (args, kwargs))
    return function(*args, **kwargs)


for _solver in (torch.lu_unpack, torch.lu_solve, torch.linalg.lu_solve, torch.linalg.ldl_solve):
    _TORCH[_solver] = partial(_with_pivots, _solver)


def _batch_norm_without_update(input: Tensor, *statistics: Any, **options: Any) -> Tensor:
    mean, variance = map_tensors(torch.clone, statistics)
    return functional.batch_norm(input, mean, variance, **options)
