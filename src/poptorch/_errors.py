"""The exceptions that `poptorch` raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from abele.errors import AbeleError


class Error(Exception):
    """Something that PopTorch cannot do. `message` names the cause and the cure."""

    def __init__(self, message: str = "", type: str = "poptorch_py_error", location: str = ""):
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = location

    def __str__(self) -> str:
        return f"'{self.type}': {self.message}"


class RecoverableError(Error):
    """A device fault that `recovery_action` cures. Only IPU hardware has these."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A device fault with no cure. Only IPU hardware has these."""


class ConfigFileError(Exception):
    """A file given to `Options.loadFromFile` cannot be read as options."""


def createPoptorchError(msg: str) -> Error:
    """An `Error` with the message `msg`."""
    return Error(msg)


def translated(error: AbeleError) -> Error:
    """An error of the engine as a `poptorch.Error`, with its traceback."""
    return Error(str(error)).with_traceback(error.__traceback__)


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except AbeleError as error:
        raise translated(error) from None
