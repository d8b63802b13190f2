import ctypes
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import poptorch
from abele import custom_ops
from abele_tools.cli import main

EXAMPLES = Path(__file__).parents[3] / "examples" / "custom_ops"
IN_PLACE = """
static void add(Tensor x, std::vector<double> values, std::string sign, int64_t at) {
  for (double value : values) abele::data<float>(x)[at++] += sign == "-" ? -value : value;
}
ABELE_OP("com.acme", "Add(Tensor(a!) x, float[] values, str sign, int at) -> ()", add);
"""


def build(source, library):
    return CliRunner().invoke(main, ["build-op", str(source), "-o", str(library)])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops with spaces")
    examples = "".join(map(Path.read_text, sorted(EXAMPLES.glob("*.cpp"))))
    (folder / "all.cpp").write_text(examples + IN_PLACE)
    result = build(folder / "all.cpp", folder / "new" / "libops.so")
    assert (result.exit_code, result.output) == (0, "")
    ctypes.cdll.LoadLibrary(folder / "new" / "libops.so")
    return folder / "new" / "libops.so"


def run(name, *inputs, **attributes):
    return tuple(custom_ops.require("com.acme", name)(inputs, attributes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_values(library, dtype):
    x, bias = torch.randn(2, 3, 4).to(dtype).transpose(1, 2)
    torch.testing.assert_close(run("Cube", x, bias), (x**3 + bias, x**3), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(run("LeakyRelu", x)[0], nn.functional.leaky_relu(x))
    torch.testing.assert_close(run("LeakyRelu", x, alpha=0.5)[0], nn.functional.leaky_relu(x, 0.5))


def test_gradients_agree_with_finite_differences(library):
    x, bias = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, bias: run("Cube", x, bias), (x, bias))
    assert torch.autograd.gradcheck(lambda x: run("LeakyRelu", x, alpha=0.3), x)


def test_shapes_are_found_without_examples(library):
    x = torch.empty(2, 3, device="meta")
    assert [(y.shape, y.is_meta) for y in run("Cube", x, x)] == [((2, 3), True)] * 2


def test_training(library, backend):
    class Model(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            y, _ = poptorch.custom_op([x, x], "Cube", "com.acme", 1, [x, x])
            return poptorch.identity_loss(y, "sum")

    model, x = Model(3, 2), torch.randn(4, 3)
    y = nn.functional.linear(x, model.weight, model.bias)
    expected = model.weight - 0.01 * torch.autograd.grad((y**3 + y).sum(), model.weight)[0]
    poptorch.trainingModel(model)(x)
    torch.testing.assert_close(model.weight, expected)


def test_attributes_and_a_change_in_place(library):
    x = torch.zeros(3)
    run("Add", x, values=[1.0, 2.0], sign="-", at=1)
    assert x.tolist() == [0, -1, -2]
    with pytest.raises(RuntimeError):
        run("Add", x.half(), values=[1.0], sign="+", at=0)


def test_an_op_can_refuse_its_inputs(library):
    with pytest.raises(RuntimeError, match="tensors of one shape"):
        run("Cube", torch.ones(2), torch.ones(3))


def test_a_second_library_with_the_same_op_is_reported(library, tmp_path, capfd):
    ctypes.cdll.LoadLibrary(shutil.copy(library, tmp_path / "libagain.so"))
    assert "com_acme::Cube was not registered" in capfd.readouterr().err
    assert run("Cube", torch.tensor(2.0), torch.tensor(1.0))[0] == 9


def test_a_failed_build_keeps_the_old_library(tmp_path):
    (tmp_path / "op.cpp").write_text("#include <popart/op.hpp>\n")
    (tmp_path / "op.so").write_text("old")
    result = build(tmp_path / "op.cpp", tmp_path / "op.so")
    assert result.exit_code == 1
    assert "rewrite it with <abele/op.h>" in result.output
    assert "would overwrite" in build(tmp_path / "op.cpp", tmp_path / "op.cpp").output
    assert {path.name: path.stat().st_size for path in tmp_path.iterdir()} == {
        "op.so": 3,
        "op.cpp": 25,
    }


def test_the_compilers_path_may_hold_spaces(tmp_path, monkeypatch):
    compiler = tmp_path / "my compiler"
    compiler.write_text("#!/bin/sh\necho I was run >&2; exit 1")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    assert "I was run" in build(EXAMPLES / "cube.cpp", tmp_path / "op.so").output


def test_a_missing_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert "correct or unset CXX" in build(EXAMPLES / "cube.cpp", tmp_path / "op.so").output
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    assert "Install g++" in build(EXAMPLES / "cube.cpp", tmp_path / "op.so").output
