"""The names of PopTorch's compiled module that programs import."""

from enum import Enum, auto
from typing import NoReturn

from poptorch._errors import Error, RecoverableError, UnrecoverableError
from poptorch._trace.dialect import isRunningOnIpu as isCompilingWithDispatcher

__all__ = ["Error", "TestErrorType", "isCompilingWithDispatcher"]


class TestErrorType(Enum):
    """Faults of IPU hardware and its compiler. None happens here unless it is asked for."""

    PoplarRecoverableFullReset = auto()
    PoplarUnrecoverable = auto()
    PoplarLinkError = auto()


def _throwTestError(error_type: TestErrorType) -> NoReturn:
    """Raise what PopTorch raises for a fault, so that a program can try out its handler."""
    message = f"{error_type.name} was raised on request."
    if error_type is TestErrorType.PoplarRecoverableFullReset:
        error = RecoverableError(message, "poplar_recoverable_runtime_error")
        error.recovery_action = "FULL_RESET"
        raise error
    if error_type is TestErrorType.PoplarUnrecoverable:
        raise UnrecoverableError(message, "poplar_unrecoverable_runtime_error")
    raise Error(message, "poplar_link_error")
