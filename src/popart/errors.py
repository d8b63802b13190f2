"""PopART's exception classes, and the translation of the engine's errors into them."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from abele.errors import AbeleError, Fault
from popart.enums import RecoveryAction

_P = ParamSpec("_P")
_R = TypeVar("_R")


class popart_exception(Exception):
    """A model, option or call that cannot be accepted."""


class popart_internal_exception(popart_exception):
    """A fault in the library itself."""


class popart_runtime_error(popart_exception):
    """A session's method cannot do what was asked."""


class OutOfMemoryException(popart_exception):
    """A model does not fit on an IPU. Nothing raises it here, but programs catch it."""

    def getSummaryReport(self) -> str:
        """The message."""
        return str(self)

    def getProfilePath(self) -> str:
        """An empty string, as there is no profile."""
        return ""


class poplibs_exception(Exception):
    """An error of the IPU's kernel library. Nothing raises it here, but programs catch it."""


class poplar_exception(Exception):
    """An error about a device or the engine's options."""


class poplar_runtime_error(poplar_exception):
    """A running step stopped, as it does at an `abort` op or an index out of range."""


class poplar_application_runtime_error(poplar_runtime_error):
    """A running step stopped because of its program or data."""


class poplar_system_runtime_error(poplar_runtime_error):
    """The base of the hardware failures. Nothing raises them here, but programs catch them."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A hardware failure that `recoveryAction` would mend."""

    recoveryAction = RecoveryAction.IPU_RESET


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A hardware failure that no reset would mend."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A hardware failure of no known kind."""


def translated(
    kind: type[popart_exception] = popart_exception,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """A decorator that turns the engine's errors into `kind`, and its faults into runtime ones."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def translating(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except Fault as fault:
                raise poplar_application_runtime_error(str(fault)) from fault
            except AbeleError as error:
                raise kind(str(error)) from error

        return translating

    return decorate
