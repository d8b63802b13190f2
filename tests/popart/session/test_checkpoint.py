import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import popart

Y, LOSS = "MatMul:0", "ReduceSumSquare:0"
MOMENTUM = {"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)}


def in_onnx_runtime(path, inputs):
    onnx.checker.check_model(path)
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.mark.parametrize(
    "optimizer",
    [popart.SGD(MOMENTUM), popart.Adam(mode=popart.AdamMode.Lamb), popart.Adaptive(MOMENTUM)],
)
@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 8), (np.float16, 11)])
def test_a_checkpoint_resumes_exactly(linear, start, normal, tmp_path, optimizer, dtype, opset):
    x, path = {"x": (normal(3, 2, 2, 3) / 4).astype(dtype)}, tmp_path / "saved.onnx"
    layout = {"batches": 3, "accumulationFactor": 2}
    first = start(linear(dtype, opset, dropout=True)[0], [Y], LOSS, optimizer, **layout)
    first.run(x)
    first.session.modelToHost(path)
    second = start(path, [Y], LOSS, optimizer, **layout)
    second.session.setRandomSeed(first.session.getRandomSeed())
    np.testing.assert_array_equal(second.run(x)[Y], first.run(x)[Y])
    np.testing.assert_array_equal(second.weight("w"), first.weight("w"))
    onnx.checker.check_model(path)


def test_the_automatic_loss_scale_is_saved_too(linear, start, normal, tmp_path):
    options = {"automaticLossScalingSettings": popart.AutomaticLossScalingSettings(True)}
    optimizer, x = popart.SGD({"lossScaling": (1, False)}), {"x": normal(2, 3).astype(np.float16)}
    first = start(linear(np.float16)[0], [], LOSS, optimizer, **options)
    first.run(x)
    first.session.modelToHost(tmp_path / "saved.onnx")
    second = start(tmp_path / "saved.onnx", ["finalLossScale"], LOSS, optimizer, **options)
    assert second.run(x)["finalLossScale"] == 2


def test_host_weights_are_reset_from_a_checkpoint(linear, start, normal, tmp_path):
    builder, x, path = linear()[0], normal(2, 3), tmp_path / "saved.onnx"
    training = start(builder, [], LOSS, popart.Adam())
    training.run({"x": x})
    training.session.modelToHost(path)
    inference = start(builder, [Y], constantWeights=False)
    with pytest.raises(popart.popart_exception, match="no tensor 'Accl1___w' in tensors"):
        inference.session.resetHostWeights(path)
    inference.session.resetHostWeights(path, True)
    inference.session.weightsFromHost()
    np.testing.assert_allclose(
        inference.run({"x": x})[Y], in_onnx_runtime(path, {"x": x}), atol=1e-6
    )


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_external_tensors_are_rewritten_with_their_state(linear, start, normal, tmp_path, folder):
    (tmp_path / folder).mkdir(exist_ok=True)
    builder, x, data = linear()[0], normal(2, 3), tmp_path / "weights"
    builder.saveInitializersExternally(["w"], data)
    running, path = start(builder, [], LOSS, popart.SGD(MOMENTUM)), tmp_path / folder / "saved.onnx"
    for _ in range(2):
        running.run({"x": x})
        running.session.modelToHost(path)
    expected = [running.weight("w"), running.weight("Accl___w")]
    np.testing.assert_array_equal(np.fromfile(data, np.float32), np.ravel(expected))
    np.testing.assert_allclose(in_onnx_runtime(path, {"x": x}), x @ expected[0], atol=1e-6)


def test_a_failed_save_leaves_the_old_file(linear, start, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path, session = tmp_path / "saved.onnx", start(linear()[0], [], LOSS).session
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(popart.popart_exception, match="No space left"):
        session.modelToHost(path)
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [(path.name, b"old")]


def test_damaged_and_straying_files_are_refused(linear, start, tmp_path):
    builder = linear()[0]
    (tmp_path / "cut.onnx").write_bytes(builder.getModelProto()[:-40])
    with pytest.raises(popart.popart_exception, match="Failed to load a ModelProto"):
        start(tmp_path / "cut.onnx", [Y])
    builder.saveInitializersExternally(["w"], tmp_path / "weights")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(builder.getModelProto())
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        popart.Builder(tmp_path / "inner" / "model.onnx")


@pytest.fixture
def exported(tmp_path):
    """A classifier as PyTorch exports it, with an open batch size and external weights."""
    layers = [torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 3)]
    module, path = torch.nn.Sequential(*layers), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.zeros(1, 4),),
            path,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=20,
            dynamo=False,
        )
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    return module, path


def test_an_exported_model_trains_as_in_torch_and_exports_again(exported, start, normal, tmp_path):
    (module, path), x, labels = exported, normal(5, 4), np.array([0, 1, 2, 1, 0])
    original = (tmp_path / "weights").read_bytes()
    builder = popart.Builder(path)
    y = builder.addInputTensor("INT64", [5], "y")
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax(["logits"]), y])
    with pytest.raises(popart.popart_exception, match="uses an unknown value 'batch'"):
        start(builder, [], loss)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo(x))
    running = start(builder, [], loss, keywords={"inputShapeInfo": shapes})
    running.run({"x": x, y: labels})
    running.session.modelToHost(tmp_path / "trained.onnx", outputs=["logits"])
    running.session.modelToHost(tmp_path / "whole.onnx")

    torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    trained = in_onnx_runtime(tmp_path / "trained.onnx", {"x": x[:2]})
    np.testing.assert_allclose(trained, module(torch.tensor(x[:2])).detach(), atol=1e-5)
    assert (tmp_path / "weights").read_bytes() == original


def test_an_exporters_scalars_are_trained_only_if_named(start, capsys):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        g (float[1] x) => (float[1] y) <float[1] w = {1}, float s = {2}> {
            t = Mul(x, w)  y = Mul(t, s)
        }""")
    named = popart.ConstSGD(0.5)
    named.insertSpecific("s", {})
    for optimizer, expected in [(popart.ConstSGD(0.5), 2), (named, 1.5)]:
        running = start(model, [], "y", optimizer)
        running.run({"x": np.float32([1])})
        assert (running.weight("w"), running.weight("s")) == (0, expected)
    assert capsys.readouterr().err.count("['s'] are taken as constants") == 1
