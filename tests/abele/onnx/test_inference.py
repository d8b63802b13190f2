import torch
from onnx import helper
from onnx_support import parse

from abele.onnx import Inference, TensorType

OPSETS = {"": 11, "ai.graphcore": 1}


def infer(text, **inputs):
    inference = Inference()
    for name, shape in inputs.items():
        inference.declare(name, TensorType(torch.float32, shape))
    for node in parse(f"g () => () {{ {text} }}").graph.node:
        inference.add(node, OPSETS)
    return inference


def test_symbolic_dimensions_pass_through_standard_ops():
    inference = infer("y = MatMul(a, b) i = ArgMax<axis = 1>(y)", a=("batch", 3), b=(3, 5))
    assert inference.type_of("i") == (torch.int64, ("batch", 1))


def test_shapes_are_folded():
    text = """s = Shape(x)
        order = Constant<value = int64[2] {1, 0}>()
        swapped = Gather(s, order)
        y = Reshape(x, swapped)"""
    assert infer(text, x=(2, 3)).type_of("y") == (torch.float32, (3, 2))


def test_graphcore_ops_are_run_on_shapes():
    inference = infer("v, i = ai.graphcore.ReduceMedian<axes = [0], keepdims = 0>(x)", x=(4, 3))
    assert inference.type_of("i") == (torch.int32, (3,))


def test_subgraphs_see_outer_tensors():
    text = "y = ai.graphcore.Call<callee = f (a) => (b) { b = MatMul(a, w) }>(x)"
    assert infer(text, x=(2, 3), w=(3, 7)).type_of("y") == (torch.float32, (2, 7))


def test_faults_leave_types_unknown():
    inference = infer("y = MatMul(x, x) z = Neg(y) n = Nonsense(x)", x=(2, 3))
    assert [inference.type_of(name) for name in "yzn"] == [None] * 3


def test_a_child_sees_its_parent_but_not_the_reverse():
    parent = infer("", x=(2,))
    child = Inference(parent)
    child.add(helper.make_node("Neg", ["x"], ["y"]), OPSETS)
    assert (child.type_of("y"), parent.type_of("y")) == ((torch.float32, (2,)), None)
