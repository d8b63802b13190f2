"""Named, freezable settings: what `Options` and each of its groups are made of."""

import copy
import operator
from enum import Enum
from typing import Any, Self, TypeVar

E = TypeVar("E", bound=Enum)


class Freezable:
    """Settings that are fixed once something depends on them. A copy can be changed again."""

    _frozen = False

    def checkIsFrozen(self, option: str | None = None) -> None:
        """Raise `AttributeError` if these settings can no longer be changed."""
        if self._frozen:
            raise AttributeError(
                f"Can't modify frozen Options{f' ({option})' if option else ''}: a model or a "
                "DataLoader already uses them. Change a copy made with options.clone()."
            )

    def _freeze(self) -> None:
        self._frozen = True
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._freeze()

    def clone(self) -> Self:
        """An independent copy that is not frozen."""
        return copy.deepcopy(self)

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = result = object.__new__(type(self))
        vars(result).update(copy.deepcopy(vars(self), memo), _frozen=False)
        return result


class OptionStore(Freezable):
    """Settings that read and write as attributes."""

    def __init__(self, **defaults: Any):
        self._values = defaults

    def set(self, **kwargs: Any) -> None:
        """Change settings that exist, each to a value of the type that it has."""
        self.checkIsFrozen(", ".join(kwargs))
        for name, value in kwargs.items():
            if not self.exists(name):
                raise AssertionError(f"Invalid option {name}. These exist: {sorted(self._values)}")
            expected = type(self._values[name])
            if not isinstance(value, expected):
                raise AssertionError(
                    f"Unexpected type {type(value)} for option {name}, which takes {expected}."
                )
        self._values.update(kwargs)

    def createOrSet(self, **kwargs: Any) -> None:
        """Like `set`, but add the settings that do not exist."""
        self.set(**{name: value for name, value in kwargs.items() if self.exists(name)})
        self._values.update(kwargs)

    def exists(self, option: str) -> bool:
        """Whether the setting has a value."""
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        """Remove the setting if it has a value."""
        self.checkIsFrozen(option)
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        """The settings by name."""
        return dict(self._values)

    def update(self, other: dict[str, Any]) -> dict[str, Any]:
        """`other`, with these settings added to it."""
        if shared := sorted(other.keys() & self._values.keys()):
            raise AssertionError(f"Can't merge dictionaries that both have the keys {shared}.")
        other.update(self._values)
        return other

    def _store(self, **values: Any) -> Self:
        self.checkIsFrozen(", ".join(values))
        self._values.update(values)
        return self

    def __call__(self, option: str) -> Any:
        if not self.exists(option):
            raise AssertionError(f"Invalid option {option}. These exist: {sorted(self._values)}")
        return self._values[option]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(
                f"{type(self).__name__} has no attribute {name!r}", name=name, obj=self
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.set(**{name: value})

    def _shown(self) -> dict[str, Any]:
        return self._values

    def __repr__(self) -> str:
        pairs = ", ".join(f"{name}={value!r}" for name, value in sorted(self._shown().items()))
        return f"{type(self).__name__}({pairs})"


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, for the argument `name`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise AssertionError(f"{name} must be an integer, but it is {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but it is {number}.")
    return number


def member(name: str, value: Any, kind: type[E]) -> E:
    """`value`, which the argument `name` needs to be a member of `kind`."""
    if not isinstance(value, kind):
        raise AssertionError(f"{name} must be a poptorch.{kind.__name__}, but it is {value!r}.")
    return value
