"""Operators that a program brings with it, known by a domain and a name.

One is either a torch function given to `register`, which is compiled with the model, or a
`torch.library` operator from Python or C++, which the model calls as it runs. The gradient of
`Name` is the op `NameGrad` if there is one, and otherwise whatever autograd knows.
"""

from abele.custom_ops.op import CustomOp, Example
from abele.custom_ops.registry import find, register, require

__all__ = ["CustomOp", "Example", "find", "register", "require"]
