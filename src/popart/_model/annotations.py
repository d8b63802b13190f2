"""The part of `Builder` that reads and writes the attributes of nodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral, Real
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from popart._config.patterns import LOWEST_LEVEL
from popart._config.tuning import TensorLocation
from popart._model.draft import Draft
from popart.enums import CommGroupType, RecomputeType
from popart.errors import popart_exception

Outputs = str | Iterable[str]
"""A node, given by the ids of its results."""
Scope = AbstractContextManager[None]

VIRTUAL_GRAPH, PIPELINE_STAGE = "__ipu_number", "__pipeline_stage"
SERIAL_MODE, SERIAL_FACTOR = "__serialize_matmul_mode", "__serialize_matmul_factor"
COMM_GROUP = "__collectiveCommGroup"
_PHASE, RECOMPUTE = "__execution_phase", "__recompute_output_in_backward_pass"
_PARTIALS = "__partials_type"
_SERIAL_MODES = ("input_channels", "reducing_dim", "output_channels", "none")
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")


def attribute_of(node: NodeProto, name: str) -> AttributeProto | None:
    return next((each for each in node.attribute if each.name == name), None)


def stage_of(node: NodeProto) -> int | None:
    """The node's place in a pipeline: its stage or, failing that, its virtual graph."""
    attribute = attribute_of(node, PIPELINE_STAGE) or attribute_of(node, VIRTUAL_GRAPH)
    return attribute.i if attribute else None


def make_attribute(name: str, value: Any) -> AttributeProto:
    """An attribute from an int, a float, a string, or a list of one of those."""
    scalars = {Integral: int, Real: float, str: str}
    for kind, convert in scalars.items():
        if isinstance(value, kind):
            return helper.make_attribute(name, convert(value))
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        values = list(value)
        if not values:
            return AttributeProto(name=name, type=AttributeProto.INTS)
        for kind, convert in scalars.items():
            if all(isinstance(each, kind) for each in values):
                return helper.make_attribute(name, list(map(convert, values)))
    raise popart_exception(
        f"Invalid type provided in custom op attribute {name!r}: {value!r}. "
        "Pass an int, a float, a string, or a list of one of those."
    )


class Annotations:
    """Given one value, an annotation is a scope for new nodes. Given ids first, it marks one node.

    Only `commGroup` changes a result.
    """

    _draft: Draft

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        """Give a node a new attribute: an int, a float, a string, or a list of one of those."""
        node = self._draft.node_with(nodeOutputNames)
        if attribute_of(node, attributeName):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        node.attribute.append(make_attribute(attributeName, attributeValue))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Whether the node with these outputs has the attribute."""
        return attribute_of(self._draft.node_with(nodeOutputNames), attributeName) is not None

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Take an attribute off a node."""
        node = self._draft.node_with(nodeOutputNames)
        attribute = attribute_of(node, attributeName)
        if attribute is None:
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        node.attribute.remove(attribute)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """The names of a node's attributes, annotations included."""
        return [each.name for each in self._draft.node_with(nodeOutputNames).attribute]

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        """An attribute that is an integer."""
        return self._read(attributeName, nodeOutputNames, "INT", "an integer").i

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        """An attribute that is a float."""
        return self._read(attributeName, nodeOutputNames, "FLOAT", "a float").f

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        """An attribute that is a string."""
        return self._read(attributeName, nodeOutputNames, "STRING", "a string").s.decode()

    def getInt64VectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[int]:
        """An attribute that is a list of integers."""
        return list(self._read(attributeName, nodeOutputNames, "INTS", "an integer vector").ints)

    def getFloatVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[float]:
        """An attribute that is a list of floats."""
        return list(self._read(attributeName, nodeOutputNames, "FLOATS", "a float vector").floats)

    def getStringVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[str]:
        """An attribute that is a list of strings."""
        attribute = self._read(attributeName, nodeOutputNames, "STRINGS", "a string vector")
        return [each.decode() for each in attribute.strings]

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        """Put `name` and a slash before the ids made inside."""
        self._draft.scopes.append(name)
        try:
            yield
        finally:
            self._draft.scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        """`name`, after each open scope and a slash."""
        return self._draft.scoped(name)

    def virtualGraph(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Say which device of a replica runs nodes."""
        return self._annotate(VIRTUAL_GRAPH, nodeOutputNames, value)

    def hasVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> bool:
        """Whether a node, or else the current scope, has a virtual graph."""
        return self._has(VIRTUAL_GRAPH, nodeOutputNames)

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """The virtual graph of a node, or else of the current scope."""
        return self._get(VIRTUAL_GRAPH, nodeOutputNames, "Virtual graph")

    def pipelineStage(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Say which stage of a pipeline holds nodes."""
        return self._annotate(PIPELINE_STAGE, nodeOutputNames, value)

    def hasPipelineStage(self, nodeOutputNames: Outputs | None = None) -> bool:
        """Whether a node, or else the current scope, has a pipeline stage."""
        return self._has(PIPELINE_STAGE, nodeOutputNames)

    def getPipelineStage(self, nodeOutputNames: Outputs | None = None) -> int:
        """The pipeline stage of a node, or else of the current scope."""
        return self._get(PIPELINE_STAGE, nodeOutputNames, "Pipeline stage")

    def executionPhase(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Say in which phase an IPU would run nodes. It is recorded, and has no effect."""
        return self._annotate(_PHASE, nodeOutputNames, value)

    def hasExecutionPhase(self, nodeOutputNames: Outputs | None = None) -> bool:
        """Whether a node, or else the current scope, has an execution phase."""
        return self._has(_PHASE, nodeOutputNames)

    def getExecutionPhase(self, nodeOutputNames: Outputs | None = None) -> int:
        """The execution phase of a node, or else of the current scope."""
        return self._get(_PHASE, nodeOutputNames, "Execution phase")

    def recomputeOutput(
        self, nodeOutputNames: Any = None, value: RecomputeType | None = None
    ) -> Any:
        """Say whether the backward pass keeps nodes' results or computes them again."""
        return self._annotate(RECOMPUTE, nodeOutputNames, value)

    def recomputeOutputInBackwardPass(
        self, nodeOutputNames: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        """`recomputeOutput` for one node."""
        self._write(nodeOutputNames, {RECOMPUTE: int(value)})

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        """Whether a node is marked `Recompute`."""
        attribute = attribute_of(self._draft.node_with(nodeOutputNames), RECOMPUTE)
        return attribute is not None and attribute.i == int(RecomputeType.Recompute)

    def commGroup(self, type: CommGroupType | int = 0, groupSize: int = 0) -> Scope:
        """Set the replica group of the collectives made inside."""
        return self._draft.stamping({COMM_GROUP: [int(type), groupSize]})

    def schedulePriority(self, value: float) -> Scope:
        """A scope that says how early an IPU would run nodes. It is recorded, and has no effect."""
        return self._draft.stamping({"__schedule_priority": float(value)})

    def outlineAttributes(self, attributes: Mapping[str, str] | None = None) -> Scope:
        """A scope of labels for an IPU's sharing of code. It is recorded, and has no effect."""
        flat = [str(text) for pair in (attributes or {}).items() for text in pair]
        return self._draft.stamping({"__outline_attributes": flat} if flat else {})

    def outputTensorLocation(
        self, nodeOutputNames: Any = None, value: TensorLocation | None = None
    ) -> Any:
        """Say where an IPU would keep nodes' results. It is recorded, and has no effect."""
        name, where = "__output_tensor_location", value or nodeOutputNames
        fields = (where.storage, where.loadTileSet, where.storageTileSet)
        numbers = [*map(int, fields), int(where.replicatedTensorSharding)]
        if value is None or nodeOutputNames is None:
            return self._draft.stamping({name: numbers})
        return self._write(nodeOutputNames, {name: numbers})

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        """Name the type of a product's partial sums. It is recorded, and has no effect."""
        self._write(nodeOutputName, {_PARTIALS: partialsType}, only=_PRODUCTS)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        """What `setPartialsType` recorded, or "FLOAT"."""
        attribute = attribute_of(self._draft.node_with(nodeOutputName), _PARTIALS)
        return attribute.s.decode() if attribute else "FLOAT"

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        """Limit a node's share of an IPU's memory. It is recorded, and has no effect."""
        if not 0 < availableMemoryProportion <= 1:
            raise popart_exception(
                f"availableMemoryProportion must be in (0,1], not {availableMemoryProportion}."
            )
        self._write(nodeOutputName, {"__available_memory": float(availableMemoryProportion)})

    def setEnableConvDithering(self, nodeOutputName: Outputs, enableConvDithering: bool) -> None:
        """Vary where an IPU would place a convolution. It is recorded, and has no effect."""
        if enableConvDithering not in (0, 1):
            raise popart_exception("enableConvDithering must be a bool value")
        attributes = {"__enable_conv_dithering": int(enableConvDithering)}
        self._write(nodeOutputName, attributes, only=("Conv", "ConvTranspose"))

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Ask for a MatMul in `factor` parts. The factor is checked, but nothing is split."""
        if mode not in _SERIAL_MODES:
            raise popart_exception(
                f"Unsupported mat mul serialization mode '{mode}'. Supported modes are "
                f"{', '.join(map(repr, _SERIAL_MODES[:-1]))} or {_SERIAL_MODES[-1]!r}"
            )
        attributes = {SERIAL_MODE: mode, SERIAL_FACTOR: factor}
        attributes["__serialize_matmul_precision"] = int(keep_precision)
        self._write(nodeOutputName, attributes, only=("MatMul",))

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Sequence[str]) -> None:
        """Exempt a node from some patterns. It is recorded, and has no effect."""
        for name in patternNames:
            if name not in LOWEST_LEVEL:
                raise popart_exception(
                    f"Invalid pattern name '{name}'. See Patterns for the names."
                )
        self._write(nodeOutputName, {"__exclude_patterns": patternNames})

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Rank a node's in-place variants. It is recorded, and has no effect."""
        priorities = list(map(float, prefs.values()))
        self._write(
            nodeOutputName,
            {"__inplace_op_names": list(prefs), "__inplace_op_priorities": priorities},
        )

    def _annotate(self, name: str, outputs: Any, value: Any) -> Scope | None:
        if isinstance(outputs, str | Iterable):
            self._write(outputs, {name: int(value or 0)})
            return None
        return self._draft.stamping({name: int((value if outputs is None else outputs) or 0)})

    def _has(self, name: str, outputs: Outputs | None) -> bool:
        return (
            name in self._draft.stamps if outputs is None else self.nodeHasAttribute(name, outputs)
        )

    def _get(self, name: str, outputs: Outputs | None, what: str) -> int:
        if outputs is not None:
            return self.getInt64NodeAttribute(name, outputs)
        if name not in self._draft.stamps:
            raise popart_exception(f"{what} not set in current scope.")
        return int(self._draft.stamps[name])

    def _read(self, name: str, outputs: Outputs, kind: str, in_words: str) -> AttributeProto:
        attribute = attribute_of(self._draft.node_with(outputs), name)
        if attribute is None:
            raise popart_exception(f"Node does not have an attribute {name}.")
        if attribute.type != AttributeProto.AttributeType.Value(kind):
            raise popart_exception(f"Attribute {name} is not {in_words}.")
        return attribute

    def _write(
        self, outputs: Outputs, attributes: Mapping[str, Any], only: Sequence[str] = ()
    ) -> None:
        node = self._draft.node_with(outputs)
        if only and node.op_type not in only:
            raise popart_exception(f"This setting is for {' or '.join(only)}, not {node.op_type}.")
        for name, value in attributes.items():
            (attribute_of(node, name) or node.attribute.add()).CopyFrom(make_attribute(name, value))
