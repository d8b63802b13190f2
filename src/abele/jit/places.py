"""The places in Python objects that a step can write, read and written without any user's code."""

from collections import OrderedDict, deque
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
CONTAINERS = (OrderedDict, dict, list, deque, set)


def base_of(container: Any) -> Any:
    """The built-in class whose methods really hold the contents."""
    return next(base for base in CONTAINERS if isinstance(container, base))


def get_item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return base_of(container).__getitem__(container, key)


def set_item(container: Any, key: Any, value: Any) -> None:
    if value is not MISSING:
        base_of(container).__setitem__(container, key, value)
    elif dict.__contains__(container, key):
        base_of(container).__delitem__(container, key)


def get_attribute(owner: Any, name: str) -> Any:
    """What a class itself, a cell or a descriptor written in C holds."""
    if isinstance(owner, type):
        return vars(owner).get(name, MISSING)
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def set_attribute(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is not MISSING:
        base.__setattr__(owner, name, value)
    elif get_attribute(owner, name) is not MISSING:
        base.__delattr__(owner, name)


def get_contents(container: Any, _: Any = None) -> list[Any]:
    """The elements, or for a dict its pairs."""
    base = base_of(container)
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def set_contents(container: Any, _: Any, contents: Any) -> None:
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in contents:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


class Access(NamedTuple):
    get: Callable[[Any, Any], Any]
    set: Callable[[Any, Any, Any], None]


ITEM = Access(get_item, set_item)
ATTRIBUTE = Access(get_attribute, set_attribute)
CONTENTS = Access(get_contents, set_contents)
IN_PYTHON = (ITEM, ATTRIBUTE, CONTENTS)
VALUES = Access(lambda x, _: x.detach().clone(), lambda x, _, old: x.data.copy_(old))
"""The elements of a tensor. Putting them back does not count as a change for autograd."""
GENERATOR = Access(lambda x, _: x.get_state(), lambda x, _, old: x.set_state(old))


class Place(NamedTuple):
    access: Access
    owner: Any
    key: Any = None

    def get(self) -> Any:
        return self.access.get(self.owner, self.key)

    def set(self, value: Any) -> None:
        self.access.set(self.owner, self.key, value)


class Saved:
    """What some places hold now."""

    def __init__(self, places: list[Place]) -> None:
        self.places, self.values = list(places), [place.get() for place in places]

    def add(self, place: Place) -> None:
        self.values.append(place.get())
        self.places.append(place)

    def restore(self) -> None:
        for place, value in reversed(list(zip(self.places, self.values, strict=False))):
            if place.access not in (ITEM, ATTRIBUTE) or place.get() is not value:
                place.set(value)


def leaves(item: Any, path: str, seen: set[int]) -> list[tuple[str, Any]]:
    """What `item` holds, through containers and attributes, with the path to each."""
    parts: Any = None
    if isinstance(item, Tensor | type | CellType) or callable(item):
        pass
    elif isinstance(item, dict):
        keys = (repr(key) if isinstance(key, str) else str(n) for n, key in enumerate(item))
        parts = [(f"[{key}]", part) for key, part in zip(keys, dict.values(item), strict=True)]
    elif isinstance(item, list | tuple | deque):
        parts = [(f"[{number}]", part) for number, part in enumerate(item)]
    elif hasattr(item, "__dict__") and not isinstance(item, int | float | np.number | np.ndarray):
        parts = [(f".{name}", part) for name, part in vars(item).items()]
    if parts is None:
        return [(path, item)]
    if id(item) in seen:
        return []
    seen.add(id(item))
    return [leaf for step, part in parts for leaf in leaves(part, path + step, seen)]


def tensors(item: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(item, "", set()) if isinstance(leaf, Tensor)]
