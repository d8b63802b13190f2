import copy
import pickle

import pytest
import torch

import poptorch
from poptorch import CommGroupType, Options, OutputMode

CHANGES = [
    lambda o: o.deviceIterations(2),
    lambda o: o.outputMode(OutputMode.EveryN, 2),
    lambda o: o.anchorTensor("w", "weight"),
    lambda o: o.randomSeed(3),
    lambda o: o.useOfflineIpuTarget(),
    lambda o: o.enableSyntheticData(True),
    lambda o: o.enableExecutableCaching("folder"),
    lambda o: o.enableProfiling(),
    lambda o: o.appendToLocationExcludes("lib"),
    lambda o: o.setAvailableMemoryProportion({"IPU0": 0.2}),
    lambda o: o.setExecutionStrategy(poptorch.ShardedExecution()),
    lambda o: o.setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a").ipu(1))),
    lambda o: o.setExecutionStrategy(poptorch.SerialPhasedExecution("a", "b")),
    lambda o: setattr(o, "replication_factor", 2),
    lambda o: o.createOrSet(mine=1),
    lambda o: o.deleteIfExists("log_dir"),
    lambda o: o.Training.gradientAccumulation(2),
    lambda o: o.Training.setAutomaticLossScaling(True),
    lambda o: o.Precision.setPartialsType(torch.half),
    lambda o: o.Distributed.configureProcessId(1, 2),
    lambda o: o.TensorLocations.setWeightLocation(poptorch.TensorLocationSettings()),
    lambda o: o._Popart.setPatterns({"Mine": True}),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("duplicate", [Options.clone, copy.deepcopy, copy.copy])
def test_frozen_options_refuse_every_change_and_their_copies_accept_it(change, duplicate):
    options = Options()
    poptorch.DataLoader(options, [0])
    with pytest.raises(AttributeError, match="Can't modify frozen Options"):
        change(options)
    changed = duplicate(options)
    change(changed)
    assert repr(options) == repr(Options()) != repr(changed)
    assert repr(pickle.loads(pickle.dumps(changed))) == repr(changed)
    assert " at 0x" not in repr(changed)


def test_setters_chain_and_values_read_back():
    options = Options().deviceIterations(3).replicationFactor(4).maxRepeatLogs(None)
    assert options.Training.gradientAccumulation(5) is options.Training
    assert (options.device_iterations, options("replication_factor")) == (3, 4)
    assert not options.exists("random_seed") and not hasattr(options, "random_seed")
    with pytest.raises(AssertionError, match="output mode"):
        options.toDict()
    flat = options.outputMode(OutputMode.All).enableSyntheticData(True).toDict()
    assert (flat["gradient_accumulation"], flat["syntheticDataMode"]) == (5, 2)
    assert type(flat["output_mode"]) is int and flat["max_repeat_logs"] == 2**64 - 1


def test_a_popart_key_and_its_setter_are_one_setting():
    options = Options().clone()
    assert not options.Precision.stochastic_rounding
    options._Popart.set("enableStochasticRounding", True)
    assert options.Precision.stochastic_rounding


def test_random_seed_seeds_torch():
    Options().randomSeed(11)
    assert torch.initial_seed() == 11


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda o: o.set(unknown=1), AssertionError),
        (lambda o: o.set(device_iterations="2"), AssertionError),
        (lambda o: o.deviceIterations(2.5), AssertionError),
        (lambda o: o.deviceIterations(0), ValueError),
        (lambda o: o.outputMode(OutputMode.EveryN), AssertionError),
        (lambda o: o.outputMode("All"), AssertionError),
        (lambda o: o.inputReplicaGrouping(2, CommGroupType.Consecutive), ValueError),
        (lambda o: o.inputReplicaGrouping(1, CommGroupType.All), ValueError),
        (lambda o: o.setAvailableMemoryProportion({"GPU0": 0.5}), AssertionError),
        (lambda o: o.setExecutionStrategy(poptorch.ShardedExecution), AssertionError),
        (lambda o: o.Training.accumulationAndReplicationReductionType("mean"), ValueError),
        (lambda o: o.Precision.setPartialsType(torch.int32), ValueError),
        (lambda o: o.Distributed.configureProcessId(2, 2), ValueError),
        (lambda o: o.TensorLocations.numIOTiles(33), AssertionError),
        (lambda o: o.Jit.traceModel(True), ValueError),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(mistake, error):
    options = Options()
    with pytest.raises(error):
        mistake(options)
    assert repr(options) == repr(Options())


def test_the_environment_gives_defaults(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    monkeypatch.setenv("POPTORCH_CACHE_DIR", "cache")
    monkeypatch.setenv(
        "POPTORCH_DEFAULT_OPTIONS",
        '{"outputMode": ["OutputMode.EveryN", 2], "_Popart.set": ["file", "a.onnx"]}',
    )
    options = Options()
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (3, 4)
    assert (options.output_mode, options.output_return_period) == (OutputMode.EveryN, 2)
    assert (options.cache_path, options._Popart.options["file"]) == ("cache", "a.onnx")


@pytest.mark.parametrize("text", ["{", "[]", '{"nothing": 1}', '{"_freeze": []}', '{"Jit": 1}'])
def test_bad_default_options_name_the_variable(text, monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    with pytest.raises(ValueError, match="POPTORCH_DEFAULT_OPTIONS"):
        Options()


LINES = [
    "# Größe",
    "\tdeviceIterations(2 * 4).modelName('a # b')  # a comment",
    "",
    "replication_factor = 2",
    "Precision.setPartialsType(torch.half)",
    "setAvailableMemoryProportion({'IPU1': 0.5})",
    "setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(1), ['b', 'c']))",
    "outputMode(output_mode=poptorch.enums.OutputMode.Sum)",
]


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_a_file_means_what_its_lines_mean_as_python(newline, encoding, tmp_path):
    path = tmp_path / "model.conf"
    path.write_bytes(newline.join(LINES).encode(encoding))
    expected = Options()
    for line in map(str.strip, LINES):
        if line and not line.startswith("#"):
            exec(f"options.{line}", {"options": expected, "poptorch": poptorch, "torch": torch})
    assert repr(Options().loadFromFile(path)) == repr(expected)


def test_a_syntax_error_is_found_before_any_line_is_applied(tmp_path):
    path, options = tmp_path / "model.conf", Options()
    path.write_text("deviceIterations(2)\nrandomSeed(1")
    with pytest.raises(poptorch.ConfigFileError, match=r"line 2 of model.conf: .*\n> options.rand"):
        options.loadFromFile(path)
    assert options.device_iterations == 1


@pytest.mark.parametrize(
    "line",
    [
        "modelName(open(MARK, 'w'))",
        "modelName(__import__('pathlib').Path(MARK).touch())",
        "modelName(torch.save(1, MARK))",
        "modelName(poptorch.load(MARK))",
        "modelName([x for x in 'a'])",
        "modelName('{0.__class__}'.format(1))",
        "__class__.__init__.__globals__.clear()",
        "deviceIterations(1); import os",
        "_frozen = False",
        "deviceIterations",
        "deviceIteration(2)",
    ],
)
def test_a_file_can_only_set_options(line, tmp_path):
    path, mark = tmp_path / "model.conf", tmp_path / "mark"
    path.write_text(line.replace("MARK", repr(str(mark))))
    with pytest.raises(poptorch.ConfigFileError, match=r"line 1 of model\.conf"):
        Options().loadFromFile(path)
    assert not mark.exists()


def test_anchor_tensor_chains():
    assert poptorch.Options().deviceIterations(2).anchorTensor("a", "b").device_iterations == 2


def test_a_misspelt_popart_key_draws_a_warning(caplog):
    poptorch.Options()._Popart.set("autoRecomputation", 3).setPatterns({}).setEngineOptions({})
    assert not caplog.text
    poptorch.Options()._Popart.set("enableStochasticRonding", True)
    assert "Did you mean 'enableStochasticRounding'?" in caplog.text
