import inspect
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import popart
import popart_core


@pytest.fixture
def builder():
    return popart.Builder()


def test_ids_come_from_scopes_and_op_types(builder):
    first, second = (builder.addInputTensor("FLOAT", [2]) for _ in range(2))
    with builder.nameScope("a"), builder.nameScope("b"):
        scoped = builder.aiOnnx.add([first, second], "only the node's name")
        weight = builder.addInitializedInputTensor(np.ones(2, np.float32))
    child = builder.createSubgraphBuilder()
    inner = child.aiOnnx.add([first, second])
    outer = builder.aiOnnx.add([first, second])
    assert [first, second, scoped, weight] == ["input", "input/1", "a/b/Add:0", "a/b/init_input"]
    assert [inner, outer] == ["Add:0", "Add:0/1"]
    assert builder.getValueTensorIds() == [scoped, outer]


@pytest.mark.parametrize(
    ("opset", "op", "parameters"),
    [
        (6, "add", "args axis broadcast"),
        (7, "add", "args"),
        (10, "conv", "args dilations group kernel_shape pads strides"),
        (
            10,
            "maxpool",
            "args num_outputs kernel_shape ceil_mode dilations pads storage_order strides",
        ),
        (9, "slice", "args ends starts axes"),
        (11, "logical_if", "args num_outputs else_branch then_branch"),
        (10, "randomuniform", "shape dtype high low seed"),
        (20, "gelu", "args approximate"),
    ],
)
def test_methods_follow_the_schemas(opset, op, parameters):
    method = getattr(popart.Builder(opsets={"ai.onnx": opset}).aiOnnx, op)
    expected = [*parameters.split(), "debugContext"]
    assert list(inspect.signature(method).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("opset", range(6, 12))
def test_every_op_of_an_opset_has_a_method(opset):
    ops = getattr(popart.Builder(), f"aiOnnxOpset{opset}")
    assert len(dir(ops)) > 80
    assert all(callable(getattr(ops, name)) for name in dir(ops))


def test_the_first_opset_used_is_kept(builder):
    builder.aiOnnxOpset8.relu([builder.addInputTensor("FLOAT", [1])])
    assert repr(builder.aiOnnx) == "AiOnnx8"
    assert onnx.load_from_string(builder.getModelProto()).ir_version == 3
    with pytest.raises(RuntimeError, match="already defined as 8"):
        _ = builder.aiOnnxOpset9


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda b, x: b.aiOnnx.add([x]), "invalid number of inputs 1"),
        (lambda b, x: b.aiOnnx.dropout([x], 3), "invalid number of outputs 3"),
        (lambda b, x: b.aiOnnx.relu(["y"]), "Unknown tensor 'y'"),
        (lambda b, x: b.aiOnnx.conv([x, x], strides=[1]), "Length of strides vector 1"),
        (lambda b, x: b.aiOnnx.conv([x, x], kernel_shape=[2, 2]), r"\[2 2\], does not match"),
        (lambda b, x: b.aiOnnx.maxpool([x], 1, [9, 9]), r"output shape: \[-4 -4\]"),
        (lambda b, x: b.aiOnnx.pad([x], [1, 1]), r"Padding vector \(length 2\)"),
        (lambda b, x: b.aiGraphcore.subsample([x], [1, 0]), "0 stride at index 1"),
        (lambda b, x: b.aiGraphcore.multiconv([[x]]), "at least two inputs"),
        (lambda b, x: b.aiGraphcore.call([x], 1, b.createSubgraphBuilder()), "number of inputs"),
        (lambda b, x: b.addInputTensor("FLOAT", [-1]), "non-negative"),
        (lambda b, x: b.addInputTensor("REAL", [1]), "no ONNX type REAL"),
        (lambda b, x: b.customOp("A", 1, "b", [x], {"c": {}}), "Invalid type provided"),
    ],
)
def test_a_mistake_is_caught_and_adds_nothing(builder, add, message):
    x = builder.addInputTensor("FLOAT", [1, 1, 4, 4])
    with pytest.raises(popart.popart_exception, match=message):
        add(builder, x)
    assert builder.getValueTensorIds() == []
    assert builder.getInputTensorIds() == [x]


def test_a_loaded_model_keeps_its_opset(linear):
    builder = popart.Builder(linear(opset=9)[0].getModelProto(), opsets={"ai.onnx": 11})
    builder.aiOnnx.softmax(["x"], axis=1)
    assert [
        each.version for each in onnx.load_from_string(builder.getModelProto()).opset_import
    ] == [9]
    builder = popart.Builder(linear(opset=13)[0].getModelProto(), opsets={"ai.onnx": 11})
    with pytest.raises(popart.popart_exception, match="cannot join a model of opset 13"):
        builder.aiOnnx.softmax(["x"])


def test_a_subgraph_cannot_use_an_op_that_its_model_would_read_otherwise(builder):
    x = builder.aiOnnxOpset10.relu([builder.addInputTensor("FLOAT", [2, 3, 4])])
    with pytest.raises(popart.popart_exception, match="cannot join a model of opset 10"):
        builder.createSubgraphBuilder().aiOnnxOpset13.softmax([x])


def test_arguments_of_the_wrong_type_show_the_signature(builder):
    with pytest.raises(TypeError, match=r"softmax\(\): incompatible(.|\n)*softmax\(args, axis"):
        builder.aiOnnx.softmax([builder.addInputTensor("FLOAT", [2])], "last")


def test_shapes_are_known_at_once_and_after_loading(builder):
    x = builder.addInputTensor("FLOAT16", [2, 6])
    y = builder.reshape_const(builder.aiOnnx, [x], [3, -1])
    z = builder.aiGraphcore.subsample([y], [1, 2])
    for each in (builder, popart.Builder(builder.getModelProto())):
        assert each.getTensorShape(z) == [3, 2]
        assert each.getTensorDtypeString(z) == "float16"


def test_a_loss_has_a_type_even_after_an_open_shape(builder):
    builder.aiOnnx.relu([builder.addInputTensor("FLOAT", [2, 3])])
    model = onnx.load_from_string(builder.getModelProto())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    loaded = popart.Builder(model)
    assert loaded.getTensorShape(loaded.aiGraphcore.l1loss(["Relu:0"], 1)) == []


def test_annotations_mark_nodes_and_nest(builder):
    x = builder.addInputTensor("FLOAT", [2])
    with builder.virtualGraph(1), builder.pipelineStage(4):
        with builder.virtualGraph(0):
            inner = builder.aiOnnx.relu([x])
        outer = builder.aiOnnx.relu([x])
    plain = builder.aiOnnx.relu([x])
    assert [builder.getVirtualGraph(id) for id in (inner, outer)] == [0, 1]
    assert builder.getPipelineStage(inner) == 4
    assert not builder.hasVirtualGraph()
    assert not builder.hasVirtualGraph(plain)
    builder.addNodeAttribute("sizes", [1.5, 2], {plain})
    assert builder.getFloatVectorNodeAttribute("sizes", {plain}) == [1.5, 2]
    with pytest.raises(popart.popart_exception, match="is not an integer"):
        builder.getInt64NodeAttribute("sizes", {plain})


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_a_saved_model_loads_in_onnx_runtime(tmp_path, normal, opset):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    weight, data = normal(4, 3).T, normal(2, 3)
    y = builder.aiOnnx.matmul(
        [builder.addInputTensor("FLOAT", [2, 3]), builder.addInitializedInputTensor(weight)]
    )
    for _ in range(2):
        with builder.virtualGraph(0):
            y = builder.aiOnnx.tanh([y], "the same name twice")
    builder.addOutputTensor(y)
    builder.saveModelProto(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    [result] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": data})
    np.testing.assert_allclose(result, np.tanh(np.tanh(data @ weight)), atol=1e-6)


def test_subgraphs_use_outer_tensors_and_pass_gradients(builder, start, normal):
    value = normal(3)
    x, w = builder.addInputTensor("FLOAT", [3]), builder.addInitializedInputTensor(value)
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.mul([body.addUntypedInputTensor(), w]))
    [once] = builder.aiGraphcore.call([x], 1, body)
    [twice] = builder.aiGraphcore.call([once], 1, body)
    loss = builder.aiGraphcore.identityloss([twice], popart.ReductionType.Sum)
    data = normal(3)
    anchors = start(builder, [f"Gradient___{w}"], loss).run({x: data})
    np.testing.assert_allclose(anchors[f"Gradient___{w}"], 2 * value * data, rtol=1e-6)


def test_a_custom_op_comes_from_torch_library(builder, start):
    library = torch.library.Library("com_builder", "FRAGMENT")
    library.define("Power(Tensor x, int exponent) -> Tensor")
    library.impl("Power", lambda x, exponent: x**exponent, "CompositeImplicitAutograd")
    x = builder.addInputTensor("FLOAT", [2])
    [y] = builder.customOp("Power", 1, "com.builder", [x], {"exponent": 3})
    assert start(builder, [y]).run({x: np.float32([2, 3])})[y].tolist() == [8, 27]


def test_debug_infos_name_the_line_that_added_an_op(builder, tmp_path):
    popart.initializePoplarDebugInfo(tmp_path / "debug.json")
    builder.aiOnnx.relu([builder.addInputTensor("FLOAT", [1])], "mine")
    popart.closePoplarDebugInfo()
    log = json.loads((tmp_path / "debug.json").read_text())
    [context] = log["contexts"]
    assert log["stringTable"][context["name"]] == "mine"
    assert log["stringTable"][context["location"]["fileName"]] == __file__


def test_the_lists_of_ops_do_not_overlap():
    supported = set(popart.getSupportedOperations(False))
    assert popart.OperatorIdentifier("ai.onnx", "Conv", 11) in supported
    assert supported.isdisjoint(popart.getUnsupportedOperations(10))
    assert {op.domain for op in set(popart.getSupportedOperations(True)) - supported} == {"abele"}
    relu = popart.getSupportedOperationsDefinition()[
        popart.OperatorIdentifier("ai.onnx", "Relu", 6)
    ]
    assert popart.DataType.FLOAT16 in relu.inputs[0].supportedTensors
    assert "StringNormalizer" in {op.type for op in popart.getUnsupportedOperations(10)}


def test_popart_core_has_the_same_names():
    assert popart_core.Builder is popart.Builder
    assert popart_core.reservedDefaultStepPrefix() == "step___default___"
