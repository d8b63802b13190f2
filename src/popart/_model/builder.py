"""Build an ONNX model op by op, or add to one that exists."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from abele.onnx import ONNX, TensorType, onnx_dtype, torch_dtype, write_tensor
from popart import groups
from popart._config.dataflow import InputSettings
from popart._model import files
from popart._model.annotations import Annotations, make_attribute
from popart._model.checks import check_shape
from popart._model.draft import Draft
from popart._model.graphcore import AiGraphcore
from popart._model.opsets import (
    AiOnnx,
    AiOnnxOpset6,
    AiOnnxOpset7,
    AiOnnxOpset8,
    AiOnnxOpset9,
    AiOnnxOpset10,
    AiOnnxOpset11,
    opset_class,
    tensor_ids,
)
from popart.debug import Debug, DebugContext, as_context
from popart.enums import CommGroupType, RecomputeType, ReplicatedStreamMode
from popart.errors import popart_exception, translated
from popart.groups import VariableSettings
from popart.tensorinfo import TensorInfo, numpy_type, onnx_code

DEFAULT_OPSET = 10

# Keys of the model's metadata. The last two are followed by a tensor's id.
REPLICATION_FACTOR = "__replicationFactor"
VARIABLE_SETTINGS = "__variableSettings___"
BROADCAST = "__broadcastInput___"

Opset = AiOnnxOpset6 | AiOnnxOpset7 | AiOnnxOpset8 | AiOnnxOpset9 | AiOnnxOpset10 | AiOnnxOpset11


class Builder(Annotations):
    """A model under construction. Tensors are named by string ids.

    Ops are added through `aiOnnx` (or `aiOnnxOpset9` and so on) and `aiGraphcore`.
    """

    def __init__(
        self,
        modelProtoOrFilename: files.Source | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        """Start an empty model or load one. `opsets`, such as {"ai.onnx": 11}, fixes the opset."""
        model = None if modelProtoOrFilename is None else files.read_model(modelProtoOrFilename)
        if model is not None:
            files.check_model(model)
        self._start(Draft(model))
        wanted = (opsets or {}).get(ONNX)
        if wanted is not None:
            self._select(wanted)

    def _start(self, draft: Draft) -> None:
        self._draft = draft
        self._opset: int | None = None
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcore(draft)

    def __getattr__(self, name: str) -> Opset | AiOnnx:
        """`aiOnnx` and `aiOnnxOpset{n}`. The first one used chooses the opset."""
        if name == "aiOnnx":
            return self._select(self._opset or self._draft.opsets().get(ONNX, DEFAULT_OPSET))
        if chosen := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._select(int(chosen[1]))
        raise AttributeError(f"Builder has no attribute {name!r}.")

    def _select(self, version: int) -> AiOnnx:
        if self._opset not in (None, version):
            raise RuntimeError(
                f"Invalid opset 'aiOnnxOpset{version}' selected. "
                f"Opset for domain ai.onnx already defined as {self._opset}"
            )
        ops = opset_class(version)(self._draft)
        self._opset = version
        self._draft.import_opset(ONNX, version)
        return ops

    def aiOnnxOpsetVersion(self, version: int) -> None:
        """Has no effect, as in PopART. Pass `opsets` to the constructor."""

    def createSubgraphBuilder(self) -> "Builder":
        """A builder for the body of a call, a branch or a loop. It can use this one's tensors."""
        child = Builder.__new__(Builder)
        child._start(Draft(parent=self._draft))
        return child

    @translated()
    def addInputTensor(self, *args: Any, **keywords: Any) -> str:
        """A streamed input: `(info [, settings] [, debugContext])` or `(type, shape, ...)`."""
        given = list(args)
        if "tensorInfo" in keywords:
            info = keywords.pop("tensorInfo")
        elif given and isinstance(given[0], TensorInfo):
            info = given.pop(0)
        else:
            if len(given) + len(keywords.keys() & {"dataType", "shape"}) < 2:
                raise TypeError("addInputTensor() needs a TensorInfo, or a type and a shape.")
            parts = [
                keywords.pop(k) if k in keywords else given.pop(0) for k in ("dataType", "shape")
            ]
            info = TensorInfo(*parts)
        settings, name = _settings_and_name(InputSettings, *given, **keywords)
        check_shape(info.shape())
        declared = TensorType(torch_dtype(onnx_code(info.dataType())), tuple(info.shape()))
        id = self._draft.new_name(name or "input")
        self._draft.add_input(id, declared)
        if settings.replicatedStreamMode() == ReplicatedStreamMode.Broadcast:
            self._set_metadata(BROADCAST + id, "1")
        return id

    @translated()
    def addInitializedInputTensor(
        self,
        initVal: Any,
        variableSettings: VariableSettings | Debug | None = None,
        debugContext: Debug = "",
    ) -> str:
        """A weight that starts as a copy of the array `initVal`."""
        settings, name = _settings_and_name(VariableSettings, variableSettings, debugContext)
        tensor = write_tensor("", np.asarray(initVal))
        tensor.name = self._draft.new_name(name or "init_input")
        seen_as = None
        if settings != VariableSettings():
            self._set_metadata(VARIABLE_SETTINGS + tensor.name, groups.encode(settings))
            if self._has_many_groups(settings):
                seen_as = TensorType(torch_dtype(tensor.data_type), tuple(tensor.dims[1:]))
        self._draft.add_initializer(tensor, seen_as)
        return tensor.name

    def addUntypedInputTensor(self, debugContext: Debug = "") -> str:
        """A subgraph's input that takes the type of whatever is passed to it."""
        if self._draft.parent is None:
            raise popart_exception(
                "Can not add untyped tensors to the top-level graph. Use addInputTensor."
            )
        id = self._draft.new_name(as_context(debugContext).name or "input")
        self._draft.add_input(id, None)
        return id

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """List a tensor of an enclosing graph among this subgraph's inputs."""
        parent = self._draft.parent
        if parent is None or not parent.knows(tensorId):
            raise popart_exception(
                f"Failed to add unrecognised Tensor '{tensorId}': no enclosing graph has it."
            )
        self._draft.add_input(tensorId, parent.type_of(tensorId))

    def addOutputTensor(self, outputName: str) -> None:
        """Make a tensor a result of the graph. Sessions return their anchors regardless."""
        known = self._draft.type_of(outputName)
        output = ValueInfoProto(name=outputName, type=known.to_proto() if known else None)
        self._draft.graph.output.append(output)

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], debugContext: Debug = ""
    ) -> str:
        """Reshape to a shape that is known now."""
        name = as_context(debugContext).name
        target = aiOnnx.constant(np.array(shape, dtype=np.int64), name and f"{name}_const")
        return str(aiOnnx.reshape([*tensor_ids(args), target], debugContext=debugContext))

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of some tensors, which recomputation keeps for the backward pass."""
        copies = [self.aiOnnx.identity([id]) for id in tensor_ids(nodeOutputNames)]
        for id in copies:
            self.recomputeOutputInBackwardPass(id, RecomputeType.Checkpoint)
        return copies

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: Debug = "",
    ) -> list[str]:
        """Add an op registered with `torch.library`: com.acme's Cube is `com_acme::Cube`."""
        protos = [make_attribute(key, value) for key, value in attributes.items()]
        domain = domain or ONNX
        version = self._draft.opsets().get(domain, opVersion)
        op = (domain, opName, version if domain == ONNX else max(version, opVersion))
        return self._draft.add_node(op, tensor_ids(inputs), protos, numOutputs, name)

    def setGraphName(self, name: str) -> None:
        """Name the ONNX graph."""
        self._draft.graph.name = name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Record the number of replicas, which says whether a grouped weight has many groups."""
        self._set_metadata(REPLICATION_FACTOR, str(replicationFactor))

    def getModelProto(self) -> bytes:
        """The serialised model."""
        return self._complete_model().SerializeToString()

    def saveModelProto(self, filename: files.FileName) -> None:
        """Check the model and write it to a file."""
        model = self._complete_model()
        files.check_model(model)
        files.save_model(model, filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.FileName) -> None:
        """Move the data of some initializers into one file."""
        files.save_externally(self._draft.model, ids, filename)

    def getInputTensorIds(self) -> list[str]:
        """The graph's inputs, with the initializers that it lists as inputs."""
        return [each.name for each in self._draft.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        """The graph's outputs, in order."""
        return [each.name for each in self._draft.graph.output]

    def getValueTensorIds(self) -> list[str]:
        """The results of every op."""
        return [id for id in self._draft.producers if id]

    def getTrainableTensorIds(self) -> list[str]:
        """The initializers."""
        return [each.name for each in self._draft.graph.initializer]

    def isInitializer(self, id: str) -> bool:
        """Whether `id` names an initializer."""
        return id in self.getTrainableTensorIds()

    def getTensorShape(self, id: str) -> list[int]:
        """A tensor's shape, with 0 for a dimension whose size is left open."""
        shape = self._known_type(id).shape
        if shape is None:
            raise popart_exception(
                f"The shape of '{id}' cannot be worked out before a session is made."
            )
        return [size if isinstance(size, int) else 0 for size in shape]

    def getTensorDtypeString(self, id: str) -> str:
        """NumPy's name for a tensor's type."""
        return numpy_type(onnx_dtype(self._known_type(id).dtype)).name

    def _known_type(self, id: str) -> TensorType:
        known = self._draft.type_of(id)
        if known is None:
            raise popart_exception(
                f"The type of '{id}' cannot be worked out from its op's inputs. "
                "Making a session reports why."
            )
        return known

    def _complete_model(self) -> ModelProto:
        model = self._draft.model
        if ONNX not in self._draft.opsets() or self._draft.parent:
            model = files.copy_of(model)
            del model.opset_import[:]
            for domain, version in ({ONNX: DEFAULT_OPSET} | self._draft.opsets()).items():
                model.opset_import.add(domain="" if domain == ONNX else domain, version=version)
        return model

    def _has_many_groups(self, settings: VariableSettings) -> bool:
        for entry in self._draft.root.model.metadata_props:
            if entry.key == REPLICATION_FACTOR:
                return settings.getGroupCount(int(entry.value)) > 1
        return settings.getCommGroupType() != CommGroupType.All

    def _set_metadata(self, key: str, value: str) -> None:
        entries = self._draft.root.model.metadata_props
        (
            next((each for each in entries if each.key == key), None) or entries.add(key=key)
        ).value = value


def _settings_and_name(
    kind: type[Any], settings: Any = None, debugContext: Debug = ""
) -> tuple[Any, str]:
    """Sort out the optional settings and debug name that follow a tensor's description."""
    if isinstance(settings, str | DebugContext):
        settings, debugContext = None, settings
    if settings is not None and not isinstance(settings, kind):
        raise TypeError(f"Expected {kind.__name__} or a debug name, not {settings!r}.")
    return settings or kind(), as_context(debugContext).name
