import pytest
import torch
from onnx_support import parse, run_captured, run_eagerly, run_in_onnx_runtime
from torch.testing import assert_close

from abele.capture import trace
from abele.errors import Fault
from abele.onnx import Interpreter, ModelError

BRANCH = """g (bool c, float[2] x) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] r) { r = Mul(x, x) },
               else_branch = e () => (float[2] r) { r = Sqrt(x) }>
}"""
DOUBLING = """g (float x, float limit) => (float y, float[?] steps) <int64 n = {5}, bool go = {1}> {
    y, steps = Loop(n, go, x) <body = b (int64 i, bool c, float a) => (again, d, s) {
        d = Add(a, a)
        again = Less(d, limit)
        s = Cast<to = 1>(i)
    }>
}"""


@pytest.mark.parametrize("condition", [False, True])
def test_if(condition, backend):
    model, feed = parse(BRANCH), {"c": torch.tensor(condition), "x": torch.tensor([4.0, 9.0])}
    assert_close(run_captured(model, feed), run_in_onnx_runtime(model, feed))


MISFIT = """g (bool c, float[2] x) => (float[2] y) <float[3] w = {{1, 2, 3}}> {{
    y = If(c) <then_branch = t () => (r) {{ {} }}, else_branch = e () => (r) {{ {} }}>
}}"""


@pytest.mark.parametrize("fits", [False, True])
def test_a_branch_that_cannot_run_is_an_error_only_when_it_is_taken(fits, backend):
    sides = ["r = Add(x, w)", "r = Neg(x)"]
    model, x = parse(MISFIT.format(sides[fits], sides[not fits])), torch.ones(2)
    assert_close(run_captured(model, {"c": torch.tensor(fits), "x": x}), [-x])
    with pytest.raises(Fault, match=f"took its {'else' if fits else 'then'}_branch.*Add"):
        run_captured(model, {"c": torch.tensor(not fits), "x": x})


def test_one_branch_must_be_able_to_run():
    model = parse(MISFIT.format("r = Add(x, w)", "r = Mul(x, w)"))
    with pytest.raises(ModelError, match="Mul"):
        run_captured(model, {"c": torch.tensor(True), "x": torch.ones(2)})


def test_the_branch_not_taken_leaves_the_gradient_alone():
    x = torch.tensor([-1.0, 0.0], requires_grad=True)
    (y,) = run_eagerly(parse(BRANCH), {"c": torch.tensor(True), "x": x})
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [-2, 0]


def test_a_constant_condition_allows_branches_of_different_shapes():
    text = """g (float[1, 2] x) => (float[?] y) <int64 two = {2}> {
        n = Size(x)
        c = Equal(n, two)
        y = If(c) <then_branch = t () => (r) { r = Squeeze(x) },
                   else_branch = e () => (r) { r = Identity(x) }>
    }"""
    assert run_captured(parse(text), {"x": torch.ones(1, 2)})[0].shape == (2,)


@pytest.mark.parametrize("run", [run_eagerly, run_captured])
@pytest.mark.parametrize(
    ("limit", "final", "steps"), [(99, 32, [0, 1, 2, 3, 4]), (5, 8, [0, 1, 2, 0, 0])]
)
def test_a_loop_stops_when_its_condition_fails(run, limit, final, steps):
    y, taken = run(parse(DOUBLING), {"x": torch.tensor(1.0), "limit": torch.tensor(float(limit))})
    assert (y.item(), taken.tolist()) == (final, steps)


WHILE = """g (float x, int64 n) => (float y) <bool go = {1}, float limit = {100}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, float a) => (bool again, float d) {
        d = Mul(a, x)
        again = Less(d, limit)
    }>
}"""


@pytest.mark.parametrize("trips", [0, 2, 2**63 - 1])
def test_a_trip_count_from_the_data(trips):
    model, feed = parse(WHILE), {"x": torch.tensor(3.0), "n": torch.tensor(trips)}
    assert_close(run_captured(model, feed), run_in_onnx_runtime(model, feed))


def test_gradients_need_a_constant_trip_count():
    interpreter = Interpreter(parse(WHILE))

    def slope(x, n):
        return torch.autograd.grad(interpreter.run({"x": x, "n": n})["y"], x)[0]

    x, n = torch.tensor(3.0, requires_grad=True), torch.tensor(2)
    assert slope(x, n).item() == 27
    with pytest.raises(ModelError, match="constant trip count for gradients"):
        trace(slope, x, n)


def test_a_loop_whose_shapes_change_is_unrolled():
    text = """g (float[4] x) => (float y) <int64 n = {3}, int64[1] zero = {0}, float s = {0}> {
        y = Loop(n, , s) <body = b (int64 i, bool c, float a) => (bool c, float d) {
            start = Unsqueeze(i, zero)
            end = Shape(x)
            tail = Slice(x, start, end)
            total = ReduceSum<keepdims = 0>(tail)
            d = Add(a, total)
        }>
    }"""
    assert run_captured(parse(text), {"x": torch.tensor([1.0, 2, 3, 4])})[0].item() == 26


def test_scan_axes_and_directions():
    text = """g (float[2] s, float[2, 3] x) => (float[2] y, float[2, 3] z) {
        y, z = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] a, float[2] e) => (float[2] d, float[2] o) {
                m = Mul(a, s)
                d = Add(m, e)
                o = Neg(d)
            }>
    }"""
    model, feed = parse(text), {"s": torch.randn(2), "x": torch.randn(2, 3)}
    assert_close(run_captured(model, feed), run_in_onnx_runtime(model, feed))


def test_packed_data_block():
    text = """g (float[5] x, uint32[2] offsets, uint32[2] lengths) => (float[6] y) {
        y = ai.graphcore.PackedDataBlock(x, offsets, lengths, offsets, lengths)
            <maxSequenceLengths = [4], resultSize = 6, callbackBatchSize = 1,
             callback = b (a) => (r) { s = ReduceSum(a) r = Add(a, s) }>
    }"""
    offsets, lengths = torch.tensor([[0, 2], [2, 3]]).to(torch.uint32)
    feed = {"x": torch.arange(5.0), "offsets": offsets, "lengths": lengths}
    assert run_captured(parse(text, 11), feed)[0].tolist() == [1, 2, 11, 12, 13, 0]


def test_an_initializer_cannot_be_updated_in_a_branch():
    text = """g (bool c, float x) => (float y) <float w = {0}> {
        y = If(c) <then_branch = t () => (r) { r = ai.graphcore.CopyVarUpdate(w, x) },
                   else_branch = e () => (r) { r = Neg(x) }>
    }"""
    with pytest.raises(ModelError, match="inside If, Loop or Scan"):
        run_captured(parse(text), {"c": torch.tensor(True), "x": torch.tensor(1.0)})
