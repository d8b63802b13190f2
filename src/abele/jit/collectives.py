"""Makes each collective of a call once, however many attempts the call takes.

A call may be captured, start a program that stops, and then run eagerly, while its peers simply run
their programs. So what an attempt has received is kept until the call gets past that point, and
`DistributedDataParallel` exchanges the same messages in an eager call as in a compiled one.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from abele.base import torch_private
from abele.errors import JobError
from abele.jit import data_parallel
from abele.jit.data_parallel import Collective, Reducer
from abele.jit.wrappers import after_data_parallel, before_data_parallel


class _Call(threading.local):
    def __init__(self) -> None:
        self.received: deque[Tensor | Exception] = deque()
        self.depth = 0
        self.eager = False
        """Whether the user's own code is running, under a compiled function."""


_call = _Call()
_patching, _eager_calls = threading.Lock(), 0
_replaced: dict[Any, Any] = {}
"""Torch's own method for each of ours."""


in_a_job: Callable[[], bool] = dist.is_initialized if dist.is_available() else bool


def as_one_call(attempts: Callable[..., Any], *args: Any) -> Any:
    """Run all the attempts at a call."""
    eager, _call.eager = _call.eager, False
    _call.depth += 1
    try:
        return attempts(*args)
    finally:
        _call.depth, _call.eager = _call.depth - 1, eager
        if not _call.depth:
            _call.received.clear()


def eagerly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the last attempt, which runs the user's own code."""
    _count_eager_calls(1)
    _call.eager = True
    try:
        return function(*args, **kwargs)
    finally:
        _call.eager = False
        _count_eager_calls(-1)


def _count_eager_calls(change: int) -> None:
    """Torch's methods are replaced only while some thread is in an eager call."""
    global _eager_calls
    with _patching:
        if not _eager_calls:
            for ours, (owner, name) in _PLACES.items():
                _replaced[ours] = vars(owner)[name]
                setattr(owner, name, ours)
        _eager_calls += change
        if not _eager_calls:
            for ours, (owner, name) in _PLACES.items():
                setattr(owner, name, _replaced[ours])


def attempt(number: int, collective: Collective, source: Tensor, out: Tensor) -> None:
    """Fill `out` for the collective of this number in a capture or a program, which may stop."""
    if number < len(_call.received):
        _repeat(_call.received[number], out)
        return
    outcome: Tensor | Exception = out
    try:
        collective(source, out)
    except Exception as error:
        outcome = error
    if _call.depth:
        _call.received.append(outcome)
    if isinstance(outcome, Exception):
        raise outcome


def confirm() -> None:
    """A program has run to its end, so its next collective will not be needed again."""
    if _call.received:
        _call.received.popleft()


def _repeat(outcome: Tensor | Exception, out: Tensor) -> None:
    if isinstance(outcome, Exception):
        raise outcome
    if (outcome.shape, outcome.dtype) != (out.shape, out.dtype):
        raise JobError(
            "A compiled function made other collectives when its call was repeated eagerly. "
            "Remove the decorator, or make the collectives outside it."
        )
    out.data.copy_(outcome)


def _exchange(collective: Collective, source: Tensor) -> Tensor:
    out = torch.empty_like(source)
    if _call.received:
        _repeat(_call.received.popleft(), out)
    else:
        collective(source, out)
    return out


def _before_forward(model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if not _call.eager or data_parallel.obstacle(model):
        return _replaced[_before_forward](model, *args, **kwargs)
    if torch.is_grad_enabled():
        torch_private.reset_reducer(model)
    before_data_parallel(model, Reducer(model, _exchange).broadcast)
    return args, kwargs


def _after_forward(model: DistributedDataParallel, result: Any) -> Any:
    if not _call.eager or data_parallel.obstacle(model):
        return _replaced[_after_forward](model, result)
    after_data_parallel(model, Reducer(model, _exchange).expect)
    return result


def _all_reduce(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _call.eager and _call.received:
        return _repeat(_call.received.popleft(), tensors[0])
    return _replaced[_all_reduce].__get__(group)(tensors, *args, **kwargs)


_PLACES: dict[Any, tuple[type, str]] = {
    _before_forward: (DistributedDataParallel, torch_private.AROUND_DDP_FORWARD[0]),
    _after_forward: (DistributedDataParallel, torch_private.AROUND_DDP_FORWARD[1]),
}
if dist.is_available():
    _PLACES[_all_reduce] = dist.ProcessGroup, "allreduce"
