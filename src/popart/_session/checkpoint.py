"""Writes a session's weights into its model, and that to a file."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF

from abele.onnx import (
    ONNX,
    TensorType,
    is_borrowed,
    onnx_dtype,
    read_tensor,
    to_numpy,
    write_tensor,
)
from popart._compile.network import Network
from popart._compile.weights import Held
from popart._model import files
from popart._model.transformer import keep_only
from popart.errors import popart_runtime_error

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_ROOM_FOR_WEIGHTS = MAXIMUM_PROTOBUF // 2
"""Typed fields and the graph take room too, so half of the limit is as much as is tried."""


def save(
    network: Network,
    held: Mapping[str, Held],
    types: Mapping[str, TensorType],
    filename: files.FileName,
    outputs: Sequence[str] | None,
) -> None:
    """Write the model with the `held` values. With `outputs`, write only what those need.

    In a whole model of PopART's opsets, external tensors are rewritten in their own files, unless
    one is a link into a store. Otherwise the data goes beside the new model.
    """
    files.check_folder(filename)
    locations = set(map(files.location, files.external_tensors(network.model)))
    in_place = network.interpreter.legacy and outputs is None
    in_place = in_place and not any(map(is_borrowed, locations))
    if not in_place:
        _rescue_constants(network.model, files.data_file(filename))
    model = network.model if in_place else files.copy_of(network.model)
    state = {id: each for id, each in held.items() if each.slot is not None}
    _declare(model, state)
    if outputs is not None:
        _prune(model, outputs, network)
    _complete_outputs(model, types, network)
    too_big = sum(map(files.byte_count, model.graph.initializer)) > _ROOM_FOR_WEIGHTS
    if too_big and not files.external_tensors(model):
        model, in_place = files.copy_of(model), False
    data = {}
    for tensor in model.graph.initializer:
        if tensor.name in state and too_big and not in_place:
            files.make_external(tensor, "", files.UNPLACED)
        if not files.is_external(tensor):
            if tensor.name in state:
                _embed(tensor, state[tensor.name], typed=network.interpreter.legacy)
        elif tensor.name in (state if in_place else held):
            data[tensor.name] = to_numpy(held[tensor.name].value).tobytes()
    files.save_model(model, filename, data, in_place)


def move_external_data(model: ModelProto, old: files.FileName, new: files.FileName) -> None:
    """Copy a file of external data, and point the model's tensors at the copy."""
    action = f"The external data in '{old}' was to be copied to '{new}'"
    if Path(new).exists():
        raise popart_runtime_error(f"{action}, but file '{new}' already exists.")
    if not Path(old).is_file():
        raise popart_runtime_error(f"{action}, but file '{old}' does not exist.")
    source = Path(old).resolve()
    tensors = [
        t for t in files.external_tensors(model) if Path(files.location(t)).resolve() == source
    ]
    if not tensors:
        raise popart_runtime_error(
            f"No ONNX model initializers have external location set to '{old}'."
        )
    Path(new).absolute().parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(new) as copy, source.open("rb") as original:
        shutil.copyfileobj(original, copy)
    for tensor in tensors:
        files.relocate(tensor, new)


def _rescue_constants(model: ModelProto, doomed: Path) -> None:
    """Embed the tensors of attributes and subgraphs that lie in a file about to be replaced.

    The session holds no copy of them, and the next save would read them from their old offsets.
    """
    for tensor in islice(files.tensors(model), len(model.graph.initializer), None):
        if files.is_external(tensor) and Path(files.location(tensor)).resolve() == doomed.resolve():
            tensor.CopyFrom(numpy_helper.from_array(to_numpy(read_tensor(tensor)), tensor.name))


def _declare(model: ModelProto, state: Mapping[str, Held]) -> None:
    """Add an initializer for each tensor of optimizer state that has none, beside its weight."""
    existing = {tensor.name: tensor for tensor in model.graph.initializer}
    for id in sorted(state.keys() - existing.keys()):
        value, owner = state[id].value, existing.get(state[id].owner or "")
        tensor = model.graph.initializer.add(
            name=id, data_type=onnx_dtype(value.dtype), dims=value.shape
        )
        if owner is not None and files.is_external(owner):
            files.make_external(tensor, files.location(owner), files.UNPLACED)
        if model.ir_version < _FIRST_IR_WITH_PLAIN_INITIALIZERS:
            model.graph.input.append(files.input_for(tensor))


def _complete_outputs(model: ModelProto, types: Mapping[str, TensorType], network: Network) -> None:
    """Give a type to each output that lacks one. Its sizes are open if those of any input are."""
    is_static = all(each.is_static for each in network.interpreter.inputs.values())
    for output in model.graph.output:
        if not output.type.tensor_type.HasField("shape") and output.name in types:
            dtype, shape = types[output.name]
            sizes = shape if is_static else ("?",) * len(shape or ())
            output.type.CopyFrom(TensorType(dtype, sizes).to_proto())


def _embed(tensor: TensorProto, held: Held, typed: bool) -> None:
    array = to_numpy(held.value)
    if typed and not tensor.HasField("raw_data"):
        tensor.CopyFrom(write_tensor(tensor.name, array))
    else:
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _prune(model: ModelProto, outputs: Sequence[str], network: Network) -> None:
    graph = model.graph
    needed = network.interpreter.needed(outputs)
    if unused := sorted(set(outputs) - network.needed):
        raise popart_runtime_error(f"The session does not compute {unused}. Anchor them first.")
    for position in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[position].output):
            del graph.node[position]
    for values in (graph.input, graph.initializer, graph.value_info):
        keep_only(values, needed)
    if model.ir_version >= _FIRST_IR_WITH_PLAIN_INITIALIZERS:
        keep_only(graph.input, needed - {tensor.name for tensor in graph.initializer})
    declared = {each.name: each.SerializeToString() for each in (*graph.value_info, *graph.output)}
    del graph.output[:]
    for id in outputs:
        graph.output.append(
            ValueInfoProto.FromString(declared[id]) if id in declared else ValueInfoProto(name=id)
        )
    domains = {node.domain for each in files.graphs(graph) for node in each.node} | {"", ONNX}
    if not model.functions:
        imports = [
            (each.domain, each.version) for each in model.opset_import if each.domain in domains
        ]
        del model.opset_import[:]
        for domain, version in imports:
            model.opset_import.add(domain=domain, version=version)
