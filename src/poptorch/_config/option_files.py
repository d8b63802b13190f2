"""Options written as text: configuration files and JSON. Neither is run as code."""

import ast
import codecs
import inspect
import json
import operator
from collections.abc import Callable
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import torch

from poptorch import enums
from poptorch._config import strategies
from poptorch._config.option_groups import TensorLocationSettings
from poptorch._config.option_store import Freezable
from poptorch._errors import ConfigFileError

MOST_BYTES = 1 << 16
"""The size of the largest file, and of the largest value that its arithmetic may make."""

_CLASSES = (
    TensorLocationSettings,
    strategies.Stage,
    strategies.Phase,
    strategies.PipelinedExecution,
    strategies.ShardedExecution,
    strategies.SerialPhasedExecution,
    strategies.ParallelPhasedExecution,
)
_BUILTINS = (bool, dict, float, int, list, set, str, tuple)
_CONFIGURABLE = (Freezable, strategies.Stage, strategies.Phase, strategies.ExecutionStrategy)
_ENUMS = {name: getattr(enums, name) for name in enums.__all__}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_DISPLAYS: dict[type, type] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}


class _Refused(ValueError):
    """The text asks for something other than an option or a plain value."""


class _Namespace:
    """The part of a module that a configuration file can see."""

    def __init__(self, names: dict[str, Any]):
        self.names = names


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, _Namespace) and name in owner.names:
        return owner.names[name]
    if isinstance(owner, EnumType) and name in owner.__members__:
        return owner.__members__[name]
    if isinstance(owner, Enum) and name == "value":
        return owner.value
    public = not name.startswith("_") or name in ("_Popart", "_popart")
    if isinstance(owner, _CONFIGURABLE) and public and hasattr(owner, name):
        return getattr(owner, name)
    raise _Refused(f"{name!r} is not an option, or a value that options take")


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Mult) and isinstance(left, int):
        left, right = right, left
    grows = isinstance(op, ast.Pow) and isinstance(left, int)
    grows |= isinstance(op, ast.Mult) and isinstance(left, str | bytes | list | tuple)
    if grows and isinstance(right, int) and len(repr(left)) * right > MOST_BYTES:
        raise _Refused("the value is too large for any option")
    return _OPERATORS[type(op)](left, right)


class _Reader:
    """Gives meaning to the few kinds of Python syntax that set options."""

    def __init__(self, options: Freezable):
        classes = {kind.__name__: kind for kind in _CLASSES}
        modules = {"enums": _Namespace(_ENUMS), "options": _Namespace(classes)}
        dtypes = {name: v for name, v in vars(torch).items() if isinstance(v, torch.dtype)}
        names = {
            "options": options,
            "poptorch": _Namespace(_ENUMS | classes | modules),
            "torch": _Namespace(dtypes),
        }
        self._scope = _Namespace(names | {kind.__name__: kind for kind in _BUILTINS})

    def apply(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call() as call):
                self._value(call)
            case ast.Assign([ast.Attribute(owner, name)], value) if not name.startswith("_"):
                group = self._value(owner)
                if not isinstance(group, Freezable):
                    raise _Refused(f"{name!r} is not an option")
                setattr(group, name, self._value(value))
            case _:
                raise _Refused("a line must call a setter, as in deviceIterations(4)")

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return _attribute(self._scope, name)
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Call(function, args, keywords) if all(k.arg for k in keywords):
                named = {str(k.arg): self._value(k.value) for k in keywords}
                return self._value(function)(*map(self._value, args), **named)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return _DISPLAYS[type(node)](map(self._value, items))
            case ast.Dict(keys, values) if all(keys):
                pairs = zip(filter(None, keys), values, strict=True)
                return {self._value(key): self._value(value) for key, value in pairs}
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _arithmetic(op, self._value(left), self._value(right))
        raise _Refused(f"{ast.unparse(node)!r} is not a plain value, and the file is not run")


def _lines_of(path: Path) -> list[str]:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ConfigFileError(
            f"{path.name} is larger than {MOST_BYTES >> 10} KiB, the most that a file of options "
            "may hold. Check that it is the right file."
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigFileError(f"{path.name} is not text ({error}). Save it as UTF-8.") from None
    lines = (line.strip() for line in text.splitlines())
    return [f"options.{line}" for line in lines if line and not line.startswith("#")]


def _parse(line: str, where: str) -> list[ast.stmt]:
    try:
        return ast.parse(line).body
    except SyntaxError as error:
        detail = "unexpected EOF while parsing" if "never closed" in error.msg else error.msg
        raise ConfigFileError(f"SyntaxError at {where}: {detail}\n> {line}") from None
    except ValueError as error:
        raise ConfigFileError(f"SyntaxError at {where}: {error}. Is the file damaged?") from None
    except (RecursionError, MemoryError):
        raise _too_deep(where) from None


def _too_deep(where: str) -> ConfigFileError:
    return ConfigFileError(f"Error at {where}: it is nested too deeply. Write plain values.")


def apply_file(options: Freezable, path: Path) -> None:
    """Apply each line of a configuration file to `options`, once all of them have parsed."""
    lines = {f"line {n} of {path.name}": line for n, line in enumerate(_lines_of(path), start=1)}
    statements = [(where, s) for where, line in lines.items() for s in _parse(line, where)]
    reader = _Reader(options)
    for where, statement in statements:
        try:
            reader.apply(statement)
        except _Refused as error:
            raise ConfigFileError(f"Error at {where}: {error}\n> {lines[where]}") from None
        except RecursionError:
            raise _too_deep(where) from None
        except Exception as error:
            error.add_note(f"At {where}:\n> {lines[where]}")
            raise


def _from_json(value: Any) -> Any:
    if isinstance(value, str):
        kind, _, name = value.partition(".")
        if kind in _ENUMS:
            return _attribute(_ENUMS[kind], name)
    return value


def apply_json(options: Freezable, text: str) -> None:
    """Call the setter that each key of a JSON object names, with its value or list of values."""
    settings = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(settings, dict):
        raise ValueError(f'Expected a JSON object such as {{"deviceIterations": 4}}, not {text}.')
    for path, value in settings.items():
        setter: Any = options
        for name in path.split("."):
            setter = _attribute(setter, name)
        if not inspect.ismethod(setter):
            raise ValueError(f"{path!r} is not a setter, such as deviceIterations.")
        setter(*map(_from_json, value if isinstance(value, list) else [value]))
