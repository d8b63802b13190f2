import torch
from onnx_support import parse, run_captured

from abele import custom_ops
from abele.onnx import Inference, Interpreter, TensorType

DOMAIN = "tests.onnx"


@custom_ops.register(DOMAIN, "Powers")
def powers(x, count):
    return torch.stack([x**n for n in range(count)])


@custom_ops.register(DOMAIN, "Tally", changes=[0])
def tally(total, x):
    total.add_(x)


POWERS = "g (float x) => (float[3] y) { y = tests.onnx.Powers<count = 3, __ipu_number = 1>(x) }"


def test_a_custom_op_takes_its_attributes():
    (y,) = run_captured(parse(POWERS, domains=[DOMAIN]), {"x": torch.tensor(3.0)})
    assert y.tolist() == [1, 3, 9]


def test_a_custom_ops_type_is_inferred():
    inference = Inference()
    inference.declare("x", TensorType(torch.float32, (2,)))
    inference.add(parse(POWERS, domains=[DOMAIN]).graph.node[0], {DOMAIN: 1})
    assert inference.type_of("y") == (torch.float32, (3, 2))


def test_a_custom_op_may_overwrite_an_initializer():
    text = "g (float x) => (float y) <float w = {1}> { t = tests.onnx.Tally(w, x) y = Neg(w) }"
    interpreter = Interpreter(parse(text, domains=[DOMAIN]))
    feed = {"x": torch.tensor(2.0), "w": torch.tensor(1.0)}
    assert interpreter.run(feed, ["y"])["y"] == -1
    assert (interpreter.updated, feed["w"].item()) == ({"w"}, 3)
