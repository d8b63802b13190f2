"""The file that holds an exported model: named sections of bytes, each with a checksum.

A file is a preamble (magic, version, length and SHA-256 of the header), a JSON header, and the
sections end to end. Reading one runs no code.
"""

import hashlib
import json
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from abele.base.atomic import replacing
from abele.errors import AbeleError

VERSION = 1
MOST_HEADER_BYTES = 1 << 20
MOST_BYTES = 64 << 30

_MAGIC = b"\x89ABELE\r\n"
_PREAMBLE = struct.Struct("<8sII32s")
_BLOCK = 1 << 20
_GRAPHCORE_WORDS = re.compile(rb"popef|poplar|popart|poptorch", re.IGNORECASE)

FileName = str | os.PathLike[str]


class ContainerError(AbeleError):
    """An exported file cannot be written or read."""


class VersionError(ContainerError):
    """An exported file is in a format that only a newer Abele reads."""


class Container(NamedTuple):
    kind: str
    """What wrote it, such as "poptorch"."""
    metadata: Mapping[str, Any]
    """Anything small that JSON can hold."""
    sections: Mapping[str, bytes]


class _Entry(NamedTuple):
    name: str
    size: int
    sha256: str


def write(filename: FileName, container: Container) -> None:
    """Save `container`, making any missing folders. On failure, an older file is left as it was."""
    entries = [
        _Entry(name, len(data), hashlib.sha256(data).hexdigest())._asdict()
        for name, data in container.sections.items()
    ]
    fields = {"kind": container.kind, "metadata": dict(container.metadata), "sections": entries}
    header = json.dumps(fields).encode()
    preamble = _PREAMBLE.pack(_MAGIC, VERSION, len(header), hashlib.sha256(header).digest())
    parts = [preamble, header, *container.sections.values()]
    if len(header) > MOST_HEADER_BYTES or sum(map(len, parts)) > MOST_BYTES:
        raise ContainerError(f"Cannot write '{filename}': {_limits()}")
    try:
        Path(filename).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(filename)) as file:
            file.writelines(parts)
    except OSError as error:
        raise ContainerError(f"Cannot write '{filename}': {error.strerror or error}.") from error


def read(filename: FileName, kind: str) -> Container:
    """Load a file of this `kind`. Every checksum is verified before any section is kept."""
    try:
        if Path(filename).exists() and not Path(filename).is_file():
            raise ContainerError("it is not a regular file.")
        with open(filename, "rb") as file:
            return _read(file, kind)
    except OSError as error:
        raise ContainerError(f"Cannot read '{filename}': {error.strerror or error}.") from error
    except ContainerError as error:
        raise type(error)(f"Cannot read '{filename}': {error}") from None


def _read(file: BinaryIO, kind: str) -> Container:
    found, metadata, entries = _parsed(_header(file))
    if found != kind:
        raise ContainerError(f"it was exported by {found}, so {kind} cannot load it.")
    start, size = file.tell(), os.fstat(file.fileno()).st_size
    expected = start + sum(entry.size for entry in entries)
    if size != expected:
        raise _damaged(f"it has {size} bytes instead of {expected}")
    if size > MOST_BYTES:
        raise ContainerError(_limits())
    for entry in entries:
        digest = hashlib.sha256()
        for offset in range(0, entry.size, _BLOCK):
            digest.update(file.read(min(_BLOCK, entry.size - offset)))
        if digest.hexdigest() != entry.sha256:
            raise _damaged(f"the checksum of its section {entry.name!r} is wrong")
    file.seek(start)
    return Container(kind, metadata, {entry.name: file.read(entry.size) for entry in entries})


def _header(file: BinaryIO) -> bytes:
    preamble = file.read(_PREAMBLE.size)
    if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
        raise _foreign(preamble + file.read(_BLOCK))
    if len(preamble) < _PREAMBLE.size:
        raise _damaged(f"it has only {len(preamble)} bytes")
    _, version, length, digest = _PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise VersionError(
            f"its format has the version {version}, and this Abele reads up to {VERSION}. "
            "Upgrade Abele, or export the model again."
        )
    header = file.read(min(length, MOST_HEADER_BYTES))
    if version < 1 or len(header) != length or hashlib.sha256(header).digest() != digest:
        raise _damaged("the checksum of its header is wrong")
    return header


def _parsed(header: bytes) -> tuple[str, dict[str, Any], list[_Entry]]:
    try:
        fields = json.loads(header)
        entries = [_Entry(*map(item.get, _Entry._fields)) for item in fields["sections"]]
        well_typed = all(tuple(map(type, entry)) == (str, int, str) for entry in entries)
        if well_typed and all(entry.size >= 0 for entry in entries):
            return str(fields["kind"]), dict(fields["metadata"]), entries
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise _damaged("its header is malformed")


def _foreign(beginning: bytes) -> ContainerError:
    if beginning.startswith(b"PK"):
        return ContainerError("it is a zip archive, such as torch.save makes. Try torch.load.")
    if _GRAPHCORE_WORDS.search(beginning):
        return ContainerError(
            "it looks like a Poplar executable (PopEF) from Graphcore's SDK. That holds code for "
            "IPUs, which Abele cannot run. Export the model again from its source, with Abele."
        )
    return ContainerError(
        "it is not a file that Abele exported. If it is a Poplar executable (PopEF) from "
        "Graphcore's SDK, it holds code for IPUs: export the model again, with Abele."
    )


def _damaged(reason: str) -> ContainerError:
    return ContainerError(f"the file is damaged: {reason}. Copy or export it again.")


def _limits() -> str:
    return (
        f"an exported file holds at most {MOST_BYTES >> 30} GiB, and {MOST_HEADER_BYTES >> 20} MiB "
        "of metadata. Save the weights separately."
    )
