"""Where PopART differs from the standard, which it does only at opset 11 and below."""

import numpy as np
import pytest
import torch
from onnx import AttributeProto
from onnx_support import one_node, parse, run_captured, run_in_onnx_runtime
from torch.testing import assert_close

from abele.onnx import ModelError


@pytest.mark.parametrize(("opset", "shape"), [(11, (2, 3)), (12, (1, 1))])
def test_an_empty_list_of_axes(opset, shape):
    model, feed = one_node("ReduceSumSquare", [torch.ones(2, 3)], opset=opset)
    model.graph.node[0].attribute.add(name="axes", type=AttributeProto.INTS)
    assert run_captured(model, feed)[0].shape == shape


@pytest.mark.parametrize(("opset", "expected"), [(11, [1, 3]), (12, [3, 2])])
def test_which_end_conv_transpose_crops(opset, expected):
    inputs = [torch.tensor([[[1.0, 2]]]), torch.ones(1, 1, 2)]
    (y,) = run_captured(*one_node("ConvTranspose", inputs, opset=opset, output_shape=[2]))
    assert y.flatten().tolist() == expected


SCAN = """g (float[2, 3] x) => (y) {{
    y = Scan(x) <num_scan_inputs = 1, body = b ({} e) => (o) {{ o = Concat<axis = 0>(e, e) }}>
}}"""


@pytest.mark.parametrize(
    ("opset", "declared", "shape"), [(11, "", (4, 3)), (11, "float[3]", (2, 6)), (16, "", (2, 6))]
)
def test_an_untyped_scan_body_keeps_the_axis(opset, declared, shape):
    x = torch.randn(2, 3)
    (y,) = run_captured(parse(SCAN.format(declared), opset), {"x": x})
    assert_close(y, x.repeat(1, 2).view(shape))


def test_quantising_rounds_to_even_in_any_opset():
    model, feed = one_node(
        "DynamicQuantizeLinear", [np.float32([0.5, 2.5, 255])], opset=11, outputs=3
    )
    assert_close(run_captured(model, feed), run_in_onnx_runtime(model, feed))


def test_only_a_float_scalar_may_multiply_a_half():
    half = torch.full((2,), 1e-3, dtype=torch.float16)
    (y,) = run_captured(*one_node("Mul", [half, np.float32(1e5)], opset=11))
    assert_close(y, torch.full_like(half, 100))
    with pytest.raises(ModelError, match="incompatible types FLOAT16 and FLOAT"):
        run_captured(*one_node("Mul", [half, torch.ones(2)], opset=11))


def test_the_first_resize_rounds_down_where_it_shrinks():
    inputs = [torch.arange(10.0), np.float32([0.6])]
    (y,) = run_captured(*one_node("Resize", inputs, opset=10, constants=[1]))
    assert y.tolist() == [0, 1, 3, 5, 6, 8]
