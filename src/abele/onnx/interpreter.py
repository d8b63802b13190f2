"""An ONNX model as a torch function."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto, NodeProto, ValueInfoProto, defs
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Call, Context, Mode, Variable
from abele.onnx.graph import LAST_POPART_OPSET, Graph, Node, Reader, opset_versions
from abele.onnx.registry import ONNX
from abele.onnx.tensors import TensorType
from abele.onnx.uncompiled import check_computed
from abele.ops import guard

Hook = Callable[[str, Tensor], Tensor]
Around = Callable[[NodeProto], AbstractContextManager[Any]]

_NARROW = {torch.int64: torch.int32, torch.uint64: torch.uint32}
_INFERENCE = Mode()


class Interpreter:
    """Runs a model's nodes as torch ops: eagerly, or while the engine captures them.

    Attributes:
        inputs: The declared type of each input that is not an initializer.
        outputs: The names of the graph's outputs.
        initializers: The values in the file.
        static: The initializers that decide shapes, and so must stay constant.
        updated: The initializers that `run` may overwrite: running statistics, for example.
        names: Every tensor of the main graph.
        legacy: Whether the opset is one of PopART's, whose results have 32-bit integers.
        is_random: Whether any op may draw random numbers.
    """

    def __init__(self, model: ModelProto, folder: Path | None = None) -> None:
        """Read `model`, whose external data is in `folder`, and check that its ops are known."""
        opsets = opset_versions(model.opset_import)
        if opsets.get(ONNX, 0) > defs.onnx_opset_version():
            raise ModelError(
                f"The model uses opset {opsets[ONNX]}, but the installed onnx package stops at "
                f"{defs.onnx_opset_version()}. Upgrade onnx, or export for an older opset."
            )
        local = {(each.domain, each.name, each.overload): each for each in model.functions}
        reader = Reader(opsets, local, folder)
        graph = self._graph = reader.graph(model.graph)
        reader.check_supported()
        if graph.free:
            raise ModelError(
                f"The model uses tensors before anything defines them: {sorted(graph.free)}."
            )
        streamed = [each for each in model.graph.input if each.name not in graph.initializers]
        self.inputs = {each.name: _declared_type(each) for each in streamed}
        self.outputs = graph.outputs
        self.initializers = graph.initializers
        self.static = _static_initializers(graph)
        self.updated = frozenset(graph.stored.intersection(graph.initializers))
        self.names = frozenset([*graph.inputs, *graph.initializers, *graph.producers])
        self.legacy = reader.legacy
        self.is_random = any(node.op and node.op.is_random for node in graph.walk())

    def narrow(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that users see for a tensor of `dtype`."""
        return _NARROW.get(dtype, dtype) if self.legacy else dtype

    def needed(self, wanted: Collection[str] | None) -> set[str]:
        """The tensors that remain after pruning to `wanted` and to side effects."""
        names = set(self.names if wanted is None else wanted)
        for node in self._nodes(wanted):
            names.update(node.reads, node.proto.output)
        return names - {""}

    def run(
        self,
        tensors: Mapping[str, Tensor],
        wanted: Collection[str] | None = None,
        mode: Mode = _INFERENCE,
        hook: Hook | None = None,
        around: Around | None = None,
    ) -> dict[str, Tensor]:
        """Compute `wanted` (by default everything), and return every tensor on the way to it.

        Args:
            tensors: The inputs, and any initializers whose values replace those in the file.
                Those among `updated` are overwritten in place.
            wanted: The tensors to compute. These are narrowed; the others are left as computed.
            mode: Whether this is training, and other choices that the model leaves open.
            hook: Sees each tensor of the main graph. Later nodes use what it returns.
            around: Gives a context manager to hold while a node of the main graph runs.
        """
        context = Context(mode, sizes=self._sizes(tensors))
        values = self._evaluate(tensors, wanted, context, hook, around)
        with torch.no_grad():
            for name, variable in context.variables.items():
                if variable.latest is not variable.original and name in tensors:
                    tensors[name].copy_(variable.latest)
        for name in list(values) if wanted is None else wanted:
            values[name] = self._narrowed(name, values[name])
        return values

    def _sizes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """The size of each dimension that the inputs name, unless they disagree about it."""
        found: defaultdict[str, set[int]] = defaultdict(set)
        for name in self.inputs.keys() & tensors.keys():
            for symbol, size in zip(
                self.inputs[name].shape or (), tensors[name].shape, strict=False
            ):
                if isinstance(symbol, str) and symbol != "?":
                    found[symbol].add(size)
        return {symbol: sizes.pop() for symbol, sizes in found.items() if len(sizes) == 1}

    def _nodes(self, wanted: Collection[str] | None) -> list[Node]:
        if wanted is None:
            return self._graph.nodes
        if unknown := set(wanted) - self.names:
            raise ModelError(f"The model has no tensors named {sorted(unknown)}.")
        return self._graph.pruned(wanted)

    def _evaluate(
        self,
        tensors: Mapping[str, Tensor],
        wanted: Collection[str] | None,
        context: Context,
        hook: Hook | None,
        around: Around | None,
    ) -> dict[str, Tensor]:
        values: dict[str, Any] = {}

        def define(name: str, value: Any) -> None:
            values[name] = hook(name, value) if hook and isinstance(value, Tensor) else value

        needed, given = self.needed(wanted), {**self.initializers, **tensors}
        for name in filter(needed.__contains__, [*self.inputs, *self.initializers]):
            if name not in given:
                raise ModelError(f"The input '{name}' is needed, but was not given.")
            # The backward pass may want the value from before an update.
            define(name, given[name].clone() if name in self.updated else given[name])
            context.sources[id(values[name])] = given[name]
            if name in self.updated:
                context.variables[name] = Variable(values[name], values[name])
        for node in self._nodes(wanted):
            with around(node.proto) if around else nullcontext():
                for name, value in (
                    Call(node, self._graph, values, context).results_or_deferred().items()
                ):
                    define(name, value)
        check_computed(values, wanted or ())
        others = [name for name, value in values.items() if not isinstance(value, Tensor)]
        if refused := sorted(set(others).intersection(wanted or ())):
            raise ModelError(f"Only tensors can be results, and {refused} are not tensors.")
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _narrowed(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self.narrow(tensor.dtype)
        if dtype == tensor.dtype:
            return tensor
        narrow = tensor.to(dtype)
        message = (
            f"Tensor '{name}' holds an integer that does not fit in 32 bits. "
            f"Models of opset {LAST_POPART_OPSET + 1} and later keep 64."
        )
        return guard(narrow, narrow.long() == tensor.long(), message)


def _static_initializers(graph: Graph) -> frozenset[str]:
    names = graph.static.intersection(graph.initializers)
    if graph.has_static_inputs:
        # A weight before a NonZero decides a shape, but that is not static in any case.
        needed = graph.static_beside(graph.inputs)
        names = {
            id for id in names if id in needed or not graph.initializers[id].is_floating_point()
        }
    return frozenset(names)


def _declared_type(proto: ValueInfoProto) -> TensorType:
    declared = TensorType.from_proto(proto.type)
    if declared is None:
        raise ModelError(f"The input '{proto.name}' is not a tensor of a supported element type.")
    return declared
