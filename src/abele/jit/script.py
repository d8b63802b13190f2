"""Writes Python functions. Objects and users' text are passed in as constants, never printed."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

_VARIABLE = re.compile(r"\bv\d+\b")


class Script:
    """The lines of a function, and the constants that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, item: Any) -> str:
        if item is None or item is True or item is False:
            return str(item)
        if id(item) not in self._names:
            self._names[id(item)] = name = f"c{len(self._names)}"
            self._constants[name] = item
        return self._names[id(item)]

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        scope = dict(self._constants)
        text = f"def generated({parameters}):\n " + "\n ".join(lines)
        exec(compile(text, "<abele>", "exec"), scope)
        function: Callable[..., Any] = scope.pop("generated")
        return function


def listed(names: Any) -> str:
    """A tuple of these expressions."""
    return f"({''.join(f'{name}, ' for name in names)})"


class Checks(Script):
    """Reads what a capture read, in the same order, and stops at the first difference.

    The function takes the compiled function and its arguments. It returns what was asked for, or
    the number of the line that failed, for which `labels` has the subject.
    """

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[str] = []
        self._made: set[str] = set()

    def bind(self, expression: str, label: str) -> str:
        """A variable for `expression`."""
        if expression.isidentifier():
            return expression
        name = f"v{len(self.lines)}"
        self.add(f"{name} = {expression}", label)
        return name

    def require(self, condition: str, label: str) -> None:
        if condition not in self._made:
            self._made.add(condition)
            self.add(f"if not ({condition}): return {len(self.lines)}", label)

    def add(self, line: str, label: str) -> None:
        self.lines.append(line)
        self.labels.append(label)

    def matcher(self, result: str) -> Callable[..., Any]:
        lines = ["try:", *(f" {line}" for line in self._inlined(result)), f" return {result}"]
        lines += ["except Exception as error:", " return error.__traceback__.tb_lineno - 3"]
        self.labels.append("a number")
        return self.function("function, args, kwargs", lines)

    def _inlined(self, result: str) -> list[str]:
        """The lines, without the variables that only the next line uses."""
        lines = list(self.lines)
        uses = Counter(_VARIABLE.findall(" ".join([*lines, result])))
        for number in range(len(lines) - 1):
            name, _, expression = lines[number].partition(" = ")
            if uses[name] == 2 and name in _VARIABLE.findall(lines[number + 1]):
                pieces = re.split(rf"\b{name}\b", lines[number + 1])
                lines[number : number + 2] = "", f"({expression})".join(pieces)
        return lines
