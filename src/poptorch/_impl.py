"""The private names of PopTorch that other libraries import.

They also read these attributes of a `PoplarExecutor`, which must keep their meanings:

- `_executable`: None unless it is compiled.
- `_executable_inputs`: None unless it is compiled; then its `.args` are the full-batch inputs.
- `_user_model`, `_optimizer`, `_training` and `_options`: what it was made with.

`Options._popart` is another spelling of `Options._Popart`.
"""

from typing import TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from poptorch._errors import createPoptorchError
from poptorch._executor.host import Wrapping, wrapping_of
from poptorch._trace.dialect import isRunningOnIpu as isDispatchTracing

__all__ = [
    "createPoptorchError",
    "isDispatchTracing",
    "rewrapModelIfNecessary",
    "unwrapModelIfNecessary",
]

T = TypeVar("T")

_suspended: WeakKeyDictionary[nn.Module, Wrapping] = WeakKeyDictionary()


def unwrapModelIfNecessary(model: nn.Module) -> None:
    """Give a module that is wrapped for training its trained weights and its own class."""
    if wrapping := wrapping_of(model):
        wrapping.refresh()
        wrapping.unwrap()
        _suspended[model] = wrapping


def rewrapModelIfNecessary(model: nn.Module) -> None:
    """Undo `unwrapModelIfNecessary`, unless the module's executor has been destroyed since."""
    if wrapping := _suspended.pop(model, None):
        wrapping.wrap()


def _restoreWrapperIfNecessary(obj: T) -> T:
    """What PopTorch's pickles call to wrap an object again. Here, a loaded one needs no wrapper."""
    return obj
