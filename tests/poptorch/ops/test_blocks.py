import copy
import pickle

import pytest
import torch
from small_models import Lambda
from torch import nn

import poptorch
from abele import devices
from poptorch import (
    AutoStage,
    Block,
    Options,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)

X = torch.linspace(-1, 1, 24).view(12, 2)


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_POOL_DIR", str(tmp_path))


class Chain(nn.Module):
    """One layer in each of the blocks "0", "1" and so on."""

    def __init__(self, *ipus):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in ipus))
        for layer, ipu in zip(self.layers, ipus, strict=True):
            poptorch.BeginBlock(layer, ipu_id=ipu)

    def forward(self, x):
        return poptorch.identity_loss(self.layers(x).square(), "mean")


def devices_taken(model, options):
    executor = poptorch.inferenceModel(model, options)
    executor.compile(X)
    return sum(holder is not None for holder in devices.holders())


def sharded():
    return Options().setExecutionStrategy(ShardedExecution())


@pytest.mark.parametrize(
    "strategy",
    [PipelinedExecution(), ShardedExecution("0", "1"), ParallelPhasedExecution("0", "1")],
)
def test_placement_never_changes_a_result(strategy):
    placed = Chain(0, 1)
    plain = copy.deepcopy(placed)
    poptorch.removeBlocks(plain)
    for model in (placed, plain):
        options = Options().setExecutionStrategy(strategy).replicationFactor(2)
        options.Training.gradientAccumulation(3)
        trainer = poptorch.trainingModel(model, options)
        trainer(X)
        assert sum(map(bool, devices.holders())) == (4 if model is placed else 2)
        trainer.destroy()
    torch.testing.assert_close(placed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ipus", "strategy", "count"),
    [
        ((0, 3), ShardedExecution(), 4),
        ((None, None, None), ShardedExecution(AutoStage.AutoIncrement), 4),
        ((0, 0, 0), ShardedExecution(AutoStage.AutoIncrement), 1),
        ((None, None, None), ShardedExecution("0", ["1", "2"]), 2),
        ((0, 1), ShardedExecution("0", Stage("1").ipu(7)), 8),
        ((None, None, None), SerialPhasedExecution("0", "1", Phase("2")), 1),
        ((None,) * 3, ParallelPhasedExecution("0", [Stage("1"), Stage("2")]), 4),
    ],
)
def test_the_highest_ipu_decides_how_many_devices_are_taken(ipus, strategy, count):
    assert devices_taken(Chain(*ipus), Options().setExecutionStrategy(strategy)) == count


@pytest.mark.parametrize(
    ("ipus", "options", "error", "text"),
    [
        ((None,), Options(), AssertionError, "no IPU was specified for block '0'"),
        ((0, 1), Options(), poptorch.Error, r"deviceIterations must be greater .* \(2\)"),
        ((1, 0), Options().deviceIterations(2), poptorch.Error, r"pipeline stages \(3\)"),
        ((0, 2), sharded(), poptorch.Error, "3 IPUs, however .* minimum of 4"),
        ((0, 31), sharded().replicationFactor(3), poptorch.Error, r"Too many IPUs requested \(96"),
        (
            (0, 1),
            Options().setExecutionStrategy(ShardedExecution("0")),
            AssertionError,
            "Unknown Block '1'",
        ),
        (
            (0, 2),
            Options().setExecutionStrategy(ParallelPhasedExecution("0", "1")),
            poptorch.Error,
            "even phases must run on even IPUs",
        ),
    ],
)
def test_a_layout_that_an_ipu_would_refuse_is_refused(ipus, options, error, text):
    with pytest.raises(error, match=text):
        devices_taken(Chain(*ipus), options)
    assert not any(devices.holders())


def test_a_training_pipeline_needs_enough_accumulation():
    options = Options()
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation must be .* stages \(3\)"):
        poptorch.trainingModel(Chain(0, 1), options)(X)


def test_three_ipus_are_accepted_on_request(caplog):
    assert devices_taken(Chain(0, 2), sharded().autoRoundNumIPUs()) == 3
    assert "not a power of 2" in caplog.text


@poptorch.BlockFunction("double", ipu_id=1)
def double(x):
    return x * 2


def test_an_op_between_blocks_is_refused_with_its_line():
    with pytest.raises(poptorch.Error, match=r"No active Block: .*test_blocks.py:\d+.* 'double'"):
        devices_taken(Lambda(lambda x: double(double(x) + 1)), sharded())


def test_constants_and_unused_ops_need_no_block():
    def forward(x):
        x = double(x)
        offset, _unused = torch.ones(2, device=x.device) * 3, x.sum()
        with Block(ipu_id=0):
            return x + offset

    model = Lambda(forward)
    assert torch.equal(poptorch.inferenceModel(model, sharded())(X), X * 2 + 3)
    assert torch.equal(model(X), X * 2 + 3)


def test_automatic_ids_can_be_restarted():
    def forward(x):
        for _ in range(3):
            Block.useAutoId()
            Block.start()
            x = x + 1
        return x

    options = Options().setExecutionStrategy(ShardedExecution("0"))
    assert devices_taken(Lambda(forward), options) == 1


def test_begin_block_survives_pickling_and_can_be_removed():
    model = pickle.loads(pickle.dumps(Chain(0, 1)))
    assert "(1): BeginBlock(user_id=None, ipu_id=1) Linear(" in poptorch.module_repr(model)
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model.layers[0], ipu_id=3)
    poptorch.removeBlocks(model)
    assert poptorch.module_repr(model) == repr(model)


def test_begin_block_wraps_a_plain_function():
    block = poptorch.BeginBlock(torch.abs, "abs", 1)
    assert torch.equal(block(X), X.abs()) and devices_taken(block, sharded()) == 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Stage(0),
        lambda: Phase("a", Stage("b")),
        lambda: Phase("a").ipus(0, 1),
        lambda: PipelinedExecution("a", ["a", "b"]),
        SerialPhasedExecution,
    ],
)
def test_a_malformed_strategy_is_refused(mistake):
    with pytest.raises(AssertionError):
        mistake()
