"""Writes the pages of this folder from the docstrings: `python docs/reference/generate.py`.

Only what Abele itself defines is shown, so the pages are the same with any version of torch.
"""

import enum
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import poptorch
from poptorch._config.option_store import OptionStore

PAGES = {
    "poptorch": ["poptorch", "poptorch.optim", "poptorch.profiling", "poptorch.testing"],
    "popart": ["popart"],
    "popdist": ["popdist", "popdist.poptorch", "popdist.popart"],
}
FOLDER = Path(__file__).parent


def is_ours(item: Any) -> bool:
    return (getattr(item, "__module__", None) or "").partition(".")[0] in (*PAGES, "abele")


def exports(module: ModuleType) -> dict[str, Any]:
    """A package's public classes and functions, or those that a plain module defines."""
    names = getattr(module, "__all__", None) or [name for name in vars(module) if name[0] != "_"]
    found = {name: getattr(module, name) for name in sorted(names, key=str.lower)}
    return {
        name: item
        for name, item in found.items()
        if (inspect.isclass(item) or inspect.isfunction(item))
        and is_ours(item)
        and (hasattr(module, "__path__") or item.__module__ == module.__name__)
    }


def description(item: Any) -> str:
    """The object's own docstring, unless Python made it up from a signature."""
    text = inspect.cleandoc(item.__doc__ or "").replace("\nArgs:\n", "\nArguments:\n\n")
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return "" if text.startswith(f"{getattr(item, '__name__', '')}(") else text


def shown(default: Any) -> str:
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    is_literal = default is None or isinstance(default, int | float | str | tuple | torch.dtype)
    return repr(default) if is_literal else "..."


class Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def parameters(function: Any) -> str:
    """A signature without its annotations or `self`."""
    plain = [
        item.replace(
            annotation=item.empty,
            default=item.empty if item.default is item.empty else Verbatim(shown(item.default)),
        )
        for item in inspect.signature(function).parameters.values()
        if item.name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def entries(items: dict[str, Any]) -> str:
    """A list of functions, methods or properties. Neighbours with one docstring share an item."""
    lines = []
    for text, group in groupby(items.items(), key=lambda pair: description(pair[1])):
        heads = [f"`{name}{parameters(item) if callable(item) else ''}`" for name, item in group]
        indented = re.sub(r"\n(?=.)", "\n  ", text)
        lines.append(f"- {', '.join(heads)}: {indented}".rstrip(": "))
    return "\n".join(lines)


def members(kind: type, elsewhere: list[type]) -> dict[str, Any]:
    """Public methods and properties, without those of bases that are torch's or are `elsewhere`."""
    covered = {base for other in elsewhere if other in kind.__mro__[1:] for base in other.__mro__}
    found = {}
    for base in reversed([x for x in kind.__mro__ if is_ours(x) and x not in covered]):
        for name, item in vars(base).items():
            item = getattr(item, "__func__", item)
            # Torch puts a wrapper of its own `step` into an optimizer's class on first use.
            is_method = inspect.isfunction(item) and is_ours(item)
            is_code = is_method or isinstance(item, property | cached_property)
            if is_code and (name[0] != "_" or (name == "__call__" and item.__doc__)):
                # An override without a docstring does what its base says.
                found[name] = item if item.__doc__ else found.get(name, item)
    return found


def class_section(name: str, kind: type, others: list[type]) -> Iterator[str]:
    yield f"### {name}"
    constructor = inspect.getattr_static(kind, "__init__")
    bases = [base.__name__ for base in kind.__bases__ if base in others]
    call = f"`{name}{parameters(constructor)}`" if is_ours(constructor) else ""
    if heading := ", ".join(filter(None, [call, *(f"a kind of `{base}`" for base in bases)])):
        yield heading[0].upper() + heading[1:]
    yield description(kind)
    yield entries(members(kind, [*others, poptorch.Options]))
    if kind is poptorch.Options:
        for group in members(kind, []):
            value = getattr(kind(), group) if group[0].isupper() else None
            if isinstance(value, OptionStore):
                yield f"### {name}.{group}"
                yield description(type(value))
                yield entries(members(type(value), [OptionStore]))


def module_section(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield description(module)
    items = exports(module)
    classes = {name: item for name, item in items.items() if inspect.isclass(item)}
    enums = {name: kind for name, kind in classes.items() if issubclass(kind, enum.Enum)}
    yield entries({name: item for name, item in items.items() if name not in classes})
    for name, kind in classes.items():
        if name != kind.__name__ and kind.__name__ in classes:
            yield f"### {name}\n\nAnother name for `{kind.__name__}`."
        elif name not in enums:
            yield from class_section(name, kind, list(classes.values()))
    if enums:
        yield "### Enumerations"
        yield "\n".join(
            f"- `{name}` ({', '.join(kind.__members__)}): {' '.join(description(kind).split())}"
            for name, kind in enums.items()
        )


def page(package: str) -> str:
    parts = [
        f"# Reference: {package}",
        "`python docs/reference/generate.py` makes this page from the docstrings.",
        *(part for name in PAGES[package] for part in module_section(import_module(name))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    for package in PAGES:
        (FOLDER / f"{package}.md").write_text(page(package), encoding="utf-8")
