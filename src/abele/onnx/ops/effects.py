"""Ops that do more than compute their results."""

from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.registry import graphcore_op


@graphcore_op("CopyVarUpdate", has_effect=True, stores=(0,), widens=False)
def copy_var_update(variable: Tensor, value: Tensor, *, call: Call) -> Tensor:
    value = value.detach().reshape(variable.shape).to(variable.dtype)
    if not call.store(0, value):
        raise ValueError("can only update an initializer")
    return value
