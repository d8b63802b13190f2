"""The table of operators that generated code handles itself."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from abele.backends.native.expressions import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    lower: Callable[..., Any]
    takes_empty: bool


_TABLE: dict[str, Rule] = {}


def lowers(*names: str, empty: bool = False) -> Callable[[Function], Function]:
    """Enter a function for operators named as "aten::max.dim", or "aten::add" for any overload.

    The namespace is "aten" unless it is given. The function takes the builder and then the
    operator's arguments, with a `Value` for each tensor. It returns values, or raises
    `Unsupported`. It never meets a tensor without elements, unless `empty`.
    """

    def enter(function: Function) -> Function:
        for name in names:
            _TABLE[name if "::" in name else f"aten::{name}"] = Rule(function, empty)
        return function

    return enter


def lowering_of(target: Any) -> Rule | None:
    if not hasattr(target, "overloadpacket"):
        return None
    exact, general = _names(target)
    return _TABLE.get(exact) or _TABLE.get(general)


@cache
def _names(operator: Any) -> tuple[str, str]:
    namespace, name, overload = str(operator).split(".")
    return f"{namespace}::{name}.{overload}", f"{namespace}::{name}"


def rule_names(namespace: str) -> list[str]:
    """The names that functions were entered for, without their namespace."""
    return [name.partition("::")[2] for name in _TABLE if name.startswith(f"{namespace}::")]


def require(condition: object) -> None:
    """Leave the operator to PyTorch unless `condition` holds."""
    if not condition:
        raise Unsupported


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """An argument such as a stride, which may be given once for all of `count` axes."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed
