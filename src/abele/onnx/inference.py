"""The types of the tensors in a graph that is still being built."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress

import torch
from onnx import NodeProto, checker, helper, shape_inference
from torch import Tensor

from abele.capture import Recorder
from abele.errors import AbeleError
from abele.onnx.evaluation import Call, Context, Mode
from abele.onnx.graph import Graph, Node, Reader
from abele.onnx.registry import ONNX
from abele.onnx.tensors import LARGEST_CONSTANT, TensorType, write_tensor


class Inference:
    """Follows types from node to node. What cannot be worked out stays unknown."""

    def __init__(self, parent: "Inference | None" = None) -> None:
        """Start a graph, or a subgraph that can see the tensors of `parent`."""
        self._types: ChainMap[str, TensorType | None] = (
            parent._types.new_child() if parent else ChainMap()
        )
        self._constants: ChainMap[str, Tensor | None] = (
            parent._constants.new_child() if parent else ChainMap()
        )

    def type_of(self, name: str) -> TensorType | None:
        return self._types.get(name)

    def declare(self, name: str, declared: TensorType | None) -> None:
        self._types[name], self._constants[name] = declared, None

    def declare_constant(self, name: str, value: Tensor) -> None:
        self.declare(name, TensorType.of(value))
        if value.numel() <= LARGEST_CONSTANT:
            self._constants[name] = value

    def add(self, proto: NodeProto, opsets: Mapping[str, int]) -> None:
        """Work out the types of a node's results. A faulty node leaves them unknown."""
        for name in proto.output:
            self.declare(name, None)
        with suppress(AbeleError):
            node = Reader({domain or ONNX: n for domain, n in opsets.items()}).node(proto)
            self._ask_onnx(node)
            if self._is_worth_running(node):
                self._run(node)

    def _ask_onnx(self, node: Node) -> None:
        types = {name: self.type_of(name) for name in node.reads}
        if node.schema is None or node.graphs or None in types.values():
            return
        constants = {name: self._constants.get(name) for name in node.reads}
        with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
            results = shape_inference.infer_node_outputs(
                node.schema,
                node.proto,
                {name: each.to_proto() for name, each in types.items() if each},
                {name: write_tensor(name, x) for name, x in constants.items() if x is not None},
                opset_imports=[helper.make_opsetid(node.schema.domain, node.opset)],
            )
            for name, result in results.items():
                self.declare(name, TensorType.from_proto(result))

    def _is_worth_running(self, node: Node) -> bool:
        """Whether running the node can give a missing type, or the value of a constant."""
        # A replica's share depends on how many there are, which only a session knows.
        if node.proto.op_type == "ReplicatedReduceScatter" or not all(
            map(self._is_static, node.reads)
        ):
            return False
        if not all(self._is_static(name) for name in node.proto.output if name):
            return True
        if node.op is None or node.op.is_random:
            return False
        constant = all(self._constants.get(name) is not None for name in node.reads)
        return constant or not node.op.reads_values

    def _is_static(self, name: str) -> bool:
        known = self.type_of(name)
        return known is not None and known.is_static

    def _run(self, node: Node) -> None:
        with Recorder().recording() as recorder, torch.no_grad():
            values = {name: self._value(name, recorder) for name in node.reads}
            results = Call(node, Graph([], [], {}, [node]), values, Context(Mode())).results()
            for name, result in results.items():
                if isinstance(result, Tensor):
                    self.declare(name, TensorType.of(result))
                    if result.numel() <= LARGEST_CONSTANT:
                        self._constants[name] = recorder.constant_value(result)

    def _value(self, name: str, recorder: Recorder) -> Tensor | None:
        constant, known = self._constants.get(name), self.type_of(name)
        if constant is not None or known is None:
            return constant
        return recorder.input([int(size) for size in known.shape or ()], known.dtype)
