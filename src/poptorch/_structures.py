"""Finding and replacing the tensors in nested arguments, results and batches."""

import copy
import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from poptorch._logging import logger


class ICustomArgParser(ABC):
    """Teaches PopTorch where the tensors are in a type of the user's own."""

    @abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]:
        """Yield the tensors of `struct`, always in the same order."""

    @abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """Build an object like `original_structure` from the next tensors of the iterator."""


class FieldParser(ICustomArgParser):
    """A parser that also knows the names of a type's parts, and how to join batches of it."""

    @abstractmethod
    def fields(self, struct: Any) -> dict[str, Any]:
        """What later calls are held to: the tensors in their order, and values compiled in."""

    @abstractmethod
    def numbers(self, struct: Any) -> dict[str, Any]:
        """The other fields that are numbers. They are compiled in, but a model may ignore them."""

    @abstractmethod
    def joined(self, batches: Sequence[Any]) -> Any:
        """The batch for one call, made of its micro-batches."""


class Holder(ABC):
    """Stands in a structure for one object, and knows the tensors inside it."""

    tensors: list[Tensor]

    @abstractmethod
    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """An object like the original that holds `tensors`."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Use `arg_parser` for inputs, outputs and batches of a type. `None` stops using one."""
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
    else:
        raise TypeError(
            f"arg_parser must inherit from poptorch.ICustomArgParser, but it is {arg_parser!r}."
        )


def register_default_parser(kind: type, parser: ICustomArgParser) -> None:
    """Use `parser` for a type, unless the user has registered another."""
    _parsers.setdefault(kind, parser)


def registerGeometricCustomArgParsers() -> None:
    """Load `poptorch_geometric` if the program has imported PyG. Executors do so by themselves."""
    if sys.modules.get("torch_geometric") and (package := _geometric()):
        package.registerCustomArgParsers()


@functools.cache
def _geometric() -> ModuleType | None:
    try:
        return importlib.import_module("poptorch_geometric")
    except (ImportError, AttributeError) as error:
        logger.warning("Graphs cannot be arguments: that needs PyG 2.8 or later (%s).", error)
        return None


def parser_for(obj: object) -> ICustomArgParser | None:
    """The parser registered for the type of `obj`, or else for a type that it is an instance of."""
    if not _parsers:
        return None
    if type(obj) in _parsers:
        return _parsers[type(obj)]
    return next((parser for kind, parser in _parsers.items() if isinstance(obj, kind)), None)


def tensors_in(structure: Any) -> list[Tensor]:
    """The tensors in `structure`, depth first, with dicts in their own key order."""
    if parser := parser_for(structure):
        return list(parser.yieldTensors(structure))
    if isinstance(structure, Tensor):
        return [structure]
    if isinstance(structure, dict):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [tensor for item in structure for tensor in tensors_in(item)]
    return list(structure.tensors) if isinstance(structure, Holder) else []


def rebuild(structure: Any, tensor_iterator: Iterator[Any]) -> Any:
    """A copy of `structure` that holds the iterator's next items where `tensors_in` finds tensors.

    Containers keep their classes, and every other leaf is shared with `structure`.
    """
    if parser := parser_for(structure):
        return parser.reconstruct(structure, tensor_iterator)
    if isinstance(structure, Tensor):
        return next(tensor_iterator)
    if isinstance(structure, dict):
        return dict_like(structure, {k: rebuild(v, tensor_iterator) for k, v in structure.items()})
    if isinstance(structure, list | tuple):
        return sequence_like(structure, [rebuild(item, tensor_iterator) for item in structure])
    if isinstance(structure, Holder):
        return structure.filled([next(tensor_iterator) for _ in structure.tensors])
    return structure


def dict_like(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A dict of the same class as `original`, with new values for its keys."""
    if type(original) is dict:
        return items
    # A subclass's constructor can take anything, so copy the object and overwrite its items.
    result = copy.copy(original)
    attributes = getattr(result, "__dict__", {})
    for key, value in items.items():
        if key in attributes and attributes[key] is original[key]:
            attributes[key] = value
        result[key] = value
    return result


def sequence_like(original: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """A list or tuple of the same class and length as `original` that holds `items`."""
    if isinstance(original, list):
        result = copy.copy(original)
        result[:] = items
        return result
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    if hasattr(original, "n_fields"):  # A C struct sequence, such as the result of torch.max.
        return type(original)(items)
    return tuple.__new__(type(original), items)
