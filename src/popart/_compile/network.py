"""A session's model: which of its tensors are streamed, trained or frozen, and their shapes."""

import reprlib
from collections.abc import Collection, Mapping
from functools import cached_property

import torch
from onnx import ModelProto, NodeProto

from abele.onnx import Interpreter, TensorType, torch_dtype
from abele.step import Input, Variable
from popart import groups
from popart._model.builder import BROADCAST, VARIABLE_SETTINGS
from popart.errors import popart_exception
from popart.groups import VariableSettings
from popart.log import getLogger
from popart.tensorinfo import InputShapeInfo, onnx_code

_log = getLogger("ir")


class Network:
    """The part of a model that some tensors depend on."""

    def __init__(
        self, model: ModelProto, wanted: Collection[str], shapes: InputShapeInfo, replicas: int
    ) -> None:
        """Keep what is needed for those of `wanted` that the model has."""
        self.model, self.replicas, self._shapes = model, replicas, shapes
        self.interpreter = Interpreter(model)
        self.wanted = [id for id in dict.fromkeys(wanted) if id in self.interpreter.names]
        self.needed = self.interpreter.needed(self.wanted)
        self._metadata = {entry.key: entry.value for entry in model.metadata_props}

    @cached_property
    def nodes(self) -> list[NodeProto]:
        """The nodes of the main graph that will run."""
        nodes = self.model.graph.node
        return [node for node in nodes if not node.output or self.needed.intersection(node.output)]

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """The streamed inputs that are needed."""
        return {id: self._input(id) for id in self.interpreter.inputs if id in self.needed}

    def settings(self, id: str) -> VariableSettings:
        """How an initializer is shared among replicas."""
        text = self._metadata.get(VARIABLE_SETTINGS + id)
        return groups.decode(text) if text else VariableSettings()

    def variables(self, changeable: Collection[str]) -> dict[str, Variable]:
        """The initializers that are state: the `changeable` ones, and any that have to be."""
        interpreter, variables = self.interpreter, {}
        for id, value in interpreter.initializers.items():
            settings = self.settings(id)
            members = settings.groups(self.replicas)
            is_state = id in changeable or len(members) > 1 or id in interpreter.updated
            if is_state and id in self.needed and id not in interpreter.static:
                shape = settings.shapeOnReplica(value.shape, self.replicas, id)
                grouping = tuple(map(tuple, members)) if len(members) > 1 else None
                variables[id] = Variable(tuple(shape), value.dtype, grouping)
        return variables

    def parameters(self, named: Collection[str]) -> set[str]:
        """The initializers that training may change. The optimizer asks for the `named` ones."""
        initializers = self.interpreter.initializers
        floats = {id for id, value in initializers.items() if value.is_floating_point()}
        if self.interpreter.legacy:
            return floats
        # Today's exporters store an epsilon or an exponent just as they store a weight.
        meant = {each.name for each in self.model.graph.input}.union(named)
        numbers = {id for id in floats - meant if not initializers[id].dim()}
        if frozen := sorted(numbers & self.needed - self.interpreter.static):
            _log.warn(
                f"The scalar initializers {reprlib.repr(frozen)} are taken as constants. "
                "To train one, name it in the optimizer's insertSpecific."
            )
        return floats - numbers

    def weights(self, variables: Mapping[str, Variable]) -> list[str]:
        """Those of `variables` that are for an optimizer to update."""
        norms = [node for node in self.nodes if node.op_type == "BatchNormalization"]
        buffers = self.interpreter.updated.union(*(node.input[3:] for node in norms))
        return [
            id for id, x in variables.items() if x.dtype.is_floating_point and id not in buffers
        ]

    def log_nodes(self, types: Mapping[str, TensorType]) -> None:
        """List the ops that will run, with the `types` of their tensors, in the log of `ir`."""

        def described(id: str) -> str:
            if id not in types:
                return repr(id)
            dtype = str(self.interpreter.narrow(types[id].dtype)).removeprefix("torch.")
            return f"{id!r} {dtype}{list(types[id].shape or ())}"

        for node in self.nodes:
            reads, writes = (", ".join(map(described, ids)) for ids in (node.input, node.output))
            _log.debug(f"{node.op_type}({reads}) -> {writes}")

    def _input(self, id: str) -> Input:
        declared = self.interpreter.inputs[id]
        if self._shapes.has(id):
            declared = self._completed(id, declared)
        if declared.shape is None:
            raise popart_exception(
                f"Input tensor '{id}' must be specified in InputShapeInfo, as it has no shape."
            )
        for size in declared.shape:
            if isinstance(size, str) or size < 0:
                raise popart_exception(
                    f"Input tensor '{id}' must be specified in InputShapeInfo, as it has shape "
                    f"[{', '.join(map(str, declared.shape))}], "
                    f"which uses an unknown value '{size}'."
                )
        shape = tuple(map(int, declared.shape))
        return Input(shape, declared.dtype, broadcast=BROADCAST + id in self._metadata)

    def _completed(self, id: str, declared: TensorType) -> TensorType:
        info = self._shapes.get(id)
        dtype = torch_dtype(onnx_code(info.dataType()))
        if dtype != declared.dtype and {dtype, declared.dtype} != {torch.int32, torch.int64}:
            raise popart_exception(
                f"InputShapeInfo says that '{id}' is {dtype}, but the model says {declared.dtype}."
            )
        return TensorType(declared.dtype, tuple(info.shape()))
