"""Random attributes and old opsets, which ONNX's node tests leave out, against ONNX Runtime."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from onnx_support import one_node, parse, run_captured, run_eagerly, run_in_onnx_runtime

from abele.onnx import ModelError


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def ints(rng, low, high, count):
    return rng.integers(low, high, count, endpoint=True).tolist()


def check(op, inputs, **options):
    model, feed = one_node(op, inputs, **options)
    pairs = zip(run_captured(model, feed), run_in_onnx_runtime(model, feed), strict=True)
    for result, expected in pairs:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def window(rng):
    rank = int(rng.integers(1, 4))
    attributes = {"kernel_shape": ints(rng, 2, 3, rank), "strides": ints(rng, 1, 3, rank)}
    if rng.random() < 0.3:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attributes["strides"] = ints(rng, 1, 2, rank)
    else:
        attributes |= {"pads": ints(rng, 0, 1, 2 * rank), "dilations": ints(rng, 1, 2, rank)}
    return normal(rng, 2, 4, *ints(rng, 5, 8, rank)), attributes


def test_conv(rng):
    x, attributes = window(rng)
    weight = normal(rng, 6, 2, *attributes["kernel_shape"])
    check("Conv", [x, weight, normal(rng, 6)], group=2, **attributes)


def test_conv_transpose(rng):
    x, attributes = window(rng)
    weight = normal(rng, 4, 3, *attributes["kernel_shape"])
    if "pads" in attributes:
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    check("ConvTranspose", [x, weight, normal(rng, 6)], group=2, **attributes)


@pytest.mark.parametrize("outputs", [1, 2])
def test_max_pool(rng, outputs):
    x, attributes = window(rng)
    ceil, order = ints(rng, 0, int("pads" in attributes), 2)
    check("MaxPool", [x], outputs=outputs, ceil_mode=ceil, storage_order=order, **attributes)


def test_average_pool(rng):
    x, attributes = window(rng)
    ceil, include = ints(rng, 0, int("pads" in attributes), 2)
    check("AveragePool", [x], opset=19, ceil_mode=ceil, count_include_pad=include, **attributes)


def test_slice(rng):
    bounds = [ints(rng, -9, 9, 2), ints(rng, -9, 9, 2), [2, -3], rng.choice([-3, -1, 1, 2], 2)]
    check("Slice", [normal(rng, 5, 2, 7), *bounds], opset=10, constants=[1, 2, 3, 4])


def test_pad(rng):
    mode = str(rng.choice(["constant", "reflect", "edge"]))
    check("Pad", [normal(rng, 4, 5)], opset=9, pads=ints(rng, 0, 3, 4), mode=mode, value=1.5)


def test_resize(rng):
    scales = np.float32([1, 1, *rng.choice([0.4, 0.7, 1.5, 2, 3.3], 2)])
    transformations = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    check(
        "Resize",
        [normal(rng, 1, 2, 10, 7), None, scales],
        constants=[2],
        mode=str(rng.choice(["linear", "cubic"])),
        coordinate_transformation_mode=str(rng.choice(transformations)),
    )


@pytest.mark.parametrize("scale", [0.3, 1 / 3, 0.6, 1.2, 2.2])
def test_nearest_resizing_by_a_scale_that_float32_cannot_hold(scale):
    inputs = [np.arange(20, dtype=np.float32)[None], None, np.float32([1, scale])]
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    (y,) = run_eagerly(*one_node("Resize", inputs, **how))
    exact = Fraction(scale).limit_denominator(10)
    assert y[0].tolist() == [place // exact for place in range(int(20 * exact))]


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_clipped_gates(op, gates):
    inputs = [torch.ones(4, 1, 2), torch.ones(1, gates, 2), torch.ones(1, gates, 1)]
    check(op, inputs, hidden_size=1, clip=0.5)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent(rng, op, gates):
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    ways, size = 1 + (direction == "bidirectional"), 3
    lengths = np.int32(ints(rng, 0, 4, 2)) if rng.random() < 0.4 else None
    inputs = [normal(rng, 4, 2, 5), normal(rng, ways, gates * size, 5)]
    inputs += [normal(rng, ways, gates * size, size), normal(rng, ways, 2 * gates * size)]
    inputs += [lengths, normal(rng, ways, 2, size)]
    attributes = {"direction": direction, "hidden_size": size}
    if op == "GRU":
        attributes["linear_before_reset"] = int(rng.random() < 0.6)
    if op == "LSTM":
        peepholes = normal(rng, ways, 3 * size) if rng.random() < 0.3 else None
        inputs += [normal(rng, ways, 2, size), peepholes]
    check(op, inputs, outputs=2 + (op == "LSTM"), **attributes)


def test_roi_align(rng):
    corners = rng.uniform(0, 6, (3, 2))
    rois = np.float32(np.hstack([corners, corners + rng.uniform(0.5, 8, (3, 2))]))
    check(
        "RoiAlign",
        [normal(rng, 2, 2, 9, 8), rois, np.array([1, 0, 1])],
        opset=int(rng.choice([10, 16])),
        sampling_ratio=int(rng.integers(3)),
        output_height=2,
        output_width=3,
    )


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmax_spans_the_trailing_axes(op):
    check(op, [torch.randn(2, 3, 4)], opset=11, axis=1)


def test_opset_6_broadcasts_from_an_axis():
    a, b = torch.randn(2, 3, 4), torch.randn(3)
    (y,) = run_eagerly(*one_node("Sub", [a, b], opset=6, broadcast=1, axis=1))
    assert torch.equal(y, a - b[:, None])


@pytest.mark.parametrize("op", ["Max", "Min", "Sum", "Mean"])
def test_many_inputs_broadcast_only_from_opset_8(op):
    inputs = [torch.randn(2, 3), torch.randn(3), torch.randn(2, 1)]
    check(op, inputs, opset=8)
    with pytest.raises(ModelError, match="only from opset 8"):
        check(op, inputs, opset=7)


def test_a_convolutional_block_compiles(backend):
    check("Conv", [torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)], pads=[1, 0, 0, 1])


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_zeros(op, gates):
    weights, start = torch.randn(1, gates, 1), [torch.ones(1, 2, 1)] * (1 + (op == "LSTM"))
    inputs = [torch.randn(3, 2, 1), weights, weights, None, np.int32([0, 2]), *start]
    check(op, inputs, outputs=1 + len(start), hidden_size=1)


def test_the_sign_of_nan_is_nan(backend):
    case = one_node("Sign", [np.float32([np.nan, -2, 0, np.inf])])
    torch.testing.assert_close(run_captured(*case), run_in_onnx_runtime(*case), equal_nan=True)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_torchs_default_dtype_changes_nothing(default):
    model = parse("""g (float[2] x) => (y, zeros, noise) <int64[1] two = {2}> {
        c = Constant<value_float = 1.001>()
        y = Mul(x, c)
        zeros = ConstantOfShape(two)
        noise = RandomUniform<shape = [50]>()
    }""")

    def run():
        torch.manual_seed(0)
        return run_eagerly(model, {"x": torch.ones(2, dtype=torch.float32)})

    expected = run()
    torch.set_default_dtype(default)
    try:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
