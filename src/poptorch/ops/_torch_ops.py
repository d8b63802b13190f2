"""The functions that programs reach as `torch.ops.poptorch.NAME`.

They are plain functions and not `torch.library` operators, since capture should record nothing
for them but what their bodies do.
"""

import torch
from torch import Tensor

from abele import capture
from poptorch._errors import Error

_DTYPES = {
    "BOOL": torch.bool,
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "UINT8": torch.uint8,
}


def push_name_scope(name: str) -> None:
    """Open a scope, as entering a `NameScope` does."""
    if not isinstance(name, str):
        raise Error(f"The name of a scope must be a string, not {name!r}.")
    if recorder := capture.active():
        recorder.origins.scopes.append(name)


def pop_name_scope() -> None:
    """Close the scope that was opened last."""
    if recorder := capture.active():
        if not recorder.origins.scopes:
            raise Error("pop_name_scope has no scope to close. Call push_name_scope first.")
        recorder.origins.scopes.pop()


def internal_cast(tensor: Tensor, dtype: str) -> Tensor:
    """`tensor` in the dtype that has this name in ONNX."""
    if dtype not in _DTYPES:
        raise Error(f"internal_cast cannot cast to {dtype!r}. Use one of {', '.join(_DTYPES)}.")
    return tensor.to(_DTYPES[dtype])


def install() -> None:
    for function in (push_name_scope, pop_name_scope, internal_cast):
        setattr(torch.ops.poptorch, function.__name__, function)
