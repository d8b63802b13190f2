import numpy as np
import onnx
import pytest

import popart


def transformed(builder, edit):
    transformer = popart.GraphTransformer(builder.getModelProto())
    edit(transformer)
    return transformer.getModelProto()


def test_floats_become_halves(linear, start, normal):
    builder, w = linear()
    x = normal(2, 3).astype(np.float16)
    y = start(transformed(builder, lambda t: t.convertFloatsToHalfs()), ["MatMul:0"]).run({"x": x})
    assert y["MatMul:0"].dtype == np.float16
    np.testing.assert_allclose(y["MatMul:0"], x @ w, atol=5e-3)


def test_an_integer_that_does_not_fit_is_clipped_only_on_request():
    builder = popart.Builder()
    builder.addInitializedInputTensor(np.array([5, 2**40]))
    with pytest.raises(popart.popart_exception, match="does not fit"):
        transformed(builder, lambda t: t.convertINT64ToINT32())
    model = onnx.load_from_string(transformed(builder, lambda t: t.convertINT64ToINT32(clip=True)))
    assert list(model.graph.initializer[0].int32_data) == [5, 2**31 - 1]


def test_a_constant_is_not_trained(linear, start, normal):
    model = transformed(linear()[0], lambda t: t.convertInitializersToConstants(["w"]))
    running, x = start(model, ["MatMul:0"], "ReduceSumSquare:0"), {"x": normal(2, 3)}
    np.testing.assert_array_equal(running.run(x)["MatMul:0"], running.run(x)["MatMul:0"])


def test_unused_inputs_are_removed(linear):
    builder, _ = linear()
    builder.addInitializedInputTensor(np.ones(1, np.float32))
    builder.addInputTensor("FLOAT", [1])
    model = transformed(builder, lambda t: t.removeUnusedInputs())
    assert popart.Builder(model).getInputTensorIds() == ["x", "w"]


@pytest.mark.parametrize("opset", [10, 15])
def test_batch_norm_is_prepared_for_training(start, normal, opset):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    x = builder.addInputTensor("FLOAT", [4, 2, 3])
    parameters = [builder.addInitializedInputTensor(np.ones(2, np.float32)) for _ in range(4)]
    [y] = builder.aiOnnx.batchnormalization([x, *parameters], 1)
    loss, data = builder.aiGraphcore.l1loss([y], 1), normal(4, 2, 3)
    frozen = start(builder, [], loss)
    running = start(transformed(builder, lambda t: t.prepareNodesForTraining()), [], loss)
    for each in (frozen, running):
        each.run({x: data})
    np.testing.assert_array_equal(frozen.weight(parameters[2]), 1)
    np.testing.assert_allclose(running.weight(parameters[2]), 0.9 + 0.1 * data.mean((0, 2)), 1e-6)
