from contextlib import contextmanager

import pytest
import torch
from onnx import defs
from onnx_support import TRAINING, parse, run_captured, run_eagerly

from abele.errors import Fault
from abele.onnx import Interpreter, ModelError, TensorType, supported_ops
from abele.onnx.graph import ADVISORY_ATTRIBUTES
from abele.onnx.registry import ONNX, find_op

CHAIN = """g (float[2] x, float[2] unused) => (float[2] y) <float[2] w = {2, 3}> {
    a = Mul(x, w)
    y = Relu(a)
    b = Neg(unused)
}"""
X = torch.tensor([1.0, -1.0])


def test_only_what_is_wanted_runs():
    interpreter = Interpreter(parse(CHAIN))
    assert interpreter.needed(["y"]) == {"x", "w", "a", "y"}
    values = interpreter.run({"x": X}, ["y"])
    assert {name: x.tolist() for name, x in values.items()} == {
        "x": [1, -1],
        "w": [2, 3],
        "a": [2, -3],
        "y": [2, 0],
    }
    with pytest.raises(ModelError, match="'unused' is needed"):
        interpreter.run({"x": X})
    with pytest.raises(ModelError, match="no tensors named"):
        interpreter.run({"x": X}, ["z"])


def test_hooks_replace_tensors_and_surround_nodes():
    seen = []

    @contextmanager
    def around(node):
        seen.append(node.op_type)
        yield

    def hook(name, x):
        return -x if name == "a" else x

    values = Interpreter(parse(CHAIN)).run({"x": X}, ["y"], hook=hook, around=around)
    assert (values["y"].tolist(), seen) == ([0, 3], ["Mul", "Relu"])


def test_gradients_reach_the_given_weights():
    w = torch.tensor([4.0, 5.0], requires_grad=True)
    Interpreter(parse(CHAIN)).run({"x": X, "w": w}, ["y"])["y"].sum().backward()
    assert w.grad.tolist() == [1, 0]


def test_all_unsupported_ops_are_listed_at_once():
    text = """g (float[2] x, bool c) => (float[2] y) {
        a = TfIdfVectorizer(x)
        b = com.absent.Twist(a)
        y = If(c) <then_branch = t () => (float[2] r) { r = Nonsense(b) },
                   else_branch = e () => (float[2] r) { r = Neg(b) }>
    }"""
    with pytest.raises(ModelError, match=r"Nonsense.*TfIdf.*com\.absent\.Twist.*torch\.library"):
        Interpreter(parse(text, domains=["com.absent"]))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(ModelError, match="Upgrade onnx"):
        Interpreter(parse(CHAIN, defs.onnx_opset_version() + 1))


def test_nodes_out_of_order_are_refused():
    with pytest.raises(ModelError, match=r"before anything defines them: \['a'\]"):
        Interpreter(parse("g (float[2] x) => (float[2] y) { y = Neg(a) a = Neg(x) }"))


def test_initializers_that_decide_shapes_are_static():
    text = """g (float[6] x) => (float[3, 2] y)
        <int64[1] rows = {3}, int64[1] one = {1}, float[2] w = {1, 2}, float[1] z = {0}> {
        columns = Shape(w)
        also = Mul(rows, one)
        shape = Concat<axis = 0>(also, columns)
        y = local.Fold(x, shape, z)
    }
    <domain: "local", opset_import: ["": 18]>
    Fold (a, s, b) => (c) { r = Reshape(a, s) c = Add(r, b) }"""
    model = parse(text, domains=["local"])
    assert Interpreter(model).static == {"rows", "one"}
    assert run_captured(model, {"x": torch.arange(6.0)})[0].tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("nodes", "static"),
    [
        ("n = CastLike(two, h) r = Range(zero, n, one) y = Add(h, r)", {"zero", "one", "two"}),
        ("s = local.Sizes(h) y = Reshape(h, s)", set()),
        (
            """s, k = ai.graphcore.Call<callee = f (a) => (b, c) { b = Shape(a) c = Neg(a) }>(h)
            y = Reshape(k, s)""",
            set(),
        ),
        (
            """s = If(yes) <then_branch = t () => (r) { r = Shape(h) },
                            else_branch = e () => (r) { r = Identity(all) }>
            y = Reshape(h, s)""",
            {"yes", "all"},
        ),
    ],
)
def test_a_weight_is_not_static_for_lending_its_shape_or_type(nodes, static):
    text = f"""g (float[2] x) => (float[2] y) <float[2] w = {{1, 2}}, bool yes = {{1}},
        float zero = {{0}}, float one = {{1}}, int64 two = {{2}}, int64[1] all = {{-1}}> {{
        h = Mul(x, w)
        {nodes}
    }}
    <domain: "local", opset_import: ["": 18]> Sizes (a) => (b) {{ b = Shape(a) }}"""
    model = parse(text, domains=["local"])
    assert Interpreter(model).static == static
    feed = {"x": X, "w": torch.tensor([3.0, 4.0])}
    assert run_captured(model, feed)[0].tolist() == run_eagerly(model, feed)[0].tolist()


def test_a_shape_from_the_data_is_refused():
    model = parse("g (float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    with pytest.raises(ModelError, match=r"Reshape:14 input 'shape'.*'s' depends on"):
        run_captured(model, {"x": torch.ones(6), "s": torch.tensor([2, 3])})


def test_an_ops_error_names_the_node():
    model = parse("g (float[2, 3] a, float[4] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    with pytest.raises(ModelError, match=r"Op\(ai.onnx.Concat:13, inputs=\[a, b\], outputs=\[y\]"):
        run_captured(model, {"a": torch.ones(2, 3), "b": torch.ones(4)})


@pytest.mark.parametrize("node", ["Conv(x)", "Conv(x, x)", "Add(, x)", "Loop(x)", "Flatten(x, x)"])
def test_a_malformed_node_is_named(node):
    model = parse(f"g (float[2] x) => (y) {{ y = {node} }}")
    with pytest.raises(ModelError, match=rf"Op\(ai.onnx.{node.split('(')[0]}"):
        run_captured(model, {"x": X})


def test_functions_take_attributes_defaults_and_missing_inputs():
    text = """g (float[2] x) => (float[2] a, float[2] b) {
        a = local.Leak<slope = 0.5>(x)
        b = local.Leak(x)
    }
    <domain: "local", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (x, low) => (y) {
        r = LeakyRelu<alpha: float = @slope>(x)
        y = Clip(r, low)
    }"""
    results = run_captured(parse(text, domains=["local"]), {"x": X})
    assert [each.tolist() for each in results] == [[1, -0.5], [1, -0.25]]


def test_a_recursive_function_is_refused():
    text = """g (float[2] x) => (float[2] y) { y = local.F(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]> F (x) => (y) { y = local.F(x) }"""
    with pytest.raises(ModelError, match="calls itself"):
        Interpreter(parse(text, domains=["local"]))


@pytest.mark.parametrize(
    ("opset", "dtype", "rounded"), [(11, torch.int32, [1, -3, 0]), (12, torch.int64, [0, -2, 0])]
)
def test_poparts_quirks_stop_at_opset_11(opset, dtype, rounded):
    model = parse(
        "g (float[3] x) => (int64[1] i, float[3] r) { i = ArgMax(x) r = Round(x) }", opset
    )
    index, result = run_captured(model, {"x": torch.tensor([0.5, -2.5, 0.49999997])})
    assert (index.dtype, result.tolist()) == (dtype, rounded)


def test_narrowing_never_wraps():
    model = parse("g (int64 x) => (int64 y) { y = Mul(x, x) }", 11)
    assert run_captured(model, {"x": torch.tensor(2**15)})[0].item() == 2**30
    with pytest.raises(Fault, match="does not fit in 32 bits"):
        run_captured(model, {"x": torch.tensor(2**16)})


def test_unsigned_arithmetic_keeps_its_type():
    model = parse("g (uint32[1] a, uint32[1] b) => (uint32[1] y) { y = Sub(a, b) }")
    a, b = torch.tensor([[1], [2]]).to(torch.uint32)
    (y,) = run_captured(model, {"a": a, "b": b})
    assert (TensorType.of(y), y.tolist()) == (TensorType.of(a), [2**32 - 1])


def test_running_statistics_are_updated_in_training_only():
    text = """g (float[4, 1, 1] x) => (float[4, 1, 1] z)
        <float[1] s = {1}, float[1] b = {0}, float[1] m = {0}, float[1] v = {1}> {
        y, m1, v1, m2, v2 = BatchNormalization<momentum = 0.5>(x, s, b, m, v)
        z, m3, v3, m4, v4 = BatchNormalization<momentum = 0.5>(x, s, b, m, v)
        unused = Neg(y)
    }"""
    interpreter = Interpreter(parse(text, 9))
    assert interpreter.updated == {"m", "v"}
    feed = {
        "x": torch.tensor([0.0, 0, 4, 4]).view(4, 1, 1),
        "m": torch.zeros(1),
        "v": torch.ones(1),
    }
    interpreter.run(feed)
    assert (feed["m"].item(), feed["v"].item()) == (0, 1)
    interpreter.run(feed, mode=TRAINING)
    assert (feed["m"].item(), feed["v"].item()) == pytest.approx((1.5, 3.25))
    assert interpreter.initializers["m"].item() == 0


def test_a_stored_value_is_for_the_next_run():
    text = """g (float[1] x) => (float[1] y) <float[1] count = {3}> {
        next = Add(count, x)
        stored = ai.graphcore.CopyVarUpdate(count, next)
        y = Mul(count, x)
    }"""
    x, count = torch.ones(1, requires_grad=True), torch.tensor([3.0])
    y = Interpreter(parse(text)).run({"x": x, "count": count}, ["y"])["y"]
    y.backward()
    assert (y.item(), x.grad.item(), count.item()) == (3, 3, 4)


def test_sequences_stay_inside_the_model():
    text = """g (float[2, 2] x) => (float[2] y) <int64 last = {-1}> {
        rows = SplitToSequence<keepdims = 0>(x)
        y = SequenceAt(rows, last)
    }"""
    feed = {"x": torch.arange(4.0).view(2, 2)}
    assert run_eagerly(parse(text), feed)[0].tolist() == [2, 3]
    with pytest.raises(ModelError, match="Only tensors can be results"):
        Interpreter(parse(text)).run(feed, ["rows"])


def test_every_attribute_of_the_standard_has_a_parameter():
    written = {op.name for op in supported_ops() if op.domain == ONNX}
    missing = set()
    for schema in defs.get_all_schemas_with_history():
        if not schema.domain and schema.name in written and schema.since_version <= 29:
            op = find_op(ONNX, schema.name, max(schema.since_version, 6))
            names = set(schema.attributes) - ADVISORY_ATTRIBUTES
            missing |= {(schema.name, name) for name in names if not op.parameter_for(name)}
    assert missing == {("Constant", "value_string"), ("Constant", "value_strings")}
