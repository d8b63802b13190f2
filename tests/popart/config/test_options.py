import subprocess
import sys

import numpy as np
import pytest

import popart

MANUAL = popart.VirtualGraphMode.Manual


def test_a_misspelt_option_or_wrong_type_is_refused():
    options = popart.SessionOptions()
    with pytest.raises(AttributeError, match="Did you mean 'accumulationFactor'"):
        options.accumulationfactor = 2
    with pytest.raises(TypeError, match="virtualGraphMode"):
        options.virtualGraphMode = "Manual"
    with pytest.raises(TypeError, match="phases"):
        options.executionPhaseSettings.phases = 1.5
    options.replicatedGraphCount = np.int64(2)
    assert type(options.replicatedGraphCount) is int


def test_a_deprecated_name_sets_the_new_one(capsys):
    options = popart.SessionOptions()
    options.defaultPrefetchBufferingDepth = 3
    assert options.defaultBufferingDepth == 3
    assert "defaultPrefetchBufferingDepth has been deprecated" in capsys.readouterr().err


def test_tensor_locations_sort_their_arguments_by_type():
    storage, sharding = popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On
    location = popart.TensorLocation(storage, sharding)
    assert (location.storage, location.replicatedTensorSharding) == (storage, sharding)
    assert popart.TensorLocationSettings(storage, 0).location.storage == storage


def test_pattern_levels_and_switches():
    assert popart.Patterns().InPlace
    assert not popart.Patterns(popart.PatternsLevel.Minimal).InPlace
    assert popart.Patterns([]).enablePattern("SoftmaxGradDirect", True).SoftMaxGradDirect
    with pytest.raises(popart.popart_exception, match="Unknown pattern Fast"):
        popart.Patterns(["Fast"])


def test_logging_follows_the_environment(tmp_path, monkeypatch):
    (tmp_path / "levels.json").write_text('\ufeff{"builder": "debug"}\r\n', encoding="utf-8")
    monkeypatch.setenv("POPART_LOG_CONFIG", str(tmp_path / "levels.json"))
    monkeypatch.setenv("POPART_LOG_DEST", str(tmp_path / "log"))
    code = "import popart; popart.getLogger('ir').info('no'); popart.Builder().aiOnnx.constant(1)"
    subprocess.run([sys.executable, "-c", code], check=True)
    [line] = (tmp_path / "log").read_text().splitlines()
    assert "Adding ai.onnx.Constant" in line


@pytest.mark.parametrize(
    ("graphs", "stages", "options", "message"),
    [
        ([0, None, 1], [None] * 3, {}, "Either all ops"),
        ([0, 0, 0], [0, 1, 1], {"enablePipelining": True}, "Pipelining requires more than"),
        ([0, 1, 1], [0, None, 1], {"enablePipelining": True}, "Only some ops"),
        ([0, 0, 1], [0, 1, 1], {"enablePipelining": True}, "the same pipeline stage 1"),
        ([0, 1, 0], [None] * 3, {"enablePipelining": True}, "consumed in an earlier"),
        ([0, 1, 0], [0, 1, 2], {"enablePipelining": True}, r"depth \(batchesPerStep\) must"),
        ([0] * 3, [None] * 3, {"accumulationFactor": 2}, "only available when training"),
        ([0] * 3, [None] * 3, {"replicatedGraphCount": 3}, "must be divisible"),
    ],
)
def test_placement_and_options_are_checked(start, graphs, stages, options, message):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    for graph, stage in zip(graphs, stages, strict=True):
        x = builder.aiOnnx.sin([x])
        for annotate, value in [(builder.virtualGraph, graph), (builder.pipelineStage, stage)]:
            if value is not None:
                annotate(x, value)
    with pytest.raises(popart.popart_exception, match=message):
        start(builder, [x], batches=2, ipus=2, virtualGraphMode=MANUAL, **options)


def test_an_unknown_engine_option_is_an_error(linear, start):
    with pytest.raises(popart.poplar_exception, match="Unrecognised option 'fast'"):
        start(linear()[0], ["MatMul:0"], engineOptions={"fast": "true"})


def test_the_log_of_ir_lists_a_sessions_ops(start, linear, capsys):
    builder, _ = linear()
    popart.getLogger("ir").setLevel("TRACE")
    try:
        start(builder, ["MatMul:0"])
    finally:
        popart.getLogger("ir").setLevel("WARN")
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("MatMul('x' float32[2, 3], 'w' float32[3, 2]) -> 'MatMul:0' float32[2, 2]")
