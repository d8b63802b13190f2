"""Shows `forward` stand-ins for a module's tensors, and leaves the module as it was."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, fx, nn

from abele.base import torch_private
from abele.base.signals import signals_deferred
from poptorch._errors import Error
from poptorch._trace import attributes
from poptorch._trace.variables import HostVariable


class _Overlay(MutableMapping[str, Any]):
    """A table of tensors, of which one thread has a copy of its own until `close`."""

    def __init__(self, table: dict[str, Any]):
        self.table = table
        self._copies = {get_ident(): dict(table)}

    def close(self) -> None:
        self._copies.clear()

    def _seen(self) -> dict[str, Any]:
        return self._copies.get(get_ident(), self.table)

    def __getitem__(self, key: str) -> Any:
        return self._seen()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._seen()[key] = item

    def __delitem__(self, key: str) -> None:
        del self._seen()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen())

    def __len__(self) -> int:
        return len(self._seen())

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _layers(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return list({id(layer): layer for module in modules for layer in module.modules()}.values())


@contextmanager
def restored_on_failure(*modules: nn.Module) -> Iterator[None]:
    """If the block fails, give every layer the attributes and children that it had."""
    tables = [
        x for layer in _layers(modules) for x in (vars(layer), torch_private.own_modules(layer))
    ]
    saved = [(table, _without_overlays(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    except BaseException:
        with signals_deferred():
            for table, before in saved:
                for key in table.keys() - before.keys():
                    del table[key]
                table.update(before)
        raise


def _without_overlays(table: dict[str, Any]) -> dict[str, Any]:
    return {key: _underlying(item) for key, item in table.items()}


def _underlying(item: Any) -> Any:
    return item.table if isinstance(item, _Overlay) else item


@contextmanager
def substituted(
    modules: Sequence[nn.Module],
    variables: Mapping[str, HostVariable],
    twins: Mapping[str, Tensor],
    inputs: Set[fx.Node],
) -> Iterator[None]:
    """Let this thread find `twins` in place of the tensors of a module and its shallow copies."""
    layers, overlays = _layers(modules), dict[int, _Overlay]()
    with ExitStack() as undo:
        for layer in layers:
            own = vars(layer)
            for key in torch_private.TENSOR_TABLES:
                if isinstance(table := _underlying(own.get(key)), dict):
                    undo.callback(own.__setitem__, key, table)
                    own[key] = overlays.setdefault(id(table), _Overlay(table))
                    undo.callback(own[key].close)
        saved = [dict(vars(layer)) for layer in layers]
        for layer, before in zip(layers, saved, strict=True):
            undo.callback(attributes.settle, vars(layer), before)
        places = {
            name: [(overlays.get(id(_underlying(table)), table), key) for table, key in host.places]
            for name, host in variables.items()
        }
        for name, host in variables.items():
            if host.is_parameter:
                torch_private.mark_as_parameter(twins[name])
            for seen, key in places[name]:
                if not isinstance(seen, _Overlay):  # TorchScript keeps its tables in C++.
                    undo.callback(seen.__setitem__, key, seen[key])
                seen[key] = twins[name]
        with torch.jit.optimized_execution(False):  # A fused kernel would hide its operators.
            yield
        for name, host in variables.items():
            for seen, key in places[name]:
                now = seen[key] if key in seen else None  # noqa: SIM401
                _check_still_there(name, host, twins[name], now)
        for layer, before in zip(layers, saved, strict=True):
            attributes.warn_of_lost_state(layer, before, inputs)


def _check_still_there(name: str, host: HostVariable, twin: Tensor, now: Tensor | None) -> None:
    kind = "Parameter" if host.is_parameter else "Buffer"
    if now is None:
        raise Error(f"{kind} {name} is removed from the model when calling the forward method.")
    if now is not twin and host.is_statistic:
        twin.copy_(now.detach())
    elif now is not twin:
        raise Error(
            f"{kind} {name} is reassigned within the model when calling the forward method. "
            f"This is not supported. Consider using self.{name}.copy_(src) to copy data from a "
            "source tensor, where src is the name of the source tensor."
        )
