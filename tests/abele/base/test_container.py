"""The file format of exports: what it keeps, and how it refuses what is not one."""

import errno
import hashlib
import json
import os
import random
import struct

import pytest

from abele.base import container
from abele.base.container import Container, ContainerError, VersionError

SAMPLE = Container("kind", {"name": "é", "sizes": [1, 2]}, {"a": b"12345", "empty": b"", "b": b"6"})


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "new földer" / "a file"
    container.write(path, SAMPLE)
    return path


def with_header(header, version=1):
    digest = hashlib.sha256(header).digest()
    return b"\x89ABELE\r\n" + struct.pack("<II", version, len(header)) + digest + header


def test_a_file_reads_back(path):
    assert container.read(path, "kind") == SAMPLE
    assert list(path.parent.iterdir()) == [path]


def test_every_changed_byte_and_every_length_is_noticed(path):
    good, rng = path.read_bytes(), random.Random(0)
    changed = [
        good[:i] + bytes([good[i] ^ rng.randrange(1, 256)]) + good[i + 1 :]
        for i in range(len(good))
    ]
    for bad in [*changed, *(good[:i] for i in range(len(good))), good + b"\0"]:
        path.write_bytes(bad)
        with pytest.raises(ContainerError, match=r"Cannot read '.*a file'"):
            container.read(path, "kind")


@pytest.mark.parametrize(
    "header",
    [b"", b"\xff", b"[]", b"[" * 100_000, b'{"kind": "kind", "metadata": {}}']
    + [
        json.dumps({"kind": "kind", "metadata": {}, "sections": [entry]}).encode()
        for entry in (1, {}, {"name": "a", "size": -1, "sha256": ""})
    ],
    ids=lambda header: str(len(header)),
)
def test_a_malformed_header_with_a_good_checksum(path, header):
    path.write_bytes(with_header(header))
    with pytest.raises(ContainerError, match="header is malformed"):
        container.read(path, "kind")


def test_an_oversized_file_is_refused_unread(path, monkeypatch):
    monkeypatch.setattr(container, "MOST_BYTES", 10)
    with pytest.raises(ContainerError, match="at most"):
        container.read(path, "kind")
    with pytest.raises(ContainerError, match="at most"):
        container.write(path, SAMPLE)
    os.truncate(path, 1 << 33)
    with pytest.raises(ContainerError, match="8589934592 bytes instead of"):
        container.read(path, "kind")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\x02\0\0\0 blob of a popef file", "looks like a Poplar executable"),
        (b"PK\x03\x04 poptorch", "torch.load"),
        (b"hello", "not a file that Abele exported"),
    ],
)
def test_another_format_is_named(path, data, text):
    path.write_bytes(data)
    with pytest.raises(ContainerError, match=text):
        container.read(path, "kind")


def test_another_kind_a_newer_version_and_no_file(path):
    with pytest.raises(ContainerError, match="exported by kind, so other cannot"):
        container.read(path, "other")
    path.write_bytes(with_header(b"{}", version=container.VERSION + 1))
    with pytest.raises(VersionError, match="Upgrade"):
        container.read(path, "kind")
    path.unlink()
    with pytest.raises(ContainerError, match="No such file"):
        container.read(path, "kind")
    os.mkfifo(path)
    with pytest.raises(ContainerError, match="not a regular file"):
        container.read(path, "kind")


def test_the_previous_file_survives_a_full_disk(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ContainerError, match="No space left"):
        container.write(path, SAMPLE._replace(sections={}))
    assert container.read(path, "kind") == SAMPLE
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_permissions_and_links(path, tmp_path):
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    container.write(tmp_path / "link", SAMPLE._replace(kind="new"))
    assert container.read(path, "new").kind == "new"
    assert path.stat().st_mode & 0o777 == 0o600
