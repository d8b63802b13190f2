"""A model's graphs with their attributes decoded and each node's op looked up."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, helper
from onnx.defs import OpSchema
from torch import Tensor

from abele.onnx import functions
from abele.onnx.custom import find_custom_op
from abele.onnx.errors import ModelError
from abele.onnx.registry import GRAPHCORE, ONNX, Op, find_op
from abele.onnx.tensors import TensorType, read_sparse_tensor, read_tensor

LAST_POPART_OPSET = 11

# Attributes of the standard that ask for nothing that an op must do.
ADVISORY_ATTRIBUTES = frozenset({"consumed_inputs", "output_sequence", "seed", "sorted"})


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op. With no `op`, it runs a function: `callee`, or else its schema's."""

    proto: NodeProto
    domain: str
    opset: int
    schema: OpSchema | None
    op: Op | None
    attributes: dict[str, Any]
    callee: "Graph | None"
    reader: "Reader"

    def __str__(self) -> str:
        version = self.schema.since_version if self.schema else self.opset
        return (
            f"Op({self.domain}.{self.proto.op_type}:{version}, "
            f"inputs=[{', '.join(self.proto.input)}], outputs=[{', '.join(self.proto.output)}])"
        )

    @cached_property
    def graphs(self) -> list["Graph"]:
        values = [*self.attributes.values(), self.callee]
        return [value for value in values if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> set[str]:
        """The node's inputs, and the outer tensors that its subgraphs use."""
        names = set(self.proto.input)
        if self.callee is None:
            # PopART may list outer tensors as further inputs of a subgraph.
            for graph in self.graphs:
                names |= graph.free | set(graph.inputs[len(self.arguments) :])
        return names - {""}

    @property
    def arguments(self) -> list[str]:
        """The inputs that correspond, in order, to those of the node's subgraphs."""
        return [] if self.proto.op_type == "If" else list(self.proto.input)

    @cached_property
    def has_effect(self) -> bool:
        # A node without results can only be there for what it does.
        return any(
            node.op and (node.op.has_effect or not node.proto.output) for node in self.walk()
        )

    def walk(self) -> Iterator["Node"]:
        """This node and all those in its subgraphs."""
        yield self
        for graph in self.graphs:
            yield from graph.walk()


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order that they run."""

    inputs: list[str]
    outputs: list[str]
    initializers: dict[str, Tensor]
    nodes: list[Node]
    ranks: dict[str, int] = field(default_factory=dict)
    """The rank of each input that declares one."""
    declared: dict[str, TensorType] = field(default_factory=dict)
    """The types that the file gives for inputs, outputs and other tensors."""

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.proto.output if name}

    @cached_property
    def free(self) -> set[str]:
        """The names that are used where the graph has not yet defined them."""
        defined = {"", *self.inputs, *self.initializers}
        free: set[str] = set()
        for node in self.nodes:
            free |= node.reads - defined
            defined.update(node.proto.output)
        return free | (set(self.outputs) - defined)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk()

    def pruned(self, wanted: Iterable[str]) -> list[Node]:
        """The nodes that `wanted` or a side effect depends on."""
        needed, kept = set(wanted), []
        for node in reversed(self.nodes):
            if node.has_effect or needed.intersection(node.proto.output):
                needed |= node.reads
                kept.append(node)
        return kept[::-1]

    @cached_property
    def static(self) -> set[str]:
        """The tensors whose values decide a shape."""
        return self.deciding(())

    def deciding(self, results: Iterable[str]) -> set[str]:
        """The tensors whose values decide a shape, or the values of `results`."""
        names = set(results)
        for node in reversed(self.nodes):
            if wanted := [at for at, id in enumerate(node.proto.output) if id and id in names]:
                names |= _values_behind(node, wanted)
            names |= _marked(node, _static_positions(node), lambda graph: graph.static)
        return names

    def static_beside(self, data: Iterable[str]) -> set[str]:
        """`static`, without what decides only shapes that the values of `data` decide too."""
        varying = set(data)
        for node in self.nodes:
            for at, id in enumerate(node.proto.output):
                if id and not varying.isdisjoint(_values_behind(node, [at])):
                    varying.add(id)

        def static_in(node: Node, graph: Graph) -> set[str]:
            pairs = zip(graph.inputs, node.arguments, strict=False)
            passed = {formal for formal, actual in pairs if actual in varying}
            return graph.static_beside(passed | (varying & graph.free))

        names: set[str] = set()
        for node in reversed(self.nodes):
            outputs = enumerate(node.proto.output)
            if wanted := [at for at, id in outputs if id in names and id not in varying]:
                names |= _values_behind(node, wanted)
            names |= _marked(node, _static_positions(node), partial(static_in, node)) - {""}
        return names

    @property
    def has_static_inputs(self) -> bool:
        """Whether an input's value decides a shape. A loop over such a body is unrolled."""
        return not self.static.isdisjoint(self.inputs)

    @cached_property
    def stored(self) -> set[str]:
        """The tensors that an op overwrites."""
        names: set[str] = set()
        for node in self.nodes:
            names |= _marked(node, _stored_positions(node), lambda graph: graph.stored)
        return names


@dataclass(frozen=True)
class Reader:
    """Turns protos into graphs, in the context of one model."""

    opsets: Mapping[str, int]
    local_functions: Mapping[tuple[str, str, str], FunctionProto] = field(default_factory=dict)
    folder: Path | None = None
    unsupported: set[str] = field(default_factory=set)
    """A description of each op met so far that cannot be run."""
    callers: tuple[tuple[str, str, str], ...] = ()

    @property
    def legacy(self) -> bool:
        return self.opsets.get(ONNX, 0) <= LAST_POPART_OPSET

    def graph(self, proto: GraphProto) -> Graph:
        initializers = {each.name: read_tensor(each, self.folder) for each in proto.initializer}
        for sparse in proto.sparse_initializer:
            initializers[sparse.values.name] = read_sparse_tensor(sparse, self.folder)
        inputs = [each.name for each in proto.input if each.name not in initializers]
        outputs = [each.name for each in proto.output]
        types = {each.name: each.type.tensor_type for each in proto.input}
        ranks = {name: len(x.shape.dim) for name, x in types.items() if x.HasField("shape")}
        values = (*proto.value_info, *proto.input, *proto.output)
        declared = {each.name: x for each in values if (x := TensorType.from_proto(each.type))}
        nodes = list(map(self.node, proto.node))
        return Graph(inputs, outputs, initializers, nodes, ranks, declared)

    def function(self, function: FunctionProto, caller: NodeProto) -> Graph:
        """The body of `function`, with the attributes of `caller` filled in."""
        key = (function.domain, function.name, function.overload)
        if key in self.callers:
            raise ModelError(f"The function {function.name} calls itself, which ONNX forbids.")
        opsets = {**self.opsets, **opset_versions(function.opset_import)}
        reader = replace(self, opsets=opsets, callers=(*self.callers, key))
        nodes = [reader.node(each) for each in functions.instantiate(function, caller)]
        return Graph(list(function.input), list(function.output), {}, nodes)

    def node(self, proto: NodeProto) -> Node:
        domain = proto.domain or ONNX
        opset = self.opsets.get(domain, 1)
        local = self.local_functions.get((proto.domain, proto.op_type, proto.overload))
        if local is not None:
            return Node(proto, domain, opset, None, None, {}, self.function(local, proto), self)
        schema = functions.find_schema(domain, proto.op_type, opset)
        op = find_op(domain, proto.op_type, opset)
        if op is None and schema is None and domain != ONNX:
            op = find_custom_op(domain, proto.op_type)
        unknown = _unknown_attributes(proto, op, schema)
        if op is None or unknown:
            op = None
            if schema is None or not functions.has_body(schema, opset):
                detail = f" with the attribute {', '.join(unknown)}" if unknown else ""
                self.unsupported.add(f"{domain}.{proto.op_type}:{opset}{detail}")
        attributes = {each.name: self._attribute(each) for each in proto.attribute}
        return Node(proto, domain, opset, schema, op, attributes, None, self)

    def check_supported(self) -> None:
        """Raise one error that lists every op met so far that cannot be run."""
        if not self.unsupported:
            return
        message = (
            f"The model uses ops that are not supported: {'; '.join(sorted(self.unsupported))}."
        )
        if any(not name.startswith((ONNX, GRAPHCORE)) for name in self.unsupported):
            message += (
                " Supply an op of your own before loading the model: write it in torch under "
                "@abele.custom_ops.register(domain, name), define it with torch.library (Cube in "
                "com.acme is com_acme::Cube), or load a library made by `abele build-op`."
            )
        raise ModelError(message)

    def _attribute(self, proto: AttributeProto) -> Any:
        match proto.type:
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in proto.strings]
            case AttributeProto.TENSOR:
                return read_tensor(proto.t, self.folder)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse_tensor(proto.sparse_tensor, self.folder)
            case AttributeProto.GRAPH:
                return self.graph(proto.g)
        return helper.get_attribute_value(proto)


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {each.domain or ONNX: each.version for each in imports}


def _unknown_attributes(proto: NodeProto, op: Op | None, schema: OpSchema | None) -> list[str]:
    """The standard attributes that the node sets and `op` would ignore."""
    if op is None or schema is None:
        return []
    names = {each.name for each in proto.attribute} & set(schema.attributes)
    return sorted(name for name in names - ADVISORY_ATTRIBUTES if not op.parameter_for(name))


def _marked(
    node: Node, positions: Collection[int], marked_in: Callable[[Graph], set[str]]
) -> set[str]:
    """The node's inputs at `positions`, and the outer names of what is marked in its subgraphs."""
    names = {name for position, name in enumerate(node.proto.input) if position in positions}
    for graph in node.graphs:
        inner = marked_in(graph)
        pairs = zip(graph.inputs, node.arguments, strict=False)
        names |= {actual for formal, actual in pairs if formal in inner}
        names |= inner & (graph.free | set(graph.inputs[len(node.arguments) :])) & node.reads
    return names


def _values_behind(node: Node, results: Collection[int]) -> set[str]:
    """The tensors whose values a node reads to give some of its `results`, by position."""
    op = node.op
    if node.callee or (op and node.graphs and op.name in ("Call", "If")):
        return _marked(
            node,
            [0] if op and op.name == "If" else [],
            lambda graph: graph.deciding(
                id for at, id in enumerate(graph.outputs) if at in results
            ),
        )
    if op and not op.reads_values:
        return set()
    positions = set(range(len(node.proto.input))).difference(op.examples if op else ())
    return _marked(node, positions, lambda graph: graph.deciding(graph.outputs))


def _static_positions(node: Node) -> Collection[int]:
    if node.op and node.op.name == "Loop" and node.graphs:
        body = node.graphs[0]
        if body.has_static_inputs:
            return [0, 1]
        # The trip count sizes the scan outputs, if there are any.
        return [0] if len(body.outputs) >= max(len(node.proto.input), 2) else []
    if node.op:
        return node.op.static_inputs
    return functions.size_inputs(node.schema) if node.schema else ()


def _stored_positions(node: Node) -> Collection[int]:
    if not node.op or (node.op.name == "BatchNormalization" and len(node.proto.output) == 1):
        return ()
    return node.op.stores
