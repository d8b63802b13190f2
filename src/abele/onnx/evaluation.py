"""Apply nodes to tensors, whether those are real or being captured."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from onnx import TypeProto
from torch import Tensor

from abele import capture
from abele.onnx import functions, uncompiled
from abele.onnx.errors import ModelError, NotStatic, Unsupported
from abele.onnx.graph import Graph, Node
from abele.onnx.registry import Op
from abele.onnx.tensors import to_numpy, type_proto
from abele.onnx.uncompiled import Deferred, Step
from abele.ops import guard

_BAD_ARGUMENTS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_FEW_KERNELS = (torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class Mode:
    """What a session decides about the meaning of ops."""

    training: bool = False
    strided_groups: bool = False
    """Whether GroupNormalization puts channel c in the group c mod groups."""
    fuse_softmax_loss: bool = True
    """Whether the gradient of Nll goes straight to the input of the Softmax before it."""
    unfused: frozenset[str] = frozenset()
    """The Softmax results whose own gradient is needed."""


@dataclass
class Variable:
    """An initializer that ops overwrite, as they first see it and as they have left it."""

    original: Tensor
    latest: Tensor


@dataclass(frozen=True)
class Context:
    """What all the nodes of one run share."""

    mode: Mode
    variables: dict[str, Variable] = field(default_factory=dict)
    in_control_flow: bool = False
    uncompiled: bool = False
    """Whether shapes may depend on data."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of each dimension that the model's inputs name."""
    sources: dict[int, Tensor] = field(default_factory=dict)
    """The tensor that was given for each input and initializer, by the id of the graph's own."""


@dataclass(frozen=True)
class Body:
    """A subgraph, closed over the tensors around it."""

    graph: Graph
    outer: Mapping[str, Any]
    context: Context

    def __call__(self, *arguments: Any) -> list[Any]:
        graph = self.graph
        own = {**graph.initializers, **dict(zip(graph.inputs, arguments, strict=False))}
        values = ChainMap(own, self.outer)  # type: ignore[arg-type]
        for node in graph.pruned(graph.outputs):
            own.update(Call(node, graph, values, self.context).results_or_deferred())
        uncompiled.check_computed(values, graph.outputs)
        return [values.get(name) for name in graph.outputs]

    def as_control_flow(self) -> "Body":
        """This body, for running as a branch or inside a loop."""
        return replace(self, context=replace(self.context, in_control_flow=True))


@dataclass(frozen=True)
class Call:
    """One application of a node: what an op can know beyond its inputs and attributes."""

    node: Node
    graph: Graph
    values: Mapping[str, Any]
    context: Context

    @property
    def mode(self) -> Mode:
        return self.context.mode

    @property
    def legacy(self) -> bool:
        """Whether the opset is one of PopART's, whose quirks then apply."""
        return self.node.reader.legacy

    @property
    def output_count(self) -> int:
        """How many results the node takes, up to the last that it names."""
        return max((at + 1 for at, name in enumerate(self.node.proto.output) if name), default=0)

    def results(self) -> dict[str, Any]:
        """Run the node, and return its results by name."""
        node = self.node
        try:
            results = self._run_op(node.op) if node.op else self.run_function()
        except _BAD_ARGUMENTS as error:
            raise ModelError(f"{node} {error}") from error
        if len(results) < self.output_count:
            raise ModelError(f"{node} has too many outputs: the op gives {len(results)}.")
        pairs = zip(node.proto.output, results, strict=False)
        return {name: result for name, result in pairs if name}

    def results_or_deferred(self) -> dict[str, Any]:
        """The same, but a result whose shape depends on data is a `Deferred`."""
        values = {
            name: self.values[name] for name in sorted(self.node.reads) if name in self.values
        }
        cause = next((x.cause for x in values.values() if isinstance(x, Deferred)), None)
        if cause is None:
            try:
                return self.results()
            except NotStatic as error:
                cause = error
        stores = any(
            values.get(name) is variable.original
            for name in Graph([], [], {}, [self.node]).stored
            for variable in self.context.variables.values()
        )
        if stores or not uncompiled.can_repeat(self.node, self.mode.training):
            raise NotStatic(
                f"{self.node} needs static shapes, as it draws random numbers, has a side effect "
                f"or joins replicas. {cause}"
            )
        context = Context(replace(self.mode, fuse_softmax_loss=False), uncompiled=True)
        node, graph = self.node, self.graph
        step = Step(node, values, lambda given: Call(node, graph, given, context).results())
        return uncompiled.defer(step, cause, graph.declared, self.context.sizes)

    def run_function(self) -> tuple[Any, ...]:
        """Run the function that defines the node's op."""
        node, inputs = self.node, self._inputs()
        graph = node.callee
        if graph is None and node.schema:
            types = [TypeProto() if x is None else type_proto(x) for x in inputs]
            function = functions.standard_body(node.schema, node.opset, node.proto, types)
            with _outside_capture():
                graph = node.reader.function(function, node.proto)
        node.reader.check_supported()
        if graph is None:
            raise ValueError("is not supported")
        return tuple(Body(graph, dict.fromkeys(graph.inputs), self.context)(*inputs))

    def input(self, position: int) -> Tensor:
        """An input as the graph holds it: neither widened nor made into a Python value."""
        return self.values[self.node.proto.input[position]]

    def source(self, position: int) -> Tensor:
        """An input, or if the run was given it, that very tensor rather than a copy."""
        return self.context.sources.get(id(self.input(position)), self.input(position))

    def latest(self, position: int) -> Tensor:
        """An input, or what earlier nodes have stored in it."""
        variable = self._variable(position)
        return variable.latest if variable else self.input(position)

    def store(self, position: int, value: Tensor) -> bool:
        """Overwrite an input when the run ends, if it is an initializer. Say whether it is."""
        variable = self._variable(position)
        if variable is None:
            return False
        if self.context.in_control_flow:
            raise Unsupported(
                f"{self.node} updates an initializer inside If, Loop or Scan. Move it outside."
            )
        variable.latest = value.detach()
        return True

    def _variable(self, position: int) -> Variable | None:
        tensor, variables = self.input(position), self.context.variables.values()
        return next((each for each in variables if each.original is tensor), None)

    def _inputs(self) -> list[Any]:
        inputs = [self.values[name] if name else None for name in self.node.proto.input]
        while inputs and inputs[-1] is None and not self.node.proto.input[len(inputs) - 1]:
            inputs.pop()
        return inputs

    def _run_op(self, op: Op) -> tuple[Any, ...]:
        given = self._inputs()
        inputs = [
            self._static(op, at, x) if at in op.static_inputs and x is not None else x
            for at, x in enumerate(given)
        ]
        if op.widens:
            inputs = [_widened(x) for x in inputs]
        result = op.function(*inputs, **self._keywords(op))
        results = tuple(result) if isinstance(result, tuple) else (result,)
        if op.widens and op.typed_by is not None and op.typed_by < len(given) and results:
            return (_narrowed_like(results[0], given[op.typed_by]), *results[1:])
        return results

    def _keywords(self, op: Op) -> dict[str, Any]:
        keywords: dict[str, Any] = {"call": self} if op.takes_call else {}
        for name, value in self.node.attributes.items():
            if parameter := op.parameter_for(name):
                is_graph = isinstance(value, Graph)
                keywords[parameter] = Body(value, self.values, self.context) if is_graph else value
        return keywords

    def _static(self, op: Op, position: int, tensor: Tensor) -> Any:
        value = capture.constant_value(tensor)
        if value is None:
            raise self._not_static(op, position)
        kind = op.static_inputs[position]
        if kind is np.ndarray:
            with _outside_capture():
                return to_numpy(value)
        numbers = _flat(value.tolist())
        if kind is list:
            return numbers
        if len(numbers) > 1:
            raise ValueError(f"needs one value for '{op.inputs[position]}', not {len(numbers)}")
        if not numbers:
            return None
        return numbers[0] if kind is float else kind(numbers[0])

    def _not_static(self, op: Op, position: int) -> NotStatic:
        node = self.node
        version = node.schema.since_version if node.schema else node.opset
        return NotStatic(
            f"Need the value of the {node.domain}.{op.name}:{version} input "
            f"'{op.inputs[position]}' to determine the output shape, but "
            f"'{node.proto.input[position]}' depends on the model's input data. Shapes are static, "
            "so it must be computed from shapes and initializers, or must be of type Constant"
        )


def _outside_capture() -> AbstractContextManager[None]:
    recorder = capture.active()
    return recorder.paused() if recorder else nullcontext()


def _flat(numbers: Any) -> list[Any]:
    return [x for row in numbers for x in _flat(row)] if isinstance(numbers, list) else [numbers]


def _widened(x: Any) -> Any:
    if not isinstance(x, Tensor) or x.dtype not in _FEW_KERNELS:
        return x
    wide = x.long()
    if x.dtype == torch.uint64:
        return guard(wide, wide >= 0, "UINT64 values of 2**63 and more are not supported.")
    return wide


def _narrowed_like(result: Any, model: Any) -> Any:
    tensors = isinstance(result, Tensor) and isinstance(model, Tensor)
    if tensors and model.dtype in _FEW_KERNELS and result.dtype == torch.int64:
        return result.to(model.dtype)
    return result
