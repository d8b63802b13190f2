"""What the parts of one capture share, and what a function's captures learn for later ones."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from abele.jit.script import Checks
from abele.jit.tracing.kinds import is_library, same

MOVE_OUT = "Do that outside the function, and pass in or return what it needs."


class Refusal(BaseException):
    """The function cannot be compiled. It is no `Exception`, so that the user's code lets it by."""

    def __init__(self, cause: str, cure: str, line: tuple[str, int] | None) -> None:
        super().__init__(cause, cure, line)
        self.cause, self.cure, self.line = cause, cure, line

    def __str__(self) -> str:
        where = " at {}:{}".format(*self.line) if self.line else ""
        return f"{self.cause}{where}. {self.cure}".strip()


class History:
    """What earlier captures of a function found."""

    def __init__(self) -> None:
        self.varying: set[str] = set()
        """The labels of the numbers that have been seen to change."""
        self.differentiated: tuple[int, ...] | None = None
        """Which results a backward pass outside the function last gave gradients to."""
        self.exact: set[Any] = set()
        """The lines at which a changing value cannot be put off or copied, so it must be fixed."""
        self._numbers: dict[str, Any] = {}

    def copy(self) -> "History":
        return copy.deepcopy(self)

    def varies(self, label: str, number: Any) -> bool:
        if not same(self._numbers.setdefault(label, number), number):
            self.varying.add(label)
        return label in self.varying


class Attempt:
    def __init__(self, history: History) -> None:
        self.history = history
        self.checks = Checks()
        self.refusal: Refusal | None = None
        self.retry = False
        self.signals: list[Any] = []
        """Those that have arrived, whose handlers wait until all is undone."""
        self.unwatched = 0
        """Positive while the code that runs is Abele's own, or works for it."""
        self.outermost: FrameType | None = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.unwatched += 1
        try:
            yield
        finally:
            self.unwatched -= 1

    def refuse(self, cause: str, cure: str = MOVE_OUT) -> NoReturn:
        """End the capture. It stays refused even if the user's code catches this."""
        refusal = Refusal(cause, cure, self.line())
        self.refusal = self.refusal or Refusal(*refusal.args)
        raise refusal

    def retry_exactly(self, line: Any) -> NoReturn:
        """End the capture, for another in which what is made at `line` is fixed."""
        self.history.exact.add(line)
        self.retry = True
        self.refuse("A changing value is needed at once")

    def is_exact(self) -> bool:
        return bool(self.history.exact) and self.line() in self.history.exact

    def line(self) -> tuple[str, int] | None:
        """The user's line that is running, or else the library's."""
        frame: FrameType | None = sys._getframe()
        found = None
        while self.outermost and frame is not None and frame is not self.outermost:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith("abele."):
                if not is_library(module):
                    return frame.f_code.co_filename, frame.f_lineno
                found = found or (frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return found

    def caller_module(self) -> str:
        """The name of the module whose code is running, apart from Abele's own."""
        frame: Any = sys._getframe()
        while str(frame.f_globals.get("__name__")).startswith("abele."):
            frame = frame.f_back
        return str(frame.f_globals.get("__name__"))

    def here(self) -> str:
        """A phrase such as " at train.py:12"."""
        line = self.line()
        return " at {}:{}".format(*line) if line else ""
