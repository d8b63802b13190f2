import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_support import INFERENCE, TRAINING, one_node, parse, run_captured
from scipy.interpolate import BSpline
from torch.testing import assert_close

from abele.onnx import Interpreter, Mode, ModelError


def run(op, *inputs, mode=INFERENCE, **options):
    results = run_captured(*one_node(op, inputs, domain="ai.graphcore", opset=11, **options), mode)
    return results if len(results) > 1 else results[0]


def softmax_loss(mode, labels, attributes=""):
    text = f"""g (float[3, 4] x, int32[3] labels) => (float loss) {{
        p = Softmax(x)
        loss = ai.graphcore.Nll<reduction = "Mean"{attributes}>(p, labels)
    }}"""
    x = torch.randn(3, 4, requires_grad=True)
    loss = Interpreter(parse(text, 11)).run({"x": x, "labels": labels}, mode=mode)["loss"]
    return x, loss, torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("fused", [False, True])
def test_nll_is_cross_entropy(fused):
    labels = torch.tensor([3, 1, 0])
    x, loss, gradient = softmax_loss(Mode(True, fuse_softmax_loss=fused), labels, ",ignoreIndex=1")
    expected = F.cross_entropy(x, labels, ignore_index=1)
    assert_close((loss, gradient), (expected, *torch.autograd.grad(expected, x)))


@pytest.mark.parametrize("unfused", [frozenset(), frozenset({"p"})])
def test_a_label_out_of_range_matches_no_class(unfused):
    x, loss, gradient = softmax_loss(Mode(True, unfused=unfused), torch.tensor([9, -1, 4]))
    assert loss.item() == pytest.approx(-math.log(1e-7))
    assert_close(gradient, torch.zeros(3, 4) if unfused else x.softmax(1) / 3)


def test_l1_loss():
    x = torch.randn(2, 3)
    assert_close(run("L1", x, reduction="Sum", **{"lambda": 0.5}), x.abs().sum() / 2)


def test_ctc_loss():
    log_p, targets = torch.randn(6, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 0]])
    lengths = torch.tensor([6, 4]), torch.tensor([2, 1])
    unsigned = [each.to(torch.uint32) for each in (targets, *lengths)]
    assert_close(run("Ctc", log_p, *unsigned), F.ctc_loss(log_p, targets, *lengths))


def test_a_wide_beam_finds_the_likeliest_labelling():
    log_p, totals = torch.randn(4, 1, 3).log_softmax(2), {}
    for path in itertools.product(range(3), repeat=4):
        labelling = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labelling] = totals.get(labelling, 0) + log_p[range(4), 0, path].sum().exp()
    best = max(totals, key=totals.get)
    score, length, labels = run("CtcBeamSearchDecoder", log_p, np.uint32([4]), outputs=3)
    assert tuple(labels[0, 0, : length.item()].tolist()) == best
    assert_close(score.exp().squeeze(), totals[best])


@pytest.mark.parametrize("strided", [False, True])
def test_group_normalization(strided):
    x, scale, bias = torch.randn(2, 6, 3), torch.randn(6), torch.randn(6)
    order = [0, 2, 4, 1, 3, 5] if strided else list(range(6))
    mode = Mode(strided_groups=strided)
    y, mean, inverse = run("GroupNormalization", x, scale, bias, num_groups=2, outputs=3, mode=mode)
    assert_close(y[:, order], F.group_norm(x[:, order], 2, scale[order], bias[order]))
    groups = x[:, order].reshape(4, -1)
    assert_close((mean, inverse), (groups.mean(1), (groups.var(1, correction=0) + 1e-5).rsqrt()))


def test_batch_normalization_has_torchs_running_variance():
    layer, x = torch.nn.BatchNorm1d(2).requires_grad_(False), torch.randn(3, 2, 4)
    inputs = layer.weight, layer.bias, layer.running_mean, layer.running_var
    y, mean, var, *_ = run("BatchNormalization", x, *inputs, outputs=5)
    assert_close((y, mean, var), (layer(x), layer.running_mean, layer.running_var))


def test_lstm_orders_its_gates_forget_input_candidate_output():
    x, weights, bias = torch.randn(3, 2, 4), torch.randn(4, 9, 5), torch.randn(4, 5)
    h, c = state = torch.randn(2, 2, 5)
    for step in x:
        forget, into, candidate, out = torch.cat([step, h], 1) @ weights + bias[:, None]
        c = forget.sigmoid() * c + into.sigmoid() * candidate.tanh()
        h = out.sigmoid() * c.tanh()
    assert_close(run("LSTM", x, weights, bias, state, outputs=2, output_full_sequence=0), [h, c])


def test_multi_conv():
    a, v, b, w = (
        torch.randn(1, 2, 5),
        torch.randn(3, 2, 2),
        torch.randn(1, 1, 4, 4),
        torch.randn(1, 1, 2, 2),
    )
    geometry = {"strides": [2, 1, 1], "inDilations": [1, 2, 2], "outPads": [1, 0, 0, 0, 0, 0]}
    first, second = run("MultiConv", a, v, None, b, w, outputs=2, **geometry)
    spread = torch.zeros(1, 1, 7, 7)
    spread[..., ::2, ::2] = b
    assert_close((first, second), (F.pad(F.conv1d(a, v, stride=2), (1, 0)), F.conv2d(spread, w)))


def test_dynamic_windows():
    x, part, offsets = torch.randn(4, 2, 5), torch.randn(2, 2, 3), np.uint32([1, 2])
    window = {"axes": [0, 2], "sizes": [2, 3]}
    assert_close(run("DynamicSlice", x, offsets, **window), x[1:3, :, 2:])
    for op, inputs, new in [
        ("DynamicUpdate", [part], part),
        ("DynamicAdd", [part], x[1:3, :, 2:] + part),
        ("DynamicZero", [], 0),
    ]:
        expected = x.clone()
        expected[1:3, :, 2:] = new
        assert_close(run(op, x, offsets, *inputs, **window), expected)


def test_sequence_slice():
    extents = np.uint32([[1, 2], [4, 0], [0, 2]])
    result = run("SequenceSlice", torch.arange(10.0, 16), -torch.ones(5), *extents)
    assert result.tolist() == [14, -1, 10, 11, -1]


@pytest.mark.parametrize(
    ("reduction", "expected"), [("sum", [-3, 0, 3]), ("max", [-1, 0, 3]), ("mul", [2, 1, 3])]
)
def test_scatter_reduce(reduction, expected):
    source = torch.tensor([[-1.0, 3, -2]] * 2)
    result = run("ScatterReduce", source, np.uint32([0, 2, 0]), axis_size=3, reduction=reduction)
    assert result.tolist() == [expected] * 2


def test_grouped_gather():
    x, indices = torch.randn(2, 3, 4), torch.tensor([[2, 0], [1, 1]])
    expected = torch.stack([x[0, :, [2, 0]], x[1, :, [1, 1]]])
    assert_close(run("GroupedGather", x, indices, axis=2, group_size=2), expected)


def test_reduce_median():
    x = torch.randn(3, 2, 4)
    values, indices = x.transpose(0, 1).flatten(1).median(1)
    assert_close(
        run("ReduceMedian", x, axes=[2, 0], keepdims=0, outputs=2), [values, indices.int()]
    )


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_spline_basis(degree):
    pseudo = torch.rand(5, 1)
    basis, index = run(
        "SplineBasis", pseudo, np.int32([6]), np.uint8([1]), degree=degree, outputs=2
    )
    places = pseudo[:, 0].double().numpy() * (6 - degree)
    expected = BSpline.design_matrix(places, np.arange(-degree, 7.0), degree).toarray()
    assert_close(torch.zeros(5, 6).scatter(1, index.long(), basis), torch.tensor(expected).float())


def test_shaped_dropout_drops_whole_rows_in_training_only():
    x = torch.ones(200, 3)
    assert_close(run("ShapedDropout", x, shape=[200, 1], ratio=0.75), x)
    y = run("ShapedDropout", x, shape=[200, 1], ratio=0.75, mode=TRAINING)
    assert {tuple(row) for row in y.tolist()} == {(0, 0, 0), (4, 4, 4)}
    assert 0.5 < y.mean() < 1.5


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("ShapedDropout", {"shape": [3], "ratio": 1.0}, r"interval \[0,1\)"),
        ("ShapedDropout", {"shape": [2]}, "incompatible input tensor and dropout shape"),
        ("Reverse", {"dimensions": [0, 0]}, "Dimension 0 appears multiple times"),
        ("ReduceMedian", {"axes": [1]}, r"Axis 1 is out of acceptable range \[-1, 0\]"),
        ("IdentityLoss", {"reduction": "Most"}, "reduction 'Most'"),
    ],
)
def test_bad_attributes(op, attributes, message):
    with pytest.raises(ModelError, match=message):
        run(op, torch.ones(3), **attributes)
