"""The names of PopTorch's compiled module that programs import."""

from poptorch._dialect import isRunningOnIpu as isCompilingWithDispatcher
from poptorch._errors import Error

__all__ = ["Error", "isCompilingWithDispatcher"]
