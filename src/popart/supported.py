"""Which ops a model may use."""

from dataclasses import dataclass

from onnx import defs

from abele.onnx import supported_ops
from abele.onnx.functions import has_body
from popart.draft import ONNX


@dataclass(frozen=True, order=True)
class OperatorIdentifier:
    """One version of an op."""

    domain: str
    type: str
    version: int


@dataclass(frozen=True)
class OpDefinition:
    """The names of what an op takes and gives."""

    inputs: list[str]
    outputs: list[str]
    attributes: list[str]


def getSupportedOperationsDefinition(
    includeInternal: bool = False,
) -> dict[OperatorIdentifier, OpDefinition]:
    """Every version of every op that can run. There are no internal ops to include."""
    ops = supported_ops()
    definitions = {
        OperatorIdentifier(op.domain, op.name, op.since): OpDefinition(op.inputs, [], op.attributes)
        for op in ops
        if op.domain != ONNX
    }
    first = {op.name: op.since for op in reversed(ops) if op.domain == ONNX}
    for schema in defs.get_all_schemas_with_history():
        is_written = first.get(schema.name, schema.since_version + 1) <= schema.since_version
        if not schema.domain and (is_written or has_body(schema, schema.since_version)):
            definitions[OperatorIdentifier(ONNX, schema.name, schema.since_version)] = OpDefinition(
                [each.name for each in schema.inputs],
                [each.name for each in schema.outputs],
                sorted(schema.attributes),
            )
    return definitions


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """The keys of `getSupportedOperationsDefinition`."""
    return sorted(getSupportedOperationsDefinition())


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    """The standard ops of an opset that cannot run."""
    names = {each.name for each in defs.get_all_schemas() if not each.domain}
    schemas = [
        defs.get_schema(name, opsetVersion) for name in names if defs.has(name, opsetVersion)
    ]
    standard = {OperatorIdentifier(ONNX, each.name, each.since_version) for each in schemas}
    return sorted(standard.difference(getSupportedOperations()))
