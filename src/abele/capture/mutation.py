"""Finds the operator that computes what an in-place or `out=` operator would write."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from abele.base.torch_private import Operator, operator_name, schema
from abele.ir.graph import Opaque, map_tensors


def _is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


@cache
def written_arguments(operator: Operator) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that `operator` changes."""
    arguments = enumerate(schema(operator).arguments)
    return tuple((place, item.name) for place, item in arguments if _is_written(item))


def written_values(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    written = written_arguments(operator)
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in written]


@cache
def functional_twin(operator: Operator) -> Operator | None:
    """The ATen operator that returns what `operator` writes, given the same inputs."""
    arguments = schema(operator).arguments
    wanted = [str(item.type) for item in arguments if not item.is_out]
    in_place = written_arguments(operator) == ((0, "self"),)
    if operator.namespace != "aten" or not (in_place or len(wanted) < len(arguments)):
        return None
    name = operator_name(operator)
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    for candidate in (name, f"{name}_functional"):
        packet = getattr(torch.ops.aten, candidate, None)
        for overload in packet.overloads() if packet else ():
            twin: Operator = getattr(packet, overload)
            types = [str(item.type) for item in schema(twin).arguments]
            if types == wanted and not written_arguments(twin):
                return twin
    return None


def twin_options(operator: Operator, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the twin. A reduction into `out` works in the dtype of that."""
    written = {name for _, name in written_arguments(operator)}
    options = {name: item for name, item in kwargs.items() if name not in written}
    takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in schema(operator).arguments)
    if takes_dtype and "out" in written and options.get("dtype") is None:
        options["dtype"] = kwargs["out"].dtype
    return options


class OnCopies(Opaque):
    """Runs an operator on copies of what it changes, and returns its results and those copies."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator_name(operator))
        self.operator = operator
        self.effect = operator.namespace != "aten"

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        positional = list(args)
        for place, name in written_arguments(self.operator):
            if place < len(args):
                positional[place] = map_tensors(torch.clone, args[place])
            elif name in kwargs:
                kwargs[name] = map_tensors(torch.clone, kwargs[name])
        result = self.operator(*positional, **kwargs)
        return [result, *written_values(self.operator, positional, kwargs)]
