"""Replicas and pipeline stages that run at the same time give the bits of running in turn."""

import gc
import json
import math
import os
import random
import signal
import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from reference import PlainLoop, assert_same_weights, options_for
from torch import nn

import popart
import poptorch
from abele.backends.native import overlap
from abele.backends.native.source import Step
from abele.ir.interface import Flag
from abele.ir.program import Phase, Program, Segment
from abele.ir.slots import Role, Slot

ROWS, WIDTH = 3, 8


@pytest.fixture(autouse=True)
def keen(monkeypatch):
    """Overlap wherever that is possible, however small the model."""
    monkeypatch.setattr(overlap, "LEAST_GAIN", 0)
    monkeypatch.setattr("abele.base.system.cpu_quota", lambda: None)
    monkeypatch.setenv("ABELE_BACKEND", "native")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def pipelines_first(monkeypatch):
    """Among the possible arrangements, take the one with the most lanes, then the most stages."""

    def time(self, arrangement, threads, units):
        return 1 / (arrangement.groups * arrangement.stages + arrangement.stages / 10)

    monkeypatch.setattr(overlap.Planner, "_time", time)
    return monkeypatch


class Net(nn.Module):
    """Four stages, with buffers in each and a weight that the first and the last share."""

    def __init__(self, dropout=0.0, staged=True):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.stages = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.BatchNorm1d(WIDTH), nn.Dropout(dropout)
                )
                for _ in range(4)
            )
        )
        for ipu, stage in enumerate(self.stages if staged else ()):
            poptorch.BeginBlock(stage, ipu_id=ipu)

    def forward(self, tokens, labels):
        scores = self.stages(self.table(tokens)) @ self.table.weight.T
        return scores, nn.functional.cross_entropy(scores, labels)


def batch_for(*layout):
    source = torch.Generator().manual_seed(1)
    starts = torch.randint(WIDTH, (2, math.prod(layout), 1), generator=source)
    return ((starts + torch.arange(ROWS)) % WIDTH).flatten(1).unbind()


def trainer_for(model, *layout, options=None):
    options = (options or options_for(*layout)).outputMode(poptorch.OutputMode.All).randomSeed(3)
    return poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.01, 0.5))


def lanes_of(executor):
    native = executor._executable.session.chooser.native
    if native is None or native.lanes is None:
        return None
    return native.lanes.arrangement.groups, native.lanes.arrangement.stages


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_pipeline_of_four_stages_equals_plain_accumulation(backend):
    torch.set_num_threads(4)
    model, batch = Net(), batch_for(2, 7)
    plain = PlainLoop(model, poptorch.optim.SGD(model.parameters(), 0.01, 0.5), 2, 7)
    trainer = trainer_for(model, 2, 7)
    scores, losses = trainer(*batch)
    expected = plain(*batch)
    assert lanes_of(trainer) == ((1, 4) if backend == "native" else None)
    torch.testing.assert_close(scores, expected[0].flatten(0, 2), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(losses, expected[1].flatten(), rtol=1e-3, atol=1e-3)
    assert_same_weights(model, plain.model, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("staged", "replicas", "threads", "lanes"),
    [(True, 1, 5, (1, 4)), (True, 2, 8, (2, 4)), (True, 1, 3, None), (False, 3, 2, (2, 1))],
)
def test_dropout_buffers_outputs_and_anchors_keep_their_bits(staged, replicas, threads, lanes):
    def train(staged, threads):
        torch.set_num_threads(threads)
        model, options = Net(0.2, staged), options_for(2, 9, replicas)
        options.anchorTensor("slope", "Gradient___table.weight", poptorch.OutputMode.Sum)
        trainer = trainer_for(model, options=options)
        outputs = [trainer(*batch_for(2, 9, replicas)) for _ in range(2)]
        return lanes_of(trainer), (outputs, trainer.getAnchoredTensor("slope"), model.state_dict())

    used, results = train(staged, threads)
    assert used == lanes
    assert_same_bits(results, train(False, 1)[1])


def test_the_first_fault_is_raised_and_its_update_leaves_no_trace():
    def train(threads):
        torch.set_num_threads(threads)
        model = Net(0.2)
        trainer = trainer_for(model, 2, 7)
        tokens, labels = (x.clone() for x in batch_for(2, 7))
        # The first stage of a later micro-batch can fail before the last stage of this one does.
        labels[9 * ROWS], tokens[10 * ROWS] = 99, 99
        with pytest.raises(poptorch.Error, match="A label"):
            trainer(tokens, labels)
        return trainer(*batch_for(2, 7)), model.state_dict()

    assert_same_bits(train(4), train(1))


def test_an_interrupt_comes_between_two_updates():
    torch.set_num_threads(4)
    model, batch = Net(), batch_for(100, 7)
    trainer = trainer_for(model, 100, 7)
    trainer(*batch)
    gc.collect()  # Python drops an interrupt that comes in a finalizer of earlier tests' garbage.
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        while True:
            trainer(*batch)
    counts = {int(x) for name, x in model.state_dict().items() if "num_batches" in name}
    assert [count % 7 for count in counts] == [0]


def test_memory_is_bounded_by_the_depth():
    torch.set_num_threads(4)
    sizes = []
    for accumulation in (7, 70):
        trainer = trainer_for(Net(), 1, accumulation)
        trainer(*batch_for(accumulation))
        native = trainer._executable.session.chooser.native
        sizes.append(native.arena_bytes / native._source.arena_bytes)
    assert 3 < sizes[0] == sizes[1] <= 4


@pytest.mark.parametrize("mode", [poptorch.OutputMode.All, poptorch.OutputMode.Sum])
def test_inference_overlaps_its_iterations(mode, monkeypatch):
    monkeypatch.setattr(overlap, "_ROUND", 0)
    runner = poptorch.inferenceModel(Net().eval(), options_for(75).outputMode(mode))
    torch.set_num_threads(4)
    overlapped = runner(*batch_for(75))
    assert lanes_of(runner) == (1, 4)
    torch.set_num_threads(1)
    assert_same_bits(overlapped, runner(*batch_for(75)))


def test_replicas_with_weights_of_their_own_overlap_until_the_all_reduce():
    def train(threads):
        torch.set_num_threads(threads)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH))
        model.gain = nn.Parameter(torch.ones(2, WIDTH))
        model.forward = lambda x: poptorch.identity_loss((model[0](x) * model.gain) ** 2, "mean")
        trainer = trainer_for(model, 2, 3, 4)
        retrieval = poptorch.VariableRetrievalMode.OnePerGroup
        trainer.gain.replicaGrouping(poptorch.CommGroupType.Consecutive, 2, retrieval)
        losses = trainer(torch.randn(24, WIDTH))
        assert lanes_of(trainer) == ((2, 1) if threads == 2 else None)
        return losses, model.state_dict()

    torch.manual_seed(0)
    overlapped = train(2)
    torch.manual_seed(0)
    assert_same_bits(overlapped, train(1))


def test_sharded_execution_is_no_pipeline():
    torch.set_num_threads(4)
    options = options_for(1, 7).setExecutionStrategy(poptorch.ShardedExecution())
    trainer = trainer_for(Net(), options=options)
    trainer(*batch_for(7))
    assert lanes_of(trainer) is None


def test_the_trace_shows_one_forward_one_backward(tmp_path):
    torch.set_num_threads(4)
    trainer = trainer_for(Net(), options=options_for(1, 7).enableProfiling(str(tmp_path)))
    trainer(*batch_for(7))
    trainer.destroy()
    events = json.loads(next(tmp_path.glob("*/trace.json")).read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    (call,) = (event for event in events if event["name"] == "Call 1")
    for stage, passes in enumerate(["ffffbfbfbfbbbb", "fffbfbfbfbfbbb", "ffbfbfbfbfbfbb"]):
        turns = [e for e in events if e["ph"] == "X" and e["tid"] == tracks[f"Stage {stage}"]]
        turns.sort(key=lambda event: event["ts"])
        assert "".join(turn["name"].split()[-1][0] for turn in turns) == passes
        assert call["ts"] <= turns[0]["ts"] < turns[-1]["ts"] <= call["ts"] + call["dur"]


def test_popart_pipelines_overlap():
    def train(threads):
        torch.set_num_threads(threads)
        numbers, builder = np.random.default_rng(0), popart.Builder()
        y = x = builder.addInputTensor(popart.TensorInfo("FLOAT", [ROWS, WIDTH]))
        for stage in range(2):
            weight = numbers.normal(size=(WIDTH, WIDTH)).astype(np.float32)
            with builder.virtualGraph(stage):
                y = builder.aiOnnx.matmul([y, builder.addInitializedInputTensor(weight)])
                y = builder.aiGraphcore.l1loss([y], 1.0) if stage else builder.aiOnnx.tanh([y])
        options = popart.SessionOptions()
        options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
        options.enableGradientAccumulation, options.accumulationFactor = True, 4
        device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2})
        model, flow = builder.getModelProto(), popart.DataFlow(3, [y])
        session = popart.TrainingSession(
            model, flow, y, popart.ConstSGD(0.1), device, userOptions=options
        )
        session.prepareDevice()
        session.weightsFromHost()
        anchors, batch = session.initAnchorArrays(), numbers.normal(size=(3, 4, ROWS, WIDTH))
        session.run(popart.PyStepIO({x: batch.astype(np.float32)}, anchors))
        assert (session._plan.engine.chooser.native.lanes is not None) == (threads == 2)
        return anchors[y]

    np.testing.assert_array_equal(train(2), train(1))


def planner_for(stages, load, micro_batches=1, replicas=1, uses=(), steps=(0, 0, 0)):
    """For made-up steps, of which those in `uses` touch one slot of state."""
    slots, segments = (Slot("", (), torch.float32, Role.STATE, steps),), (Segment(None, (), (0,)),)
    program = Program(slots, segments, (Phase((0,), micro_batches, replicas), Phase(())))
    flags = Flag.BARRIER | Flag.SHARED * (load >= 1)
    made = [
        Step(0, flags, [(0, 0)] * (number in uses), "", "", None, load, stage)
        for number, stage in enumerate(stages)
    ]
    return overlap.Planner(program, 0, made)


def test_overlap_is_chosen_only_where_it_should_be_quicker(pipelines_first):
    pipelines_first.undo()
    even, lopsided = [0] * 20 + [1] * 40 + [0] * 20, [0] * 20 + [1] * 2 + [0] * 20
    assert planner_for([None] * 80, 0.5, replicas=2).choose(2, 1).groups == 2
    assert planner_for([None] * 4, 0.01, replicas=2).choose(2, 1) is None
    assert planner_for([None] * 80, 100, replicas=2, uses={0, 79}).choose(2, 1) is None
    assert planner_for(even, 2, micro_batches=32).choose(2, 1).bounds == (0, 20, 60, 80)
    assert planner_for(lopsided, 100, micro_batches=32).choose(2, 1) is None


def test_no_arrangement_that_is_chosen_can_deadlock():
    numbers, chosen = random.Random(0), 0
    for _ in range(300):
        depth, replicas = numbers.randint(1, 4), numbers.randint(1, 4)
        stages = [*range(depth), *reversed(range(depth))]
        uses = set(numbers.choices(range(2 * depth), k=2))
        steps = (0, 0, numbers.randint(0, replicas > 1))
        planner = planner_for(stages, 1, 5, replicas, uses, steps)
        if arrangement := planner.choose(numbers.randint(2, 12), 1):
            chosen += 1
            assert finishes(arrangement, 5 * replicas)
    assert 100 < chosen < 300


def finishes(arrangement, units):
    """Play the lanes' steps in the order of lanes.h, and say whether all of them get done."""
    groups, stages = arrangement.groups, arrangement.stages
    pieces = [range(*ends) for ends in pairwise(arrangement.bounds)]
    waits = [*arrangement.waits, (0, groups * stages, arrangement.bounds[-1], 0)]
    lanes = []
    for group in range(groups):
        for stage in range(stages):
            lag, turns = (stages - 1 - stage) * groups, []
            for unit in range(group, units + lag, groups):
                turns += [(unit, step) for step in pieces[stage] if unit < units]
                turns += [(unit - lag, step) for step in pieces[-1 - stage] if unit >= lag > 0]
            lanes.append(turns)
    done = [0] * units

    def is_ready(unit, step):
        needed = ((unit - far, after) for before, far, after, _ in waits if before == step)
        return done[unit] == step and all(other < 0 or done[other] >= n for other, n in needed)

    while ready := [lane for lane in lanes if lane and is_ready(*lane[0])]:
        done[ready[0].pop(0)[0]] += 1
    return not any(lanes)
