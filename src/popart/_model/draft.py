"""A graph that is being built: its names, scopes, nodes and types."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from abele.onnx import (
    GRAPHCORE,
    LARGEST_CONSTANT,
    LAST_POPART_OPSET,
    ONNX,
    Inference,
    TensorType,
    opset_versions,
    read_tensor,
    torch_dtype,
)
from popart._model.files import input_for
from popart.debug import Debug, DebugInfo, as_context
from popart.errors import popart_exception, translated
from popart.log import getLogger

DEBUG_ID = "__debug_info_id"

_LOSSES = ("IdentityLoss", "L1", "Nll", "Ctc")
_log = getLogger("builder")
_graph_numbers = itertools.count()


class Draft:
    """The graph of one `Builder`. A subgraph's draft shares the opsets of its root's model."""

    def __init__(self, model: ModelProto | None = None, parent: "Draft | None" = None) -> None:
        if model is None:
            model = ModelProto(ir_version=4, graph={"name": f"BuilderGraph_{next(_graph_numbers)}"})
        self.model, self.graph, self.parent = model, model.graph, parent
        self.root: Draft = parent.root if parent else self
        self.loaded_opset = self.opsets().get(ONNX)
        """The standard opset, if the model came with one. It then never changes."""
        self.scopes: list[str] = []
        self.stamps: dict[str, Any] = {}
        """The attributes that every new node gets."""
        self.producers = {name: node for node in self.graph.node for name in node.output}
        self._names = {each.name for each in (*self.graph.input, *self.graph.initializer)}
        self._names.update(self.producers)
        self._names_below: set[str] = set()
        self._suffixes: dict[str, Iterator[int]] = {}
        self._inference: Inference = Inference(parent._inference if parent else None)
        self._unseen: list[ValueInfoProto | TensorProto | NodeProto] = [
            *self.graph.input,
            *self.graph.initializer,
            *self.graph.node,
        ]

    def scoped(self, name: str) -> str:
        return "/".join([*self.scopes, name])

    def knows(self, id: str) -> bool:
        """Whether `id` is a tensor of this graph or of one around it."""
        return id in self._names or (self.parent is not None and self.parent.knows(id))

    def new_name(self, name: str) -> str:
        """`name` in the current scope, with a number after it if it is taken."""
        id = base = self.scoped(name)
        while self.knows(id) or id in self._names_below:
            id = f"{base}/{next(self._suffixes.setdefault(base, itertools.count(1)))}"
        self._names.add(id)
        ancestor = self.parent
        while ancestor:
            ancestor._names_below.add(id)
            ancestor = ancestor.parent
        return id

    def add_input(self, id: str, declared: TensorType | None) -> None:
        value = ValueInfoProto(name=id, type=declared.to_proto() if declared else None)
        self.graph.input.append(value)
        self._unseen.append(value)

    def add_initializer(self, tensor: TensorProto, seen_as: TensorType | None = None) -> None:
        """`seen_as` is the type that ops see, if that is not the tensor's."""
        self.graph.input.append(input_for(tensor))
        self.graph.initializer.append(tensor)
        if seen_as:
            self._inference.declare(tensor.name, seen_as)
        else:
            self._unseen.append(self.graph.initializer[-1])

    def add_node(
        self,
        op: tuple[str, str, int],
        inputs: Sequence[str],
        attributes: Iterable[AttributeProto],
        outputs: int,
        debug: Debug,
    ) -> list[str]:
        """Append a node of `op` (a domain, a type and an opset), and return its results' ids."""
        domain, op_type, opset = op
        for id in inputs:
            if id and not self.knows(id):
                raise popart_exception(f"Unknown tensor '{id}' among the inputs of {op_type}.")
        self.import_opset(domain, opset)
        context = as_context(debug)
        stamps = self.stamps | {DEBUG_ID: DebugInfo(context, "popartbuilder").getId()}
        by_name = {name: helper.make_attribute(name, value) for name, value in stamps.items()}
        by_name |= {attribute.name: attribute for attribute in attributes}
        ids = [self.new_name(f"{op_type}:{index}") for index in range(outputs)]
        node = self.graph.node.add(
            op_type=op_type,
            domain="" if domain == ONNX else domain,
            input=inputs,
            output=ids,
            attribute=by_name.values(),
        )
        if context.name or self.scopes:
            node.name = self._node_name(self.scoped(context.name or op_type))
        self.producers |= dict.fromkeys(ids, node)
        self._unseen.append(node)
        _log.debug("Adding %s.%s: %s -> %s", domain, op_type, list(inputs), ids)
        return ids

    def import_opset(self, domain: str, version: int) -> None:
        """List a domain in the model. The main graph has the last word on its version."""
        model, domain = self.root.model, "" if domain == ONNX else domain
        entry = next((each for each in model.opset_import if each.domain == domain), None)
        is_fixed = not domain and self.loaded_opset is not None
        if entry is not None and (self.parent or is_fixed or entry.version == version):
            return
        (entry or model.opset_import.add(domain=domain)).version = version
        if not domain:
            model.ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
            if version <= LAST_POPART_OPSET:
                model.ir_version = min(model.ir_version, 4)

    def opsets(self) -> dict[str, int]:
        return opset_versions(self.root.model.opset_import)

    def node_with(self, outputs: str | Iterable[str]) -> NodeProto:
        """The node that makes `outputs`."""
        ids = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self.producers.get(min(ids, default=""))
        if node is None or not ids.issubset(node.output):
            raise popart_exception(f"Could not find a node with outputs {sorted(ids)}.")
        return node

    def type_of(self, id: str) -> TensorType | None:
        """What is known of a tensor's type."""
        if not self.knows(id):
            raise popart_exception(
                f"'{id}' is not an known tensor. Use an id that this builder gave."
            )
        self._infer()
        return self._inference.type_of(id)

    def shape_of(self, id: str) -> list[int] | None:
        """A tensor's shape, if all of it is known."""
        known = self.type_of(id)
        return [int(size) for size in known.shape or ()] if known and known.is_static else None

    @contextmanager
    def stamping(self, attributes: Mapping[str, Any]) -> Iterator[None]:
        """Give `attributes` to every node made inside."""
        outer, self.stamps = self.stamps, {**self.stamps, **attributes}
        try:
            yield
        finally:
            self.stamps = outer

    def _infer_node(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        if node.domain != GRAPHCORE or node.op_type not in _LOSSES or not node.input:
            self._inference.add(node, opsets)
            return
        # A loss has a known type even when the shapes before it are left open.
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        values, terms = (self._inference.type_of(node.input[at]) for at in (0, -1))
        if values and terms:
            dtype = torch_dtype(given["outDataType"]) if given.get("outDataType") else values.dtype
            shape = terms.shape if given.get("reduction") == b"None" else ()
            self._inference.declare(node.output[0], TensorType(dtype, shape))

    def _node_name(self, name: str) -> str:
        # ONNX Runtime refuses a graph in which two nodes share a name.
        number = next(self._suffixes.setdefault(f"\0{name}", itertools.count()))
        return f"{name}/{number}" if number else name

    @translated()
    def _infer(self) -> None:
        """Catch up with what has been added. Waiting until asked keeps loading quick."""
        if self.parent:
            self.parent._infer()
        unseen, self._unseen = self._unseen, []
        opsets = self.opsets()
        for item in unseen:
            if isinstance(item, NodeProto):
                self._infer_node(item, opsets)
            elif isinstance(item, ValueInfoProto):
                self._inference.declare(item.name, TensorType.from_proto(item.type))
            elif prod(item.dims) <= LARGEST_CONSTANT and not item.external_data:
                self._inference.declare_constant(item.name, read_tensor(item))
            else:
                self._inference.declare(item.name, TensorType.from_proto(input_for(item).type))
