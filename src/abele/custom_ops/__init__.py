"""Operators that a program brings with it, known by a domain and a name.

One is either a torch function given to `register`, which is compiled with the model, or a
`torch.library` operator from Python or C++, which the model calls as it runs. The gradient of
`Name` is the op `NameGrad` if there is one, and otherwise whatever autograd knows.
"""

from abele.errors import CaptureError
from abele.functional.custom import registry
from abele.functional.custom.op import CustomOp, Example
from abele.functional.custom.registry import register

__all__ = ["CustomOp", "Example", "find", "register", "require"]


def find(domain: str, name: str) -> CustomOp | None:
    """The op that the program has supplied, or else a built-in one or one of the ONNX table."""
    op = registry.find(domain, name)
    if op is not None or domain not in ("ai.graphcore", "ai.onnx"):
        return op
    from abele.custom_ops import table  # ONNX takes a while to import.

    return table.find(domain, name)


def require(domain: str, name: str) -> CustomOp:
    """The same, or an error that says how to supply the op."""
    op = find(domain, name)
    if op is None:
        raise CaptureError(
            f"The custom op {domain}.{name} is not registered, and code written for Poplar cannot "
            f"run here. Write it in torch under @abele.custom_ops.register({domain!r}, {name!r}), "
            f"define the torch.library operator {registry.namespace(domain)}::{name}, or load a "
            "library made by `abele build-op`."
        )
    return op
