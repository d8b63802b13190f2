"""The compiled steps that an adapter puts into a framework's object."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from abele.errors import CaptureError, EagerWarning
from abele.jit.function import Compiled
from abele.jit.reports import Explanation, explain

NOT_FOUND = "Abele does not find it in this version of the framework"


class Explanations(dict[str, Explanation]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self.values())) or "No step has been called yet."


class Steps:
    def __init__(self, subject: str, strict: bool) -> None:
        self._subject, self._strict = subject, strict
        self._compiled: dict[str, Compiled] = {}

    def add(self, name: str, function: Callable[..., Any], varying: Iterable[str] = ()) -> Compiled:
        """`varying` names numbers that will change, which saves a capture to find out each."""
        inner = function.__wrapped__ if isinstance(function, Compiled) else function
        step = self._compiled[name] = Compiled(inner, self._strict)
        step.name = name
        step.history.varying.update(varying)
        return step

    def replace(self, owner: Any, path: str, varying: Iterable[str] = ()) -> None:
        """Compile the method at a dotted `path` from `owner`, for that one object."""
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        if (method := getattr(owner, name, None)) is None:
            self.give_up(path, NOT_FOUND)
        else:
            setattr(owner, name, self.add(".".join([*parents[-1:], name]), method, varying))

    def give_up(self, part: str, cause: str) -> None:
        report_eager(f"{self._subject}.{part}", f"{cause}.", self._strict)

    def explain(self) -> Explanations:
        reports = {name: explain(step) for name, step in self._compiled.items()}
        return Explanations({name: each for name, each in reports.items() if each.eager_calls})


def report_eager(subject: str, text: str, strict: bool) -> None:
    if strict:
        raise CaptureError(f"{subject} cannot be compiled. {text}")
    warnings.warn(f"{subject} runs eagerly. {text}", EagerWarning, stacklevel=3)


def derives_from(item: Any, package: str, name: str) -> bool:
    """`isinstance`, for a class whose package may not be installed."""
    bases = ((str(base.__module__).partition(".")[0], base.__name__) for base in type(item).__mro__)
    return (package, name) in bases
