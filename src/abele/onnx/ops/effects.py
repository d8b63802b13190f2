"""Ops that do more than compute their results."""

import torch
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.ops.common import choice
from abele.onnx.registry import graphcore_op
from abele.ops import check, printing
from abele.step.tensor_ids import GRADIENT


@graphcore_op("CopyVarUpdate", has_effect=True, stores=(0,), widens=False)
def copy_var_update(variable: Tensor, value: Tensor, *, call: Call) -> Tensor:
    value = value.detach().reshape(variable.shape).to(variable.dtype)
    if not call.store(0, value):
        raise ValueError("can only update an initializer")
    return value


@graphcore_op("PrintTensor", has_effect=True)
def print_tensor(
    x: Tensor,
    *,
    print_gradient: int = 1,
    title: str = "",
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: int = 0,
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
    call: Call,
) -> Tensor:
    notation = choice(dict(enumerate(printing.NOTATIONS)), float_format, "float format")
    layout = summarise_threshold, edge_items, max_line_width, digits
    style = printing.Style(*layout, notation, separator, open_bracket, close_bracket)
    name = call.node.proto.input[0]
    gradient_title = f"{title}_gradient" if title else GRADIENT + name
    return printing.printed(x, title or name, style, gradient_title if print_gradient else None)


@graphcore_op("Abort", has_effect=True)
def abort(condition: Tensor | None = None) -> tuple[()]:
    going_on = torch.tensor(False) if condition is None else (condition == 0).all()
    check(going_on, "Abort Program: the model reached an Abort op.")
    return ()
