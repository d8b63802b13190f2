import numpy as np
import pytest
import torch

import popart
from abele.ir.graph import calls
from popart._compile import recomputation

Automatic, Mark = popart.RecomputationType, popart.RecomputeType
LAYERS = 4


def network(marked=(), checkpoints=(), dropout=False):
    """Layers of MatMul and Tanh, two to a pipeline stage, and the id of the loss."""
    builder, random = popart.Builder(), np.random.default_rng(0)
    x = builder.addInputTensor("FLOAT", [4, 8], "x")
    for layer in range(LAYERS):
        w = builder.addInitializedInputTensor(
            random.normal(size=(8, 8)).astype("f") / 3, f"w{layer}"
        )
        mark = Mark.Recompute if layer in marked else Mark.Undefined
        with builder.virtualGraph(layer // 2), builder.recomputeOutput(mark):
            if dropout:
                [x] = builder.aiOnnx.dropout([x], 1, 0.25)
            x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, w])])
            if layer in checkpoints:
                [x] = builder.checkpointOutput([x])
    with builder.virtualGraph(1):
        return builder, builder.aiGraphcore.l1loss([x], 1.0)


def repeated(running, target=torch.ops.aten.tanh.default):
    segments = running.session._engine.step.program.segments
    nodes = [node for segment in segments for node in calls(segment.graph)]
    return sum(node.target is target and node.meta.get("recomputed", False) for node in nodes)


@pytest.mark.parametrize(
    ("model", "automatic", "layers"),
    [
        ({}, Automatic.NoRecompute, 0),
        ({"checkpoints": [1]}, Automatic.NoRecompute, 0),
        ({"marked": [0, 2]}, Automatic.NoRecompute, 2),
        ({"checkpoints": [2]}, Automatic.RecomputeAll, 2),
        ({}, Automatic.Pipeline, 1),
        ({}, Automatic.Standard, 2),
    ],
)
def test_marks_and_options_choose_what_is_computed_again(start, model, automatic, layers):
    builder, loss = network(**model)
    assert repeated(start(builder, [loss], loss, autoRecomputation=automatic)) == layers
    assert repeated(start(builder, [loss], autoRecomputation=automatic)) == 0


def test_norm_only_repeats_the_normalisations(start):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 4, 3], "x")
    scale, bias = (builder.addInitializedInputTensor(np.ones(4, "f")) for _ in range(2))
    normed = builder.aiOnnx.instancenormalization([x, scale, bias])
    product = builder.aiOnnx.matmul(
        [normed, builder.addInitializedInputTensor(np.eye(3, dtype="f"))]
    )
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.tanh([product])], 1.0)
    nodes = start(builder, [loss], loss).session._plan.network.nodes
    assert recomputation.checkpoints(nodes, Automatic.NormOnly) == {"Tanh:0", loss}


def test_a_recomputed_pipeline_trains_to_the_same_weights(backend, start, normal):
    builder, loss = network(dropout=True)
    inputs, results = {"x": normal(2, 4, 4, 8)}, []
    options = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "enablePipelining": True}
    options |= {"accumulationFactor": 4, "batches": 2, "ipus": 2}
    for automatic in (Automatic.NoRecompute, Automatic.Pipeline):
        anchors = [loss, "Gradient___x"]
        running = start(builder, anchors, loss, autoRecomputation=automatic, **options)
        running.session.setRandomSeed(1)
        results.append([*running.run(inputs).values(), running.weight("w0")])
    assert repeated(running)
    torch.testing.assert_close(*results)


def test_an_executable_saved_without_recomputation_loads(start, tmp_path, monkeypatch, normal):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    builder, loss = network()
    saved = start(builder, [loss], loss)
    saved.run({"x": normal(4, 8)})
    saved.session.saveExecutable(tmp_path / "saved.popef")
    loaded = start(builder, [loss], loss, autoRecomputation=Automatic.Standard)
    loaded.session.loadExecutable(tmp_path / "saved.popef")
    np.testing.assert_array_equal(loaded.weight("w0"), saved.weight("w0"))
