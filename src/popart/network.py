"""A session's model: which of its tensors are streamed, trained or frozen, and their shapes."""

from collections.abc import Collection
from functools import cached_property

import torch
from onnx import ModelProto, NodeProto

from abele.onnx import Interpreter, TensorType, torch_dtype
from abele.step import Input, Variable
from popart import groups
from popart.builder import BROADCAST, VARIABLE_SETTINGS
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

    def variables(self, training: bool, constant: bool) -> dict[str, Variable]:
        """The initializers that are state. The others are compiled in."""
        interpreter, variables = self.interpreter, {}
        for id, value in interpreter.initializers.items():
            settings = self.settings(id)
            members = settings.groups(self.replicas)
            may_change = value.is_floating_point() if training else not constant
            is_state = may_change or len(members) > 1 or id in interpreter.updated
            if is_state and id in self.needed and id not in interpreter.static:
                shape = settings.shapeOnReplica(value.shape, self.replicas, id)
                grouping = tuple(map(tuple, members)) if len(members) > 1 else None
                variables[id] = Variable(tuple(shape), value.dtype, grouping)
        return variables

    def weights(self, variables: Collection[str], named: Collection[str]) -> list[str]:
        """Those of `variables` that may be trained. The optimizer asks for the `named` ones."""
        interpreter = self.interpreter
        statistics = {
            id
            for node in self.nodes
            if node.op_type == "BatchNormalization"
            for id in node.input[3:]
        }
        floats = [id for id in variables if interpreter.initializers[id].is_floating_point()]
        weights = [id for id in floats if id not in interpreter.updated | statistics]
        if interpreter.legacy:
            return weights
        # Today's exporters store an epsilon or an exponent just as they store a weight.
        declared = {each.name for each in self.model.graph.input}.union(named)
        numbers = [
            id for id in weights if id not in declared and not interpreter.initializers[id].dim()
        ]
        if numbers:
            _log.warn(
                f"The scalar initializers {numbers} are taken as constants. "
                "To train one, name it in the optimizer's insertSpecific."
            )
        return [id for id in weights if id not in numbers]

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
