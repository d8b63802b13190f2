"""The table of ops. An op is a torch function whose signature is its schema.

Positional parameters are the node's inputs. One that is not annotated as a tensor is static: the
op receives a Python number, a list or a NumPy array, and is compiled only if that is known before
the model runs. The same parameter takes an attribute of that name, so one function serves the
opsets before and after an attribute became an input. Other attributes are keywords, matched without
regard to case or underscores. A keyword named `call` receives the `Call`.

An op reports bad arguments with a `ValueError`, which gains the node's description, or with a
`ModelError`, which stays as it is.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, TypeVar, get_args

import numpy as np
from torch import Tensor

ONNX, GRAPHCORE = "ai.onnx", "ai.graphcore"

Ints = Sequence[int]
Floats = Sequence[float]
_STATIC = (int, float, bool, Ints, Floats, np.ndarray)
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    """One version of an operator."""

    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    typed_by: int | None = 0
    """The input whose unsigned dtype the first result takes, if any does."""
    widens: bool = True
    """Whether unsigned inputs that torch has few kernels for arrive as int64."""
    has_effect: bool = False
    is_random: bool = False
    is_collective: bool = False
    reads_values: bool = True
    """False if the results depend only on the inputs' shapes."""
    stores: tuple[int, ...] = ()
    """The inputs that the op may overwrite."""
    examples: tuple[int, ...] = ()
    """The inputs that only show a type or a shape."""

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def inputs(self) -> list[str]:
        return [each.name for each in self._parameters if each.kind != each.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> list[str]:
        keywords = [each.name for each in self._parameters if each.kind == each.KEYWORD_ONLY]
        return [name for name in keywords if name != "call"]

    @cached_property
    def takes_call(self) -> bool:
        return any(each.name == "call" for each in self._parameters)

    @cached_property
    def static_inputs(self) -> dict[int, type]:
        """The Python type (a number's, list or ndarray) of each static input, by position."""
        static: dict[int, type] = {}
        for position, each in enumerate(self._parameters):
            kind = each.annotation
            kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
            if each.kind == each.POSITIONAL_OR_KEYWORD and kind in _STATIC:
                static[position] = kind if isinstance(kind, type) else list
        return static

    def parameter_for(self, attribute: str) -> str | None:
        """The name of the parameter that takes an ONNX attribute."""
        names = self.attributes + [self.inputs[position] for position in self.static_inputs]
        return next((name for name in names if _plain(name) == _plain(attribute)), None)


_OPS: defaultdict[tuple[str, str], dict[int, Op]] = defaultdict(dict)


def onnx_op(
    name: str, *, since: int = 1, domain: str = ONNX, **traits: Any
) -> Callable[[Function], Function]:
    """Register the decorated function for opsets from `since` on. `traits` are fields of `Op`."""

    def register(function: Function) -> Function:
        _OPS[domain, name][since] = Op(domain, name, since, function, **traits)
        return function

    return register


def graphcore_op(name: str, **traits: Any) -> Callable[[Function], Function]:
    """Register the decorated function in the ai.graphcore domain."""
    return onnx_op(name, domain=GRAPHCORE, **traits)


def unary_op(name: str, function: Callable[[Tensor], Tensor], **options: Any) -> None:
    """Register a torch function of one tensor as it is."""
    onnx_op(name, **options)(lambda x: function(x))


def find_op(domain: str, name: str, opset: int) -> Op | None:
    """The newest version of an op that `opset` allows."""
    versions = _OPS.get((domain, name), {})
    since = max((since for since in versions if since <= opset), default=None)
    return None if since is None else versions[since]


def registered_ops() -> list[Op]:
    """Every version of every op that is written in torch."""
    return [op for _, versions in sorted(_OPS.items()) for _, op in sorted(versions.items())]


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
