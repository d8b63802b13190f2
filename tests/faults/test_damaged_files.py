"""Damaged and oversized files are refused quickly and clearly. THOROUGH=1 tries more of them."""

import os
import random
import resource
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

import popart
import poptorch

TRIALS = 3000 if os.environ.get("THOROUGH") else 150
EXPORT = Path(__file__).parents[1] / "poptorch/executor/fixtures/version-1.poptorch"
OPTIONS = b"""# Training
deviceIterations(2 * 4).modelName('a')
Training.gradientAccumulation(2 ** 3)
setAvailableMemoryProportion({'IPU0': 0.5})
setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(1), ['b', 'c']))
outputMode(poptorch.OutputMode.Sum)
"""


@contextmanager
def capped():
    """At most 1 GiB more of memory, where the system enforces that, and 5 s of processor time."""
    limits, start = resource.getrlimit(resource.RLIMIT_DATA), time.thread_time()
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        assert time.thread_time() - start < 5


def damaged(data, seed):
    """`data` with a few bytes changed, lost, repeated or zeroed, or cut short."""
    draw, data = random.Random(seed), bytearray(data)
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        at, length = draw.randrange(len(data) + 1), draw.randint(1, 8)
        match draw.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[at : at + length]
            case 3:
                data[at : at + length] = draw.choice([b"\0", b"\xff"]) * length
            case 4 | 5:
                data[at : at + 1] = draw.randbytes(1)
            case _:
                data[at : at + 1] = [byte ^ 1 << length - 1 for byte in data[at : at + 1]]
    return bytes(data)


def each_damaged(data, path):
    for seed in range(TRIALS):
        if (changed := damaged(data, seed)) != data:
            path.write_bytes(changed)
            yield path


def test_every_damaged_export_is_refused(tmp_path):
    for path in each_damaged(EXPORT.read_bytes(), tmp_path / "model"):
        with pytest.raises((poptorch.Error, AssertionError), match="Cannot read"), capped():
            poptorch.load(path)


def test_a_damaged_options_file_applies_or_names_its_line(tmp_path):
    refusals = 0
    for path in each_damaged(OPTIONS, tmp_path / "model.conf"):
        with capped():
            try:
                poptorch.Options().loadFromFile(path)
            except Exception as error:
                assert "model.conf" in f"{error} {getattr(error, '__notes__', '')}"
                refusals += 1
    assert refusals > TRIALS / 2


def test_a_damaged_onnx_file_runs_or_is_refused(training, model_for, tmp_path):
    training(model_for()).session.modelToHost(tmp_path / "good.onnx")
    ran = 0
    for path in each_damaged((tmp_path / "good.onnx").read_bytes(), tmp_path / "model.onnx"):
        with capped(), suppress(popart.popart_exception):
            popart.Builder(path)
        with capped(), suppress(popart.popart_exception):
            ran += len(training(path).run()) > 0
    assert 0 < ran < TRIALS / 2


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("9 ** 9 ** 9", "too large"),
        ("[0] * 10 ** 10", "too large"),
        ("9999 * [9999 * 'a']", "too large"),
        ("-" * 20_000 + "1", "nested too deeply"),
        ("1" + "+1" * 9000, "nested too deeply"),
        ("(" * 9999, "SyntaxError"),
        ("1\0", "SyntaxError"),
    ],
    ids=range(7),
)
def test_an_options_file_cannot_ask_for_endless_work(value, reason, tmp_path):
    (path := tmp_path / "model.conf").write_text(f"deviceIterations({value})")
    with pytest.raises(poptorch.ConfigFileError, match=reason), capped():
        poptorch.Options().loadFromFile(path)


@pytest.mark.parametrize(
    ("read", "error", "reason"),
    [
        (poptorch.Options().loadFromFile, poptorch.ConfigFileError, "larger than 64 KiB"),
        (poptorch.load, poptorch.Error, "not a file that Abele exported"),
        (popart.Builder, popart.popart_exception, "an ONNX file holds at most"),
    ],
    ids=["options", "export", "onnx"],
)
def test_a_huge_file_is_refused_unread(read, error, reason, tmp_path):
    (path := tmp_path / "huge").touch()
    os.truncate(path, 3 << 30)
    with pytest.raises(error, match=reason), capped():
        read(path)


@pytest.mark.parametrize("dims", [[1 << 40], [0, 1 << 62, 1 << 62], [-1, -6]], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_small_onnx_file_cannot_claim_a_huge_tensor(dims, sparse, training, model_for):
    model = model_for()
    if sparse:
        values = helper.make_tensor("huge", TensorProto.FLOAT, [1], [1])
        indices = helper.make_tensor("", TensorProto.INT64, [1], [0])
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    else:
        model.graph.initializer.append(onnx.TensorProto(name="huge", data_type=1, dims=dims))
    with pytest.raises(popart.popart_exception, match="huge"), capped():
        training(model)
