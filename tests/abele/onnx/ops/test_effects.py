import pytest
import torch
from onnx_support import one_node, parse, run_captured

from abele.errors import Fault
from abele.onnx import Interpreter


def test_a_tensor_is_printed_even_if_unused(capsys):
    text = "g (int32[2] x) => (int32[2] y) { p = ai.graphcore.PrintTensor(x) y = Neg(x) }"
    run_captured(parse(text), {"x": torch.tensor([6, 12], dtype=torch.int32)})
    assert capsys.readouterr().err == "x: [ 6 12]\n"


@pytest.mark.parametrize(("title", "expected"), [("", "Gradient___x0"), ("t", "t_gradient")])
def test_gradients_are_printed(title, expected, capsys):
    model, feed = one_node("PrintTensor", [torch.ones(1)], domain="ai.graphcore", title=title)
    feed["x0"].requires_grad_()
    Interpreter(model).run(feed)["y0"].sum().backward()
    assert capsys.readouterr().err.splitlines()[1] == f"{expected}: [1.0000000]"


def test_abort_stops_a_run_when_its_condition_holds(backend):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.node.add(op_type="Abort", domain="ai.graphcore", input=["x"])
    assert run_captured(model, {"x": torch.zeros(1)})[0].item() == 0
    with pytest.raises(Fault, match="Abort Program"):
        run_captured(model, {"x": torch.ones(1)})
