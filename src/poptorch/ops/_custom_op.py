"""`custom_op`: calls an operator that the program has supplied, or one of Graphcore's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from abele import custom_ops
from abele.base import torch_private
from abele.custom_ops import CustomOp, Example
from poptorch._errors import translated_errors
from poptorch._trace.dialect import current_dialect, held, held_dtype, returned


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """The results of the op `name` of `domain`, which must be like `example_outputs`.

    An op has one version, so `domain_version` is not used. The op also runs in plain PyTorch.
    """
    attributes = _checked_attributes({} if attributes is None else attributes)
    inputs, examples = _tensors(inputs, "inputs"), _tensors(example_outputs, "example_outputs")
    dialect = current_dialect()
    with translated_errors():
        op = custom_ops.require(domain, name)
        if dialect is None:
            return op(inputs, attributes, examples)
        inputs = [dialect.twin(x) for x in inputs]
        with torch_private.without_function_modes():
            like = [Example(x.shape, held_dtype(x.dtype)) for x in examples]
            if not op.traced:
                return _call_with_32_bits(op, inputs, attributes, like)
        return op(inputs, attributes, like)


def _call_with_32_bits(
    op: CustomOp, inputs: list[Tensor], attributes: dict[str, Any], like: list[Example]
) -> list[Tensor]:
    """Give code outside the model the dtypes that the model sees."""
    narrow = [returned(x, f"input {number} of {op}") for number, x in enumerate(inputs)]
    results = op(narrow, attributes, like)
    for x, copy in zip(inputs, narrow, strict=True):
        if copy is not x and getattr(copy, "changed", False):
            x.copy_(copy)
    return [held(result) for result in results]


def _tensors(items: Any, name: str) -> list[Tensor]:
    if not isinstance(items, list | tuple) or not all(isinstance(x, Tensor) for x in items):
        raise TypeError(f"The {name} of custom_op must be a list of tensors, but they are {items}.")
    return list(items)


def _checked_attributes(attributes: Any) -> dict[str, Any]:
    if not isinstance(attributes, Mapping) or not all(isinstance(key, str) for key in attributes):
        raise ValueError("The attributes of custom_op must be a dict whose keys are strings.")
    for key, item in attributes.items():
        parts = item if isinstance(item, list | tuple) else [item]
        if not any(all(isinstance(part, kind) for part in parts) for kind in (float, int, str)):
            raise ValueError(
                f"The attribute {key!r} is {item!r}. It must be a float, an int, a string, or a "
                "list whose items are all of one of those types."
            )
        if not all(part.isascii() for part in parts if isinstance(part, str)):
            raise ValueError(f"The attribute {key!r}, {item!r}, contains non-ASCII characters.")
    return {key: list(x) if isinstance(x, tuple) else x for key, x in attributes.items()}
