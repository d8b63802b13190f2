"""Models whose inner shapes depend on data, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from onnx_support import one_node, parse, run_captured, run_eagerly, run_in_onnx_runtime
from torch.testing import assert_close

import popart
from abele.capture import trace
from abele.errors import Fault
from abele.ir.graph import calls
from abele.onnx import Interpreter, ModelError

# The first result is `y[y < 0] = 0` as torch.onnx.export writes it.
MANY = """g (float[b, 4] x) => (float[b, 4] clipped, float[4] rows, float[b, 4] scaled,
        float[b, 2] window, float branch, float[1] trips, float[1] called, float[3, 4] looped)
    <float zero = {0}, int64[1] flat = {-1}, int64[1] first = {0}, int64[1] one = {1},
     int64[1] two = {2}, int64 column = {0}, bool go = {1}, int64 three = {3}> {
    negative = Less(x, zero)
    places = NonZero(negative)
    tuples = Transpose(places)
    line = Reshape(negative, flat)
    ones = Cast<to = 7>(line)
    count = ReduceSum(ones)
    zeros = Expand(zero, count)
    clipped = ScatterND(x, tuples, zeros)

    chosen = Gather<axis = 1>(negative, column)
    kept = Compress<axis = 0>(x, chosen)
    rows = ReduceSum<keepdims = 0>(kept, first)

    picked = GatherND(x, tuples)
    signs = Sign(x)
    distinct = Unique(signs)
    both = Concat<axis = 0>(picked, distinct)
    total = ReduceSum(both)
    scaled = Mul(x, total)

    start = Mod(count, two)
    end = Add(start, two)
    window = Slice(x, start, end, one)

    odd = Equal(start, one)
    either = If(odd) <then_branch = t () => (float[?] r) { r = Reshape(x, flat) },
                      else_branch = e () => (float[?] r) { r = Neg(rows) }>
    branch = ReduceMax<keepdims = 0>(either)

    n = Squeeze(count)
    steps = Loop(n, go) <body = l (int64 i, bool c) => (bool again, float s) {
        again = Less(i, three)
        s = Cast<to = 1>(i)
    }>
    shifted = Exp(steps)
    trips = ReduceSum(shifted)

    inside = local.Negatives(x)
    called = ReduceSum(inside)

    looped = Loop(three, go) <body = m (int64 i, bool c) => (bool again, float[4] s) {
        again = Identity(c)
        some = Compress<axis = 0>(x, chosen)
        s = ReduceSum<keepdims = 0>(some, first)
    }>
}
<domain: "local", opset_import: ["": 18]>
Negatives (a) => (r) {
    z = Constant<value_float = 0.0>()
    m = Less(a, z)
    p = NonZero(m)
    t = Transpose(p)
    r = GatherND(a, t)
}"""


def session_for(model, anchors, **training):
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [3, 4]))
    kind = popart.TrainingSession if training else popart.InferenceSession
    session = kind(
        fnModel=model.SerializeToString(),
        dataFlow=popart.DataFlow(1, anchors),
        deviceInfo=popart.DeviceManager().createCpuDevice(),
        inputShapeInfo=shapes,
        **training,
    )
    session.prepareDevice()
    session.weightsFromHost()

    def run(x):
        arrays = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": x.numpy()}, arrays))
        return [torch.from_numpy(arrays[name]) for name in anchors]

    return run


def test_one_session_runs_any_data(backend):
    model = parse(MANY, domains=["local"])
    run = session_for(model, [each.name for each in model.graph.output])
    for x in (*torch.randn(4, 3, 4), torch.rand(3, 4), -torch.rand(3, 4)):
        assert_close(run(x), run_in_onnx_runtime(model, {"x": x}))


TRAINED = """g (float[b, 4] x) => (float loss) <float[4] w = {1, -2, 3, 0.5}, float zero = {0},
        float[2] scales = {1, 2}> {
    product = Mul(x, w)
    y = Resize(product, "", scales)
    positive = Greater(y, zero)
    places = NonZero(positive)
    tuples = Transpose(places)
    picked = GatherND(y, tuples)
    squares = Mul(picked, picked)
    loss = ReduceSum<keepdims = 0>(squares)
}"""


def test_weights_before_such_shapes_are_trained(backend):
    model = parse(TRAINED)
    assert Interpreter(model).static == {"scales"}
    run = session_for(model, ["loss", "w"], loss="loss", optimizer=popart.ConstSGD(0.01))
    w = torch.tensor([1, -2, 3, 0.5], requires_grad=True)
    for x in (*torch.randn(2, 3, 4), torch.zeros(3, 4)):
        loss = 2 * (x * w).relu().square().sum()
        w = w - 0.01 * torch.autograd.grad(loss, w)[0]
        assert_close(run(x), [loss, w])


def test_only_the_nodes_that_need_it_are_uncompiled():
    text = """g (float[4] x) => (float[1] y) {
        a = Sin(x) c = Cast<to = 9>(x) k = Compress(a, c) e = Exp(k) s = ReduceSum(e) y = Cos(s)
    }"""
    graph = trace(lambda x: Interpreter(parse(text)).run({"x": x}, ["y"])["y"], torch.ones(4))
    names = {node.target.__name__.partition(".")[0] for node in calls(graph)}
    assert {"sin", "uncompiled", "cos"} <= names
    assert "exp" not in names


def test_a_result_needs_a_fixed_shape():
    text = "g (float[3] x) => (int64[1, {}] y) {{ y = NonZero(x) }}"
    with pytest.raises(ModelError, match=r"result 'y' is not known to be fixed.*NonZero"):
        run_captured(parse(text.format("n")), {"x": torch.ones(3)})
    declared = parse(text.format(2))
    assert run_captured(declared, {"x": torch.tensor([1.0, 0, 2])})[0].tolist() == [[0, 2]]
    with pytest.raises(Fault, match=r"'y' has the shape \[1 3\] .* \[1 2\]"):
        run_captured(declared, {"x": torch.ones(3)})


def test_random_numbers_need_fixed_shapes():
    text = """g (float[3] x) => (float[1] y) {
        u = Unique(x) r = RandomUniformLike(u) y = ReduceSum(r)
    }"""
    with pytest.raises(ModelError, match=r"RandomUniformLike.* needs static shapes"):
        run_captured(parse(text), {"x": torch.ones(3)})


@pytest.mark.parametrize("seed", range(12))
def test_unique_and_non_max_suppression(seed):
    rng = np.random.default_rng(seed)
    x, axis = np.float32(rng.integers(3, size=(6, 2))), {"axis": seed % 3 - 1} if seed < 9 else {}
    boxes, scores = np.float32(rng.random((2, 20, 4))), np.float32(rng.random((2, 3, 20)))
    limits = np.int64([seed]), np.float32([0.2]), np.float32([0.3])
    for case in (
        one_node("Unique", [x], outputs=4, sorted=seed % 2, **axis),
        one_node("NonMaxSuppression", [boxes, scores, *limits], center_point_box=seed % 2),
    ):
        assert_close(run_eagerly(*case), run_in_onnx_runtime(*case))
