"""Tensors inside objects that have no parser, such as a dataclass or a language model's cache."""

import copy
import gc
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from abele.capture import Traced, current
from poptorch._logging import logger
from poptorch._structures import Holder, dict_like, parser_for, sequence_like

_CPU = torch.device("cpu")
_NOT_DATA = (Tensor, type, ModuleType, FrameType, nn.Module)


def tensors_held_by(holder: Any) -> list[Tensor]:
    """The tensors that `holder` refers to, however indirectly, except through modules."""
    return [item for item, _ in _walk(holder) if isinstance(item, Tensor)]


def opened(result: Any) -> Any:
    """What `forward` returned, with a `Holder` in place of each object that hides its tensors."""
    if isinstance(result, Tensor) or parser_for(result):
        return result
    if isinstance(result, dict | list | tuple):
        items = result.values() if isinstance(result, dict) else result
        attributes = getattr(result, "__dict__", {}).values()
        if not _traced([x for x in attributes if not any(x is item for item in items)]):
            parts = [opened(item) for item in items]
            if isinstance(result, dict):
                return dict_like(result, dict(zip(result, parts, strict=True)))
            return sequence_like(result, parts)
    if not _traced(result):
        return result
    with current().paused():
        try:
            return _Copier(result)
        except Exception as error:  # A class's own way of copying can raise anything.
            logger.warning(
                "The tensors inside the %s that forward returns will hold no values, because it "
                "cannot be copied (%s). Return them in a dict, list or tuple, or use "
                "poptorch.registerCustomArgParser.",
                type(result).__name__,
                error,
            )
            return result


class _Copier(Holder):
    """Makes deep copies of an object with other tensors. Parts that lead to none are shared."""

    def __init__(self, original: Any):
        self.tensors = _traced(original)
        self._shared = _shared_parts(original)
        self._blanks = [torch.zeros((), dtype=x.dtype).expand(x.shape) for x in self.tensors]
        ipus = [x for x in self._shared.values() if isinstance(x, torch.device) and x.type == "ipu"]
        moved = [*self._blanks, *[_CPU] * len(ipus)]
        self._template = self._copy(original, [*self.tensors, *ipus], moved)
        if _traced(self._template):
            raise TypeError("a copy still refers to the same tensors")

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return self._copy(self._template, self._blanks, tensors)

    def _copy(self, source: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
        return copy.deepcopy(source, self._shared | dict(zip(map(id, old), new, strict=True)))


def _traced(holder: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_held_by(holder) if isinstance(tensor, Traced)]


def _shared_parts(root: Any) -> dict[int, Any]:
    """The parts of `root` that are neither plain containers nor on the way to a traced tensor."""
    parts, parents = {}, defaultdict(list)
    for item, children in _walk(root):
        parts[id(item)] = item
        for child in children:
            parents[id(child)].append(id(item))
    pending = [key for key, item in parts.items() if isinstance(item, Traced)]
    while pending:
        if (key := pending.pop()) in parts:
            del parts[key]
            pending += parents[key]
    return {key: item for key, item in parts.items() if type(item) not in (dict, list, set)}


def _walk(root: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each object that `root` leads to, once, with the objects that it refers to."""
    seen, pending = {id(root): root}, deque([root])
    while pending:
        item = pending.popleft()
        if isinstance(item, _NOT_DATA):
            children = []
        elif isinstance(item, FunctionType):  # Its globals are the whole program.
            children = [*(item.__closure__ or ()), *(item.__defaults__ or ())]
        else:
            children = gc.get_referents(item)
        yield item, children
        for child in children:
            if id(child) not in seen:
                seen[id(child)] = child
                pending.append(child)
