"""Runs an op of the ONNX table as a custom op, by making a model of one node."""

from collections.abc import Sequence

import onnx
from onnx import helper
from torch import Tensor

from abele.base import torch_private
from abele.capture import constant_value
from abele.functional.custom.op import Attributes, CustomOp, Examples
from abele.onnx import Interpreter, onnx_dtype, write_tensor
from abele.onnx.registry import GRAPHCORE, find_op

_OPSET = 11
"""The newest that PopART knows."""


def find(domain: str, name: str) -> CustomOp | None:
    op = find_op(domain, name, _OPSET)
    return None if op is None else _TableOp(domain, name, list(op.static_inputs))


class _TableOp(CustomOp):
    def __init__(self, domain: str, name: str, static_inputs: Sequence[int]) -> None:
        super().__init__(domain, name)
        self._static_inputs = static_inputs

    def forward(
        self, inputs: Sequence[Tensor], attributes: Attributes, like: Examples
    ) -> list[Tensor]:
        tensors = {f"input {number}": x for number, x in enumerate(inputs)}
        wanted = [f"result {number}" for number in range(len(like) if like else 1)]
        with torch_private.without_function_modes():
            interpreter = Interpreter(self._model(tensors, wanted, attributes))
            fed = {name: tensors[name] for name in interpreter.inputs}
            results = interpreter.run(fed, wanted)
        return [results[name] for name in wanted]

    def _model(
        self, tensors: dict[str, Tensor], wanted: list[str], attributes: Attributes
    ) -> onnx.ModelProto:
        domain = GRAPHCORE if self.domain == GRAPHCORE else ""
        node = helper.make_node(self.name, list(tensors), wanted, domain=domain)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        inputs, constants = [], []
        for number, (name, x) in enumerate(tensors.items()):
            known = constant_value(x) if number in self._static_inputs else None
            if known is None:
                inputs.append(helper.make_tensor_value_info(name, onnx_dtype(x.dtype), x.shape))
            else:
                constants.append(write_tensor(name, known))
        outputs = [helper.make_empty_tensor_value_info(name) for name in wanted]
        graph = helper.make_graph([node], str(self), inputs, outputs, constants)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(GRAPHCORE, 1)]
        return helper.make_model(graph, opset_imports=opsets)
