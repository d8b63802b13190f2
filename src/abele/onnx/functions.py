"""ONNX functions: a model's own, and those that define standard ops in terms of others."""

from collections.abc import Mapping, Sequence
from functools import cache

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs
from onnx.defs import OpSchema

from abele.onnx.registry import ONNX


@cache
def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    """The standard's definition of an op, as of `opset`."""
    try:
        return defs.get_schema(name, opset, "" if domain == ONNX else domain)
    except defs.SchemaError:
        return None


def has_body(schema: OpSchema, opset: int) -> bool:
    """Whether the standard defines the op as a function of others."""
    return any(version <= opset for version in _fixed_versions(schema) + _typed_versions(schema))


def standard_body(
    schema: OpSchema, opset: int, node: NodeProto, types: Sequence[TypeProto]
) -> FunctionProto:
    """The standard's function for `node`, whose inputs have `types`."""
    version = max(v for v in _fixed_versions(schema) + _typed_versions(schema) if v <= opset)
    if version in _typed_versions(schema):
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    if not data:
        raise ValueError("has inputs or attributes that the standard does not allow")
    function = FunctionProto.FromString(data)
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def size_inputs(schema: OpSchema) -> list[int]:
    """The positions of the inputs that decide the shape of a standard function's result."""
    inputs = enumerate(schema.inputs)
    return [position for position, each in inputs if each.name in ("size", "shape", "count")]


def instantiate(function: FunctionProto, caller: NodeProto) -> list[NodeProto]:
    """The nodes of `function`, with each reference to an attribute replaced by its value."""
    values = {each.name: each for each in [*function.attribute_proto, *caller.attribute]}
    nodes = [NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for node in nodes:
        _substitute(node, values)
    return nodes


def _substitute(node: NodeProto, values: Mapping[str, AttributeProto]) -> None:
    for position in reversed(range(len(node.attribute))):
        attribute = node.attribute[position]
        name, reference = attribute.name, attribute.ref_attr_name
        if not reference:
            for inner in attribute.g.node:
                _substitute(inner, values)
        elif reference in values:
            attribute.CopyFrom(values[reference])
            attribute.name = name
        else:
            del node.attribute[position]


def _fixed_versions(schema: OpSchema) -> list[int]:
    return list(schema.function_opset_versions)  # type: ignore[attr-defined]


def _typed_versions(schema: OpSchema) -> list[int]:
    return list(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
