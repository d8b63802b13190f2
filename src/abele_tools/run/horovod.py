"""The common calls of `horovod.torch`, over the job that `poprun` or `torchrun` started.

Every exchange blocks, so the `name` that would match it up is not needed.
"""

import enum
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import popdist
from abele import distributed

__all__ = [
    "Average",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "grouped_allreduce",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


class ReduceOp(enum.Enum):
    Average = enum.auto()
    Sum = enum.auto()
    Min = enum.auto()
    Max = enum.auto()
    Product = enum.auto()


Average, Sum, Min, Max, Product = ReduceOp

_FOLDS: dict[ReduceOp, Callable[[Tensor, int], Tensor]] = {
    Min: torch.amin,
    Max: torch.amax,
    Product: torch.prod,
}
_initialized = False

rank, size, barrier = popdist.getInstanceIndex, popdist.getNumInstances, popdist.synchronize
local_rank = popdist.getLocalInstanceIndex


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"horovod.torch has no {name!r} here: Horovod is not installed, and Abele stands in only "
        f"for {', '.join(__all__)}."
    )


def init() -> None:
    global _initialized
    popdist.init()
    _initialized = True


def is_initialized() -> bool:
    return _initialized


def shutdown() -> None:
    """The process stays in the job, which its models may still use."""
    global _initialized
    _initialized = False


def local_size() -> int:
    return (distributed.seat() or distributed.Seat()).local_size


def cross_rank() -> int:
    return rank() // local_size()


def cross_size() -> int:
    return size() // local_size()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.new_empty(tensor.shape)
        distributed.current_job().sum(tensor.contiguous().view(-1), total.view(-1))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        if tensor.numel() == 0:
            return tensor.new_empty(size(), *tensor.shape)
        return distributed.current_job().gather(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)[rank()] / size()  # Horovod averages these gradients.


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, root: int) -> Tensor:
        ctx.is_root = rank() == root
        # Adding zeros to the bytes keeps every bit of any dtype.
        own = tensor.new_zeros(tensor.shape)
        if ctx.is_root:
            own.copy_(tensor)
        if own.numel():
            raw = own.view(-1).view(torch.uint8)
            distributed.current_job().sum(raw, raw)
        return own

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad) / size() * ctx.is_root, None


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """The average of every process's tensor, or what `op` says. Integers are rounded down."""
    if op is not None and average is not None:
        raise ValueError("allreduce takes `op` or `average`, but not both.")
    op = ReduceOp(op or (Average if average is None or average else Sum))
    own = _scaled(tensor, prescale_factor)
    result = _FOLDS[op](_Stack.apply(own), 0).to(own.dtype) if op in _FOLDS else _Sum.apply(own)
    if op is Average:
        result = result / size() if result.is_floating_point() else result // size()
    return _scaled(result, postscale_factor)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        return tensor.copy_(allreduce(tensor, *args, **kwargs))


def grouped_allreduce(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return [allreduce(tensor, *args, **kwargs) for tensor in tensors]


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Every process's tensor, joined on the first dimension, in which they may differ."""
    return torch.cat(_gathered(torch.atleast_1d(tensor)))


def _gathered(tensor: Tensor) -> list[Tensor]:
    lengths = _Stack.apply(torch.tensor(len(tensor))).tolist()
    padding = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
    rows = _Stack.apply(torch.cat([tensor, padding]))
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """A copy of one process's tensor. The argument is left as it is."""
    if not 0 <= root_rank < size():
        raise ValueError(f"root_rank is {root_rank}, but the ranks are 0 to {size() - 1}.")
    return _Broadcast.apply(tensor, root_rank)


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    with torch.no_grad():
        return tensor.copy_(broadcast(tensor, root_rank))


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor] | Tensor], root_rank: int
) -> None:
    """Overwrite a `state_dict()`, `named_parameters()` or `parameters()` with one process's."""
    for entry in sorted(params.items()) if isinstance(params, Mapping) else params:
        value = entry[1] if isinstance(entry, tuple) else entry
        if isinstance(value, Tensor):
            broadcast_(value, root_rank)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    state = broadcast_object(optimizer.state_dict() if rank() == root_rank else None, root_rank)
    if rank() != root_rank:
        optimizer.load_state_dict(state)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    data = _pickled(obj if rank() == root_rank else None)
    length = int(broadcast(torch.tensor(len(data)), root_rank))
    room = data if rank() == root_rank else data.new_empty(length)
    return pickle.loads(broadcast(room, root_rank).numpy().data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    return [pickle.loads(data.numpy().data) for data in _gathered(_pickled(obj))]


def _pickled(obj: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(obj)), dtype=torch.uint8)
