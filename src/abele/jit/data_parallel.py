"""What `DistributedDataParallel` does under `abele.compile`, since torch's reducer is in C++.

Buffers come from the first process before a forward pass. Gradients are averaged once all have
arrived, in one message for each dtype.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from abele.base import torch_private
from abele.distributed.groups import sum_over
from abele.jit.wrappers import trained_parameters

Collective = Callable[[Tensor, Tensor], None]
"""Fills its second argument from every process's first."""
Exchange = Callable[[Collective, Tensor], Tensor]
"""Makes a collective, or records it."""
Context = Callable[[], AbstractContextManager[Any]]

_averagings: WeakKeyDictionary[nn.Module, "_Averaging"] = WeakKeyDictionary()
_reduced: WeakKeyDictionary[nn.Module, dict[int, Tensor]] = WeakKeyDictionary()
"""The parameters that torch's reducer averages densely, by `id`."""


def obstacle(model: DistributedDataParallel) -> str:
    """What `model` uses that only torch's own reducer does, if anything."""
    if feature := torch_private.special_ddp_feature(model):
        return feature
    if model not in _reduced:
        tables = [x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
        sparse = any(table.sparse for table in tables)
        parameters = [] if sparse else torch_private.reduced_parameters(model)
        _reduced[model] = {id(parameter): parameter for parameter in parameters}
    if not _reduced[model]:
        return "sparse gradients"
    same = _reduced[model].keys() == set(map(id, trained_parameters(model)))
    return "" if same else "parameters that were frozen, unfrozen or replaced after it was made"


class Reducer:
    """A capture gives contexts in which Python is not watched, and operators are not recorded."""

    def __init__(
        self,
        model: DistributedDataParallel,
        exchange: Exchange,
        aside: Context = nullcontext,
        paused: Context = nullcontext,
    ) -> None:
        self._model, self._exchange, self._aside, self._paused = model, exchange, aside, paused

    def broadcast(self, buffers: Sequence[Tensor]) -> None:
        with self._aside(), torch.no_grad():
            first = partial(_from_first, self._model.process_group)
            for alike in _by_dtype(buffers):
                # Through `.data`, since an earlier forward pass may have saved them.
                _unpack(self._exchange(first, _packed(alike)), [buffer.data for buffer in alike])

    def expect(self, parameters: Sequence[Tensor]) -> None:
        """Have the next backward pass average the gradients."""
        with self._aside(), self._paused():
            model = self._model
            if model in _averagings and _averagings[model].is_partial:
                raise RuntimeError(
                    "Expected to have finished reduction in the prior iteration, but some "
                    "parameters got no gradient. Give DistributedDataParallel "
                    "find_unused_parameters=True, or use every parameter in the loss."
                )
            reset(model)
            then = partial(_average, parameters, model.process_group, self._exchange)
            _averagings[model] = _Averaging(parameters, then, self._aside)


def _average(parameters: Sequence[Tensor], group: Any, exchange: Exchange) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    for grads in _by_dtype([parameter.grad for parameter in parameters]):
        # With one element more than torch's bucket, which has another order, a peer that lacks the
        # decorator meets an error rather than a wrong sum.
        flat = _packed([*grads, grads[0].new_zeros(1)]) / group.size()
        _unpack(exchange(partial(sum_over, group), flat)[:-1], grads)


def awaits_gradients(model: DistributedDataParallel) -> bool:
    """Whether a forward pass has asked for an average that has not been taken."""
    return model in _averagings and bool(_averagings[model].missing)


def reset(model: DistributedDataParallel) -> None:
    """Forget any forward pass that has had no backward pass, ours or torch's."""
    if (averaging := _averagings.pop(model, None)) is not None:
        averaging.cancel()
    torch_private.reset_reducer(model)


class _Averaging:
    """Calls `then` when a gradient has been added to each of the parameters."""

    def __init__(self, parameters: Sequence[Tensor], then: Callable[[], None], aside: Context):
        self.missing = set(range(len(parameters)))
        self._then: Callable[[], None] | None = then
        self._aside = aside
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = [
            node.register_hook(partial(self._arrived, n)) for n, node in enumerate(self._nodes)
        ]

    @property
    def is_partial(self) -> bool:
        return 0 < len(self.missing) < len(self._hooks)

    def cancel(self) -> None:
        with self._aside():
            for hook in self._hooks:
                hook.remove()
        self._then, self._aside = None, nullcontext

    def _arrived(self, number: int, *_: Any) -> None:
        self.missing.discard(number)
        if not self.missing and (then := self._then):
            with self._aside(), torch.no_grad():
                self.cancel()
                then()


def _by_dtype(tensors: Sequence[Any]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        yield [tensor for tensor in tensors if tensor.dtype == dtype]


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unpack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _from_first(group: Any, source: Tensor, out: Tensor) -> None:
    dist.broadcast(out.copy_(source), group=group, group_src=0)


def reduce(op: Any, group: Any, source: Tensor, out: Tensor) -> None:
    dist.all_reduce(out.copy_(source), op, group)
