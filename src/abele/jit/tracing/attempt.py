"""What the parts of one capture share, and what a function's captures learn for later ones."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Token
from types import CodeType, FrameType
from typing import Any, NoReturn

from abele.jit.script import Checks
from abele.jit.tracing.kinds import is_library, same

MOVE_OUT = "Do that outside the function, and pass in or return what it needs."


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    module = module_of(frame)
    return not module.startswith("abele.") and not is_library(module)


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
        self.differentiated: dict[tuple[int, ...], tuple[int, ...]] = {}
        """For a group of outputs, those that a backward pass outside gave gradients to."""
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
        self.retry = self.ran_backward = self.after_the_step = False
        self.sets_up = False
        """Whether the refusal is for work that later calls will not repeat."""
        self.signals: list[Any] = []
        """Those that have arrived, whose handlers wait until all is undone."""
        self.uncached: CodeType | None = None
        """The body of a cached function that is being called, which must not run."""
        self.unwatched = 0
        """Positive while the code that runs is Abele's own, or works for it."""
        self.context_tokens: list[Token[Any]] = []
        """One for each time that a context variable has been set and not yet reset."""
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
        self.refusal = self.refusal or refusal
        raise Refusal(*self.refusal.args)

    def retry_exactly(self, line: Any) -> NoReturn:
        """End the capture, for another in which what is made at `line` is fixed."""
        self.history.exact.add(line)
        self.retry = True
        self.refuse("A changing value is needed at once")

    def is_exact(self) -> bool:
        return bool(self.history.exact) and self.line() in self.history.exact

    def frame(self) -> FrameType | None:
        """The innermost frame of the step that is not Abele's own."""
        return next(self._frames(), None)

    def line(self) -> tuple[str, int] | None:
        """The user's line that is running, or else the library's."""
        frame = next(filter(is_users, self._frames()), None) or self.frame()
        return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while self.outermost and frame is not None and frame is not self.outermost:
            if not module_of(frame).startswith(("abele.", "contextlib")):
                yield frame
            frame = frame.f_back

    def here(self) -> str:
        """A phrase such as " at train.py:12"."""
        line = self.line()
        return " at {}:{}".format(*line) if line else ""
