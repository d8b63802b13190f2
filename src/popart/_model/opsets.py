"""`builder.aiOnnx`: a method for each standard op, made from ONNX's own schemas."""

import operator
from collections.abc import Callable, Iterable
from functools import cache
from inspect import Parameter, Signature
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, defs, helper

from abele.onnx import LAST_POPART_OPSET, ONNX, write_tensor
from popart._model.checks import check_counts, check_op, check_shape
from popart._model.draft import Draft
from popart.debug import Debug, DebugContext
from popart.errors import popart_exception, translated
from popart.tensorinfo import onnx_code

_KEYWORDS = ("And", "Or", "Not", "Xor", "If")
_UNLISTED = ("consumed_inputs",)


def tensor_ids(args: Any) -> list[str]:
    """`args` as a list of ids."""
    if isinstance(args, Iterable) and not isinstance(args, str):
        ids = list(args)
        if all(isinstance(id, str) for id in ids):
            return ids
    raise TypeError(f"inputs must be a list of tensor ids, not {args!r}")


def subgraph(builder: Any) -> GraphProto:
    """The graph of a subgraph builder, as it stands."""
    draft = getattr(builder, "_draft", None)
    if not isinstance(draft, Draft):
        raise TypeError(f"a subgraph must be a Builder from createSubgraphBuilder, not {builder!r}")
    return draft.graph


def integer(value: Any) -> int:
    is_whole = isinstance(value, float | np.floating | np.bool_) and int(value) == value
    return int(value) if is_whole else operator.index(value)


def real(value: Any) -> float:
    if not isinstance(value, Real | np.ndarray):
        raise TypeError(f"{value!r} is not a number")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value


@translated()
def _tensor(value: Any) -> TensorProto:
    return write_tensor("", np.asarray(value))


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {
    AttributeProto.INT: integer,
    AttributeProto.FLOAT: real,
    AttributeProto.STRING: _text,
    AttributeProto.TENSOR: _tensor,
    AttributeProto.GRAPH: subgraph,
    AttributeProto.INTS: lambda values: list(map(integer, values)),
    AttributeProto.FLOATS: lambda values: list(map(real, values)),
    AttributeProto.STRINGS: tensor_ids,
}


@cache
def _op_types() -> dict[str, str]:
    """The type of op that each method adds."""
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    return {("logical_" if name in _KEYWORDS else "") + name.lower(): name for name in names}


class _Method:
    """How one version of an op is called."""

    def __init__(self, name: str, opset: int) -> None:
        self.name, self.opset = name, opset
        self.schema = schema = defs.get_schema(_op_types()[name], opset)
        self.attributes: dict[str, Any] = {
            k: v for k, v in schema.attributes.items() if k not in _UNLISTED
        }
        defaults: dict[str, Any] = {"args": Parameter.empty} if schema.max_input else {}
        if schema.min_output != schema.max_output:
            defaults["num_outputs"] = Parameter.empty
        for key in sorted(self.attributes, key=lambda k: (not self.attributes[k].required, k)):
            defaults[key] = Parameter.empty if self.attributes[key].required else None
        defaults["debugContext"] = ""
        if "auto_pad" in defaults:  # Programs that pass attributes by position leave it out.
            defaults["auto_pad"] = defaults.pop("auto_pad")
        self.signature = Signature(
            [Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=v) for k, v in defaults.items()]
        )

    def bound_to(self, draft: Draft) -> Callable[..., Any]:
        def method(*args: Any, **keywords: Any) -> str | list[str]:
            if "name" in keywords:
                keywords["debugContext"] = keywords.pop("name")
            try:
                arguments = self._converted(self.signature.bind(*args, **keywords).arguments)
            except TypeError as error:
                raise TypeError(
                    f"{self.name}(): incompatible function arguments. The following argument types "
                    f"are supported:\n    {self.name}{self.signature}\nIn this call, {error}."
                ) from None
            return self._add(draft, arguments)

        method.__name__, method.__doc__ = self.name, self.schema.doc
        method.__signature__ = self.signature  # type: ignore[attr-defined]
        return method

    def _converted(self, given: dict[str, Any]) -> dict[str, Any]:
        arguments = {
            "args": tensor_ids(given.pop("args", ())),
            "num_outputs": integer(given.pop("num_outputs", self.schema.min_output)),
            "debugContext": given.pop("debugContext", ""),
        }
        if not isinstance(arguments["debugContext"], str | DebugContext):
            raise TypeError("debugContext must be a string or a DebugContext")
        for key, value in given.items():
            attribute = self.attributes[key]
            if key in ("to", "dtype") and not isinstance(value, int | np.integer | None):
                value = onnx_code(value)
            if attribute.required or value is not None:
                value = _CONVERSIONS[int(attribute.type)](value)
            reduces_nothing = key == "axes" and value == [] and self.name.startswith("reduce")
            if attribute.required or reduces_nothing or value not in (None, []):
                arguments[key] = value
        return arguments

    def _add(self, draft: Draft, arguments: dict[str, Any]) -> str | list[str]:
        schema = self.schema
        inputs, count, debug = map(arguments.pop, ("args", "num_outputs", "debugContext"))
        check_counts(schema.name, "inputs", len(inputs), schema.min_input, schema.max_input)
        check_counts(schema.name, "outputs", count, schema.min_output, schema.max_output)
        actual = draft.opsets().get(ONNX, self.opset)
        is_loaded = draft.root.loaded_opset is not None
        if actual != self.opset and (is_loaded or max(actual, self.opset) > LAST_POPART_OPSET):
            self._check_means_the_same(actual, arguments)
        if all(map(draft.knows, inputs[:2])):
            check_op(draft, schema.name, inputs, arguments)
        if not schema.max_input:
            check_shape(arguments.get("shape", ()))
        attributes = [
            helper.make_attribute(key, value, attr_type=self.attributes[key].type.value)
            for key, value in arguments.items()
        ]
        ids = draft.add_node((ONNX, schema.name, self.opset), inputs, attributes, count, debug)
        return ids[0] if schema.max_output == schema.min_output == 1 else ids

    def _check_means_the_same(self, opset: int, attributes: Iterable[str]) -> None:
        """A node is read in its model's opset, though a subgraph or a load may choose another."""
        name = self.schema.name
        if defs.has(name, opset):
            schema = defs.get_schema(name, opset)
            both_old = max(opset, self.opset) <= LAST_POPART_OPSET
            is_alike = both_old and set(attributes) <= schema.attributes.keys()
            if is_alike or schema.since_version == self.schema.since_version:
                return
        raise popart_exception(
            f"{name} of opset {self.opset} cannot join a model of opset {opset}, where it differs. "
            "Use builder.aiOnnx, and load a model without `opsets`."
        )


_method = cache(_Method)


class AiOnnx:
    """The standard ops of one opset, each a lower-case method that returns its results' ids.

    A method takes a list of input ids, the number of outputs if that can vary, the required
    attributes in alphabetical order, the optional ones likewise, and a debug name.
    """

    version: ClassVar[int]

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def constant(
        self, value: Any, is_value_sparse: bool | Debug = False, debugContext: Debug = ""
    ) -> str:
        """A tensor that holds a copy of the array `value`."""
        if isinstance(is_value_sparse, str | DebugContext):
            debugContext = is_value_sparse
        elif is_value_sparse:
            raise popart_exception("A constant is made from a dense array. Omit is_value_sparse.")
        attributes = [helper.make_attribute("value", _tensor(value))]
        op = (ONNX, "Constant", self.version)
        return self._draft.add_node(op, [], attributes, 1, debugContext)[0]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            return _method(name, self.version).bound_to(self._draft)
        except (KeyError, defs.SchemaError):
            raise AttributeError(f"ONNX opset {self.version} has no op {name!r}.") from None

    def __dir__(self) -> list[str]:
        return [name for name, op_type in _op_types().items() if defs.has(op_type, self.version)]

    def __repr__(self) -> str:
        return f"AiOnnx{self.version}"


class AiOnnxOpset6(AiOnnx):
    """The standard ops of opset 6."""

    version = 6


class AiOnnxOpset7(AiOnnx):
    """The standard ops of opset 7."""

    version = 7


class AiOnnxOpset8(AiOnnx):
    """The standard ops of opset 8."""

    version = 8


class AiOnnxOpset9(AiOnnx):
    """The standard ops of opset 9."""

    version = 9


class AiOnnxOpset10(AiOnnx):
    """The standard ops of opset 10."""

    version = 10


class AiOnnxOpset11(AiOnnx):
    """The standard ops of opset 11."""

    version = 11


@cache
def opset_class(version: int) -> type[AiOnnx]:
    """The class for an opset. Those after PopART's last are made on demand."""
    if not 1 <= version <= defs.onnx_opset_version():
        raise popart_exception(
            f"There is no ONNX opset {version}. The installed onnx package knows "
            f"1 to {defs.onnx_opset_version()}."
        )
    name = f"AiOnnxOpset{version}"
    return globals().get(name) or type(name, (AiOnnx,), {"version": version})
