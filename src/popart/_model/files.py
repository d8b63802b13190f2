"""Model files and their external data. Every file is replaced whole, or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import BinaryIO

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
)

from abele.base import atomic
from abele.onnx import (
    external_path,
    external_path_of,
    load_model,
    model_folder,
    read_tensor,
    to_numpy,
)
from popart.errors import popart_exception, translated
from popart.tensorinfo import numpy_type

FileName = str | os.PathLike[str]
Source = bytes | FileName | ModelProto
_NewFile = Callable[[Path], BinaryIO]


@translated()
def read_model(source: Source) -> ModelProto:
    """A copy of a model. If it was a file, its external locations are checked and made absolute."""
    if isinstance(source, ModelProto):
        return copy_of(source)
    model, folder = load_model(source), model_folder(source)
    if folder is not None:
        for tensor in external_tensors(model):
            relocate(tensor, external_path_of(location(tensor), source))
    return model


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def check_model(model: ModelProto) -> None:
    """Run ONNX's checker on everything but the weights, which are checked as they are read."""
    graph = model.graph
    inputs = {each.name: input_for(each) for each in graph.initializer}
    inputs |= {each.name: each for each in graph.input}
    outline = ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=GraphProto(
            name=graph.name,
            node=graph.node,
            input=inputs.values(),
            output=graph.output,
            sparse_initializer=graph.sparse_initializer,
        ),
    )
    for tensor in external_tensors(outline):
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
    try:
        checker.check_model(outline)
    except checker.ValidationError as error:
        raise popart_exception(f"The model is not valid ONNX: {error}") from error


def input_for(tensor: TensorProto) -> ValueInfoProto:
    """The graph input that goes with an initializer."""
    return helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and every subgraph in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def attributes(model: ModelProto) -> Iterator[AttributeProto]:
    """Every attribute of a node, in subgraphs and functions too, and every function's default."""

    def nested(found: Iterable[AttributeProto]) -> Iterator[AttributeProto]:
        for attribute in found:
            yield attribute
            for graph in (attribute.g, *attribute.graphs):
                yield from nested(each for node in graph.node for each in node.attribute)

    owners: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    yield from nested(each for owner in owners for node in owner.node for each in node.attribute)
    yield from nested(each for function in model.functions for each in function.attribute_proto)


def tensors(model: ModelProto, *, sparse_indices: bool = True) -> Iterator[TensorProto]:
    """Every tensor that the model holds, starting with the initializers of its main graph."""
    yield from model.graph.initializer
    sparse = list(model.graph.sparse_initializer)
    for attribute in attributes(model):
        yield from [attribute.t] * attribute.HasField("t")
        yield from attribute.tensors
        sparse += [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
        sparse += attribute.sparse_tensors
        for graph in (attribute.g, *attribute.graphs):
            yield from graph.initializer
            sparse += graph.sparse_initializer
    yield from (each.values for each in sparse)
    yield from (each.indices for each in sparse if sparse_indices)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return list(filter(is_external, tensors(model)))


def location(tensor: TensorProto) -> str:
    """The name of an external tensor's file."""
    return _entries(tensor).get("location", "")


def relocate(tensor: TensorProto, file: FileName) -> None:
    """Point an external tensor at the same offset in another file."""
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = os.fspath(file)


def byte_count(tensor: TensorProto) -> int:
    return prod(tensor.dims) * numpy_type(tensor.data_type).itemsize


@translated()
def data_of(tensor: TensorProto) -> bytes:
    """A tensor's elements, wherever and however they are stored."""
    return to_numpy(read_tensor(tensor)).tobytes()


def make_external(tensor: TensorProto, file: FileName, offset: int) -> None:
    """Drop a tensor's own data, and point it into `file`."""
    entries = {"location": os.fspath(file), "offset": offset, "length": byte_count(tensor)}
    tensor.CopyFrom(
        TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=list(tensor.dims),
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(value)} for key, value in entries.items()],
        )
    )


@contextmanager
def replacing(filename: FileName, *, keep: bool = False) -> Iterator[BinaryIO]:
    """A file that replaces `filename` once it is complete. With `keep`, it starts as a copy."""
    with _saving(filename) as new_file:
        yield _copy(Path(filename), new_file) if keep else new_file(Path(filename))


@contextmanager
def _saving(filename: FileName) -> Iterator[_NewFile]:
    """Makes `filename` and the files that go with it, which replace the old ones together."""
    check_folder(filename)
    try:
        with atomic.replacing_together() as new_file:
            yield new_file
    except OSError as error:
        raise popart_exception(f"Cannot write '{filename}': {error.strerror or error}.") from error


def _copy(path: Path, new_file: _NewFile) -> BinaryIO:
    file = new_file(path)
    with path.open("rb") as old:
        shutil.copyfileobj(old, file)
    return file


def check_folder(filename: FileName) -> None:
    if not Path(filename).absolute().parent.is_dir():
        raise popart_exception(f"Cannot write '{filename}': its parent directory does not exist.")


@translated()
def save_externally(model: ModelProto, ids: Iterable[str], filename: FileName) -> None:
    """Move the data of some initializers into one file."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    ids = list(dict.fromkeys(ids))
    for id in ids:
        if id not in initializers:
            raise popart_exception(f"Tensor '{id}' is not an initializer, so it cannot be moved.")
        if is_external(initializers[id]):
            raise popart_exception(f"Tensor '{id}' already has an external data_location.")
    path = Path(filename).resolve()
    in_use = any(Path(location(each)).resolve() == path for each in external_tensors(model))
    offsets = []
    with replacing(filename, keep=in_use) as file:
        for id in ids:
            offsets.append(file.tell())
            file.write(data_of(initializers[id]))
    for id, offset in zip(ids, offsets, strict=True):
        make_external(initializers[id], filename, offset)


def _rewrite_external(model: ModelProto, data: Mapping[str, bytes], new_file: _NewFile) -> None:
    """Store new `data` for external initializers in their files. UNPLACED ones are appended."""
    by_file: dict[Path, list[TensorProto]] = {}
    for tensor in model.graph.initializer:
        if tensor.name in data:
            by_file.setdefault(external_path(location(tensor), None), []).append(tensor)
    for path, members in by_file.items():
        file = _copy(path, new_file)
        for tensor in members:
            offset = int(_entries(tensor).get("offset", 0))
            if offset == UNPLACED:
                offset = file.seek(0, os.SEEK_END)
                make_external(tensor, location(tensor), offset)
            file.seek(offset)
            file.write(data[tensor.name])


UNPLACED = -1
"""The offset of an external tensor that has no room in its file yet."""


@translated()
def save_model(
    model: ModelProto, filename: FileName, data: Mapping[str, bytes] = {}, in_place: bool = False
) -> None:
    """Write a model that any ONNX reader can load from where it is.

    External data in the same folder is referred to by a relative location. If any is elsewhere, or
    has new `data` that is not stored `in_place`, all of it is written to `filename` + ".data".
    """
    path = Path(filename).absolute()
    with _saving(path) as new_file:
        if in_place:
            _rewrite_external(model, data, new_file)
        if external_tensors(model):
            model = copy_of(model)
        externals, folder = external_tensors(model), path.parent.resolve()
        moves = bool(data) and not in_place
        sources = [] if moves else [external_path(location(each), None) for each in externals]
        if moves or not all(source.is_relative_to(folder) for source in sources):
            name = data_file(path).name
            _gather(externals, new_file(folder / name), name, data)
        else:
            for tensor, source in zip(externals, sources, strict=True):
                relocate(tensor, source.relative_to(folder).as_posix())
        new_file(path).write(model.SerializeToString())


def data_file(filename: FileName) -> Path:
    """Where `save_model` gathers a model's external data."""
    return Path(f"{os.fspath(filename)}.data")


def _gather(
    externals: Iterable[TensorProto], file: BinaryIO, name: str, data: Mapping[str, bytes]
) -> None:
    for tensor in externals:
        offset = file.tell()
        file.write(data[tensor.name] if tensor.name in data else data_of(tensor))
        make_external(tensor, name, offset)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
