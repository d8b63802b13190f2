"""The arguments of a call: binding them to `forward`, and holding later calls to the first."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abele.base import signatures
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch._structures import (
    FieldParser,
    parser_for,
    rebuild,
    registerGeometricCustomArgParsers,
    tensors_in,
)
from poptorch._trace.holders import tensors_held_by

_Parameter = inspect.Parameter
_CURE = "A compiled model takes only arguments like its first. To change them, call destroy()."


class Arguments(NamedTuple):
    """A call with its defaults filled in, spelled in one way."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Signature:
    """The parameters of a model's `forward`."""

    def __init__(self, forward: Callable[..., Any]):
        parameters = _parameters_of(forward)
        by_position = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [item for item in parameters if item.kind in by_position]
        self._keywords = [item for item in parameters if item.kind is _Parameter.KEYWORD_ONLY]
        self._rest = next((p.name for p in parameters if p.kind is _Parameter.VAR_POSITIONAL), None)
        self._any_keyword = any(item.kind is _Parameter.VAR_KEYWORD for item in parameters)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if len(args) == len(self._positional) and not (kwargs or self._keywords):
            return Arguments(args, kwargs)
        if len(args) > len(self._positional) and self._rest is None:
            raise AssertionError(
                f"Too many arguments provided: forward takes {len(self._positional)} but got "
                f"{len(args)}."
            )
        kwargs = dict(kwargs)
        for item in self._positional[: len(args)]:
            if item.name in kwargs and item.kind is not _Parameter.POSITIONAL_ONLY:
                raise AssertionError(f"Parameter {item.name} was passed more than once.")
        args += tuple(_take(kwargs, item) for item in self._positional[len(args) :])
        named = {item.name: _take(kwargs, item) for item in self._keywords}
        if kwargs and not self._any_keyword:
            raise AssertionError(f"{next(iter(kwargs))} is not a valid parameter of forward.")
        return Arguments(args, named | kwargs)

    def name(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position].name if extra < 0 else f"{self._rest}[{extra}]"

    def as_called(self, arguments: Arguments) -> Arguments:
        """The call with trailing arguments that are at their defaults left out."""
        args = list(arguments.args)
        while 0 < len(args) <= len(self._positional):
            if args[-1] is not self._positional[len(args) - 1].default:
                break
            args.pop()
        return Arguments(tuple(args), arguments.kwargs)


def _parameters_of(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    if not isinstance(forward, torch.ScriptMethod):
        return list(signatures.signature(forward).parameters.values())
    return [
        _Parameter(
            item.name if item.name.isidentifier() else f"input_{number}",
            _Parameter.KEYWORD_ONLY if item.kwarg_only else _Parameter.POSITIONAL_OR_KEYWORD,
            default=item.default_value if item.has_default_value() else _Parameter.empty,
        )
        for number, item in enumerate(forward.schema.arguments[1:])
    ]


def _take(kwargs: dict[str, Any], parameter: inspect.Parameter) -> Any:
    value = kwargs.pop(parameter.name, parameter.default)
    if value is _Parameter.empty:
        raise Error(f"Mandatory parameter {parameter.name} missing")
    return value


class _Expected(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Template:
    """The arguments that a model was compiled for.

    `ties` maps the number of a tensor to that of an earlier one which `forward` gets in its place.
    """

    def __init__(self, signature: Signature, arguments: Arguments, ties: Mapping[int, int] = {}):
        self._signature, self.ties = signature, dict(ties)
        registerGeometricCustomArgParsers()
        _warn_of_hidden(arguments)
        # Containers are copied, so that the caller cannot change them afterwards.
        self.args, self.kwargs = rebuild(arguments, iter(tensors_in(arguments)))
        self.names: list[str] = []
        """What to call each tensor, in the order in which `tensors` gives them."""
        self._expected: list[_Expected] = []
        for name, tensor in self._walk(arguments):
            self.names.append(name)
            self._expected.append(_Expected(tensor.shape, tensor.dtype))
        self._flat = not self.kwargs and all(isinstance(item, Tensor) for item in self.args)

    def tensors(self, arguments: Arguments) -> Sequence[Tensor]:
        """The tensors of a call, or an error that says how it differs from the compiled one."""
        if self._flat and not arguments.kwargs:
            looks = [isinstance(x, Tensor) and (x.shape, x.dtype) for x in arguments.args]
            if looks == self._expected:
                return arguments.args
        found = [tensor for _, tensor in self._walk(arguments)]
        for name, tensor, (shape, dtype) in zip(self.names, found, self._expected, strict=True):
            if tensor.dtype != dtype:
                raise _mismatch("Data type", name, dtype, tensor.dtype)
            if tensor.shape != shape:
                raise _mismatch("Shape", name, shape, tensor.shape)
        return found

    def examples(self) -> Sequence[Tensor]:
        """The tensors of the compiled call."""
        return self.tensors(Arguments(self.args, self.kwargs))

    def filled(self, tensors: Iterable[Tensor]) -> Arguments:
        """The compiled call, with other tensors."""
        arguments = rebuild(Arguments(self.args, self.kwargs), iter(tensors))
        return self._signature.as_called(arguments)

    def hollowed(self) -> Arguments:
        """The compiled call without its data."""
        return self.filled(
            hollow(x.shape, x.dtype).requires_grad_(x.requires_grad) for x in self.examples()
        )

    def _walk(self, arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
        if len(arguments.args) != len(self.args):
            raise Error(
                f"Number of positional arguments mismatch: expected {len(self.args)} arguments but "
                f"got {len(arguments.args)}. {_CURE}"
            )
        for position, (old, new) in enumerate(zip(self.args, arguments.args, strict=True)):
            yield from _compare(self._signature.name(position), old, new)
        if self.kwargs or arguments.kwargs:
            _compare_keys("named arguments", self.kwargs, arguments.kwargs)
            for name, old in self.kwargs.items():
                yield from _compare(name, old, arguments.kwargs[name])


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take the memory of one element."""
    return torch.zeros((), dtype=dtype).expand(shape)


def _compare(name: str, old: Any, new: Any) -> Iterator[tuple[str, Tensor]]:
    """The named tensors of `new`, which must be built like `old`."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        yield name, new
    elif type(old) is not type(new):
        raise _mismatch("Type", name, type(old), type(new))
    elif isinstance(parser := parser_for(old), FieldParser):
        for key, _ in parser.numbers(new).items() - parser.numbers(old).items():
            _warn_of_changed(f"{name}[{key}]")
        yield from _compare(name, parser.fields(old), parser.fields(new))
    elif parser:
        yield from _compare(name, tensors_in(old), tensors_in(new))
    elif isinstance(old, dict):
        _compare_keys(name, old, new)
        for key, item in old.items():
            yield from _compare(f"{name}[{key}]", item, new[key])
    elif isinstance(old, list | tuple):
        if len(old) != len(new):
            raise _mismatch("Length", name, f"{len(old)} elements", len(new))
        for index, (item, other) in enumerate(zip(old, new, strict=True)):
            yield from _compare(f"{name}[{index}]", item, other)
    elif old is not new and _hides_tensors(new):
        raise Error(f"Value mismatch for {name}: {_hidden(new)}")
    elif old is not new and not _equal(old, new):
        raise _mismatch("Value", name, old, new)


@functools.cache
def _warn_of_changed(name: str) -> None:
    logger.warning(
        "%s has changed, but the model keeps the value that it was compiled with. If forward "
        "reads it, make it a tensor.",
        name,
    )


def _hides_tensors(leaf: Any) -> bool:
    is_data = isinstance(leaf, Iterable) or not callable(leaf)  # PyG's `Data` can be called.
    return is_data and bool(tensors_held_by(leaf))


def _hidden(leaf: Any) -> str:
    return (
        f"the tensors in a {type(leaf).__name__} are compiled in as constants. To make them "
        "inputs, pass them in a dict, list or tuple, or use poptorch.registerCustomArgParser."
    )


def _warn_of_hidden(item: Any) -> None:
    if isinstance(item, Tensor) or parser_for(item):
        return
    if isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            _warn_of_hidden(part)
    elif _hides_tensors(item):
        logger.warning("An argument will not be read again: %s", _hidden(item))
    elif isinstance(item, np.ndarray):
        logger.warning(
            "An argument will not be read again: a NumPy array is compiled in as a constant. To "
            "make it an input, pass torch.from_numpy(array)."
        )


def _equal(old: Any, new: Any) -> bool:
    return np.array_equal(old, new) if isinstance(old, np.ndarray) else bool(old == new)


def _compare_keys(name: str, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    sides = (("Unexpected", new.keys() - old.keys()), ("Missing", old.keys() - new.keys()))
    parts = [
        f"{what} arguments: {', '.join(sorted(map(str, keys)))}." for what, keys in sides if keys
    ]
    if parts:
        raise Error(f"Keys mismatch for {name}: {' '.join(parts)} {_CURE}")


def _mismatch(what: str, name: str, expected: object, got: object) -> Error:
    return Error(f"{what} mismatch for {name}: expected {expected} but got {got}. {_CURE}")
