"""What `forward` does with the plain attributes of a module's layers."""

import dis
import inspect
from collections.abc import Mapping, Set
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import Tensor, fx, nn

from abele.capture import Traced, current
from abele.ir.graph import ancestors, tensors_of
from poptorch._logging import logger


def read_by_forward(kind: type) -> frozenset[str]:
    """The attributes that `forward`, with the methods that it names, reads before it sets them."""
    first_uses: dict[str, bool] = {"forward": True}

    def scan(name: str) -> None:
        method = inspect.unwrap(inspect.getattr_static(kind, name, object))
        if not inspect.isfunction(method) or method is getattr(nn.Module, name, None):
            return
        for used, reads in _uses(method.__code__):
            if used not in first_uses:
                first_uses[used] = reads
                scan(used)

    scan("forward")
    return frozenset(name for name, reads in first_uses.items() if reads)


@lru_cache(maxsize=256)
def _uses(code: CodeType) -> list[tuple[str, bool]]:
    """Each attribute that `code` names, in order, and whether it is read there."""
    kinds = ("STORE_ATTR", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # The last is for `getattr`.
    return [
        (step.argval, step.opname != "STORE_ATTR")
        for step in dis.get_instructions(code)
        if step.opname in kinds and isinstance(step.argval, str)
    ]


def warn_of_lost_state(layer: nn.Module, before: Mapping[str, Any], inputs: Set[fx.Node]) -> None:
    """Point out each plain attribute in which `forward` leaves data for its own next run."""
    for key, item in vars(layer).items():
        old = before.get(key)
        if item is old and not isinstance(old, Tensor):
            continue
        if old is None:  # A cache of something made from weights alone is no state.
            from_data = not inputs.isdisjoint(ancestors(_varying(_traced(item))))
            carried = from_data and key in read_by_forward(type(layer))
        else:
            carried = _is_updated(old, item)
        if carried:
            logger.warning(
                "forward changes %s.%s, but every micro-batch starts from the value that it has "
                "now. To keep the change, make it a buffer and change it in place.",
                type(layer).__name__,
                key,
            )


def _is_updated(old: Any, new: Any) -> bool:
    """Whether `new` is made from `old` and from something that is not constant."""
    recorder = current()
    olds = [x for x in map(recorder.substitute_for, tensors_of(old)) if x is not None]
    news = olds if new is old else _traced(new)
    sources = ancestors(_varying(news))
    kept = set(map(id, news))
    return bool(sources) and any(
        x.changed or (id(x) not in kept and recorder.node(x) in sources) for x in olds
    )


def _varying(tensors: list[Traced]) -> list[fx.Node]:
    recorder = current()
    nodes = [recorder.node(x) for x in tensors if x.level in recorder.tape.levels]
    return [node for node in nodes if not recorder.tape.is_static(node)]


def settle(attributes: dict[str, Any], before: Mapping[str, Any]) -> None:
    """Give values to the tensors that forward cached in attributes, or else undo the caching."""
    recorder = current()
    for key, item in list(attributes.items()):
        if isinstance(item, Traced) and item.tape is recorder.tape:
            value = recorder.constant_value(item) if item.level in item.tape.levels else None
            attributes[key] = before.get(key, item) if value is None else value
        elif item is not before.get(key, item) and not all(map(_is_constant, _traced(item))):
            attributes[key] = before[key]


def _traced(item: Any) -> list[Traced]:
    return [x for x in tensors_of(item) if isinstance(x, Traced) and x.tape is current().tape]


def _is_constant(tensor: Traced) -> bool:
    tape = tensor.tape
    return tensor.level in tape.levels and tape.is_static(current().node(tensor))
