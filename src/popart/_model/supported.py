"""Which ops a model may use."""

from dataclasses import dataclass

import torch
from onnx import defs

from abele.onnx import ONNX, supported_ops
from abele.onnx.functions import has_body
from popart.enums import DataType


@dataclass(frozen=True, order=True)
class OperatorIdentifier:
    """One version of an op."""

    domain: str
    type: str
    version: int


@dataclass(frozen=True)
class Operand:
    """An op's input or output, with the types that the standard allows it, if it has a schema."""

    name: str
    supportedTensors: tuple[DataType, ...] = ()


@dataclass(frozen=True)
class Attribute:
    """An op's attribute. The op itself checks the value."""

    supportedValuesRegex: str = ".*"


@dataclass(frozen=True)
class OpDefinition:
    """What an op takes and gives."""

    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Attribute]


def getSupportedOperationsDefinition(
    includeInternal: bool = False,
) -> dict[OperatorIdentifier, OpDefinition]:
    """Every version of every op that can run. The internal ones are the engine's own operators."""
    ops = supported_ops()
    definitions = {
        OperatorIdentifier(op.domain, op.name, op.since): OpDefinition(
            list(map(Operand, op.inputs)), [], dict.fromkeys(op.attributes, Attribute())
        )
        for op in ops
        if op.domain != ONNX
    }
    first = {op.name: op.since for op in reversed(ops) if op.domain == ONNX}
    for schema in defs.get_all_schemas_with_history():
        is_written = first.get(schema.name, schema.since_version + 1) <= schema.since_version
        if not schema.domain and (is_written or has_body(schema, schema.since_version)):
            definitions[OperatorIdentifier(ONNX, schema.name, schema.since_version)] = OpDefinition(
                list(map(_operand, schema.inputs)),
                list(map(_operand, schema.outputs)),
                dict.fromkeys(sorted(schema.attributes), Attribute()),
            )
    for name in torch.ops.abele if includeInternal else ():
        definitions[OperatorIdentifier("abele", name, 1)] = OpDefinition([], [], {})
    return definitions


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The keys of `getSupportedOperationsDefinition`."""
    return sorted(getSupportedOperationsDefinition(includeInternal))


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    """The standard ops of an opset that cannot run."""
    names = {each.name for each in defs.get_all_schemas() if not each.domain}
    schemas = [
        defs.get_schema(name, opsetVersion) for name in names if defs.has(name, opsetVersion)
    ]
    standard = {OperatorIdentifier(ONNX, each.name, each.since_version) for each in schemas}
    return sorted(standard.difference(getSupportedOperations()))


def _operand(parameter: defs.OpSchema.FormalParameter) -> Operand:
    allowed = [kind for kind in DataType if f"tensor({kind.name.lower()})" in parameter.types]
    return Operand(parameter.name, tuple(kind for kind in allowed if kind != DataType.STRING))
