"""Sequences whose length is fixed before the model runs, as lists, and optionals, as None."""

from typing import Any

import torch
from torch import Tensor

from abele.onnx.evaluation import Body, Call
from abele.onnx.registry import Ints, onnx_op


@onnx_op("SequenceEmpty", since=11)
@onnx_op("SequenceConstruct", since=11, widens=False)
def construct(*items: Tensor, dtype: int | None = None) -> list[Tensor]:
    return list(items)


@onnx_op("SequenceAt", since=11)
def item_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@onnx_op("SequenceLength", since=11, reads_values=False)
def length(sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(sequence))


@onnx_op("SequenceInsert", since=11, widens=False)
def insert(sequence: list[Tensor], item: Tensor, position: int | None = None) -> list[Tensor]:
    position = len(sequence) if position is None else position
    return [*sequence[:position], item, *sequence[position:]]


@onnx_op("SequenceErase", since=11)
def erase(sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    rest = list(sequence)
    del rest[position]
    return rest


@onnx_op("SplitToSequence", since=11, widens=False)
def split_to_sequence(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, keepdims: int = 1, call: Call
) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    is_scalar = call.input(1).dim() == 0
    return list(x.split(split[0] if is_scalar else list(split), axis))


@onnx_op("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(sequence, axis)


@onnx_op("SequenceMap", since=17, widens=False)
def map_over(sequence: list[Tensor], *others: Any, body: Body) -> tuple[list[Tensor], ...]:
    rows = [
        body(item, *[each[at] if isinstance(each, list) else each for each in others])
        for at, item in enumerate(sequence)
    ]
    return tuple([row[column] for row in rows] for column in range(len(body.graph.outputs)))


@onnx_op("Optional", since=15, widens=False)
def optional(value: Any = None, *, type: object = None) -> Any:
    return value


@onnx_op("OptionalHasElement", since=15, reads_values=False)
def has_element(value: Any = None) -> Tensor:
    return torch.tensor(value is not None)


@onnx_op("OptionalGetElement", since=15, widens=False)
def get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("is given an empty optional")
    return value
