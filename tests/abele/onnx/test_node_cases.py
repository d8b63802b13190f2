"""ONNX's own node tests: those with plain numeric tensors, captured and replayed."""

import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from onnx_support import compute, run_captured, run_eagerly

from abele.onnx import Interpreter, TensorType, from_numpy, read_tensor, write_tensor
from abele.onnx.graph import Reader, opset_versions

pytestmark = pytest.mark.long

EXPECTED_FAILURES = {
    r"(adagrad|adam|momentum|nesterov_momentum)": "a session's optimizer trains, not these ops",
    r"ai_onnx_ml_": "classical machine learning is not supported",
    r"(image_decoder|tfidfvectorizer)_": "decoding images and text is not supported",
    r"dequantizepacked_": "GGUF's block formats are not supported",
    r"(bernoulli|training_dropout(_default)?(_mask)?$)": "expects NumPy's random numbers",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts places beyond the padding, unlike ONNX Runtime and PyTorch"
    ),
}


def _is_numeric(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(TensorType.from_proto(value.type) for value in values)


def _parameter(case):
    reasons = [why for name, why in EXPECTED_FAILURES.items() if re.match(name, case.name[5:])]
    return pytest.param(case, id=case.name, marks=[pytest.mark.xfail(reason=r) for r in reasons])


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [case for case in collect_testcases(None) if _is_numeric(case)]


def _tensor(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return read_tensor(value) if is_proto else from_numpy(np.asarray(value))


def prepared(case):
    """The model and its feed, with the inputs that decide shapes made into initializers."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [value.name for value in model.graph.input]
    feed = dict(zip(names, map(_tensor, case.data_sets[0][0]), strict=True))
    static = Reader(opset_versions(model.opset_import)).graph(model.graph).static
    model.graph.initializer.extend(write_tensor(n, feed.pop(n)) for n in names if n in static)
    return model, feed


@pytest.mark.parametrize("case", list(map(_parameter, CASES)))
def test_node_case(case):
    model, feed = prepared(case)
    # An expanded case repeats another as dozens of simple ops, which are slow to capture.
    results = (run_eagerly if "_expanded" in case.name else run_captured)(model, feed)
    narrow = Interpreter(model).narrow
    for result, expected in zip(results, map(_tensor, case.data_sets[0][1]), strict=True):
        assert result.dtype == narrow(expected.dtype)
        rtol, atol = case.rtol, max(case.atol, 1e-6)
        if expected.dtype in (torch.float16, torch.bfloat16):
            rtol, atol = 2 * torch.finfo(expected.dtype).eps, 1e-3
        if not expected.is_floating_point():
            assert result.tolist() == expected.tolist()
        torch.testing.assert_close(
            result.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True
        )


def _one_case_for_each_op():
    chosen = {}
    for case in CASES:
        first = case.model.graph.output[0].type.tensor_type.elem_type
        if first == onnx.TensorProto.FLOAT and not _parameter(case).marks:
            chosen.setdefault(case.model.graph.node[0].op_type, case)
    return [_parameter(case) for case in chosen.values() if "_expanded" not in case.name]


@pytest.mark.parametrize("case", _one_case_for_each_op())
def test_captured_gradients_are_the_eager_ones(case):
    model, feed = prepared(case)
    interpreter = Interpreter(model)
    floats = [x.requires_grad_() for x in feed.values() if x.dtype == torch.float32]
    name = interpreter.outputs[0]
    y = interpreter.run(feed, [name])[name]
    seed = torch.randn(y.shape)

    def gradients(*inputs):
        y = interpreter.run(dict(zip(feed, inputs, strict=True)), [name])[name]
        wanted = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad((y * seed).sum(), wanted, materialize_grads=True)

    if not (floats and y.requires_grad):
        pytest.skip("the result has no gradient")
    captured = compute(gradients, *feed.values())
    torch.testing.assert_close(
        captured, gradients(*feed.values()), equal_nan=True, rtol=1e-4, atol=1e-4
    )


def test_at_most_a_tenth_are_expected_to_fail():
    assert sum(bool(_parameter(case).marks) for case in CASES) < len(CASES) / 10
