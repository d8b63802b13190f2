"""Read a model, and the data that it keeps in other files."""

import os
from pathlib import Path

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto
from onnx.checker import MAXIMUM_PROTOBUF

from abele.onnx.errors import ModelError

Source = bytes | str | os.PathLike[str] | ModelProto

_LONGEST_PATH = 4096


def load_model(source: Source) -> ModelProto:
    """The model in a file or in serialised bytes. External data stays where it is."""
    if isinstance(source, ModelProto):
        return source
    path = _path(source)
    if path is not None:
        _check_size(path.stat().st_size)
        try:
            return _parse(path.read_bytes(), repr(str(path)))
        except OSError as error:
            raise _unreadable(repr(str(path)), error.strerror or str(error)) from error
    if not isinstance(source, bytes):
        raise _unreadable(repr(os.fspath(source)[:200]), "there is no such file")
    _check_size(len(source))
    return _parse(source, f"of {len(source)} bytes")


def model_folder(source: Source) -> Path | None:
    """The folder that holds the model's external data, or None if the model is not a file."""
    path = _path(source)
    return None if path is None else path.absolute().parent


def external_path(location: str, folder: Path | None) -> Path:
    """The file that an external tensor's `location` names.

    A model file may only refer to files in its own folder. A model built in memory has no folder:
    its locations are absolute, or lie under the working directory.
    """
    root = (folder or Path.cwd()).resolve()
    if "\0" in location:
        raise ModelError(f"Unrecognised file name {location!r} for external tensor data.")
    path = (root / location).resolve()
    if not path.is_relative_to(root) and (folder is not None or not os.path.isabs(location)):
        raise ModelError(
            f"The external data '{location}' is outside the model's folder, {root}. "
            "Move the data into that folder and save the model with a relative location."
        )
    # PopART writes locations relative to the working directory.
    for candidate in (path, Path(location).resolve()):
        if candidate.is_file() and (candidate == path or candidate.is_relative_to(root)):
            return candidate
    raise ModelError(
        f"Unrecognised file name '{location}' for external tensor data: {path} is not a file."
    )


def external_path_of(location: str, model_file: Source) -> Path:
    """As `external_path`, for a model file that may be a link, as in Hugging Face's cache.

    Its data may then be a link too, into the folder that really holds the model: opening the model
    there would reach the same files. The link is returned, for `is_borrowed` to recognise.
    """
    model, folder = _path(model_file), model_folder(model_file)
    if model is not None and folder is not None:
        link = folder / location
        if (
            os.path.isfile(link)
            and is_borrowed(link)
            and link.parent.resolve().is_relative_to(folder.resolve())
            and link.resolve().is_relative_to(model.resolve().parent)
            and not link.resolve().is_relative_to(folder.resolve())
        ):
            return link
    return external_path(location, folder)


def is_borrowed(location: str | Path) -> bool:
    """Whether external data is a link into another folder, whose files must not be rewritten."""
    link = Path(location)
    return link.is_symlink() and not link.resolve().is_relative_to(link.parent.resolve())


def read_external(proto: TensorProto, size: int, folder: Path | None) -> bytes:
    """The `size` bytes of a tensor that is stored outside the model."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    path = external_path(entries.get("location", ""), folder)
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdecimal() and length.isdecimal() and int(length) == size):
        raise ModelError(
            f"Tensor '{proto.name}' takes {size} bytes, but its external data has the offset "
            f"{offset!r} and the length {length!r}."
        )
    if int(offset) + size > path.stat().st_size:
        raise ModelError(
            f"{path} is truncated: tensor '{proto.name}' ends at byte {int(offset) + size}, "
            f"but the file has {path.stat().st_size}. Copy or save it again."
        )
    with path.open("rb") as file:
        file.seek(int(offset))
        return file.read(size)


def _path(source: Source) -> Path | None:
    if isinstance(source, ModelProto) or len(os.fspath(source)) > _LONGEST_PATH:
        return None
    return Path(os.fsdecode(source)) if os.path.isfile(source) else None


def _check_size(size: int) -> None:
    if size > MAXIMUM_PROTOBUF:
        raise ModelError(
            f"The model has {size} bytes, and an ONNX file holds at most {MAXIMUM_PROTOBUF}. "
            "Save it with its weights as external data."
        )


def _parse(data: bytes, origin: str) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise _unreadable(origin, "it is truncated or is not ONNX") from error
    # A file cut between two fields still parses. The opsets are stored after the graph.
    if not model.HasField("graph") or (model.graph.node and not model.opset_import):
        raise _unreadable(origin, "it lacks a graph or an opset, so it may be truncated")
    if not _is_text(model):
        raise _unreadable(origin, "a name in it is not UTF-8, so it is damaged")
    return model


def _is_text(message: Message) -> bool:
    """Whether every name is a `str`. Protobuf gives `bytes` for one that it cannot decode."""
    if isinstance(message, TensorProto):  # Listing its fields would copy its data.
        return isinstance(message.name, str) and all(map(_is_text, message.external_data))
    for field, found in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            items = [found] if isinstance(found, str | bytes | Message) else found
            if not all(_is_text(x) if field.message_type else isinstance(x, str) for x in items):
                return False
    return True


def _unreadable(origin: str, reason: str) -> ModelError:
    return ModelError(
        f"Failed to load a ModelProto from the string {origin}: {reason}. Check that it is either "
        "a valid path to an existing onnx model file, or is a valid onnx ModelProto string."
    )
