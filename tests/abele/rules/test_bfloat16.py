import pytest
import torch
from torch import nn

import poptorch
from abele.rules import bfloat16


@pytest.fixture
def precision(monkeypatch):
    """Sets the precision of products, as if on a processor that has bfloat16."""
    monkeypatch.setattr(bfloat16, "is_fast", lambda: True)
    return lambda name: monkeypatch.setenv("ABELE_PRODUCTS", name)


class Scored(nn.Linear):
    def forward(self, x, weighting):
        y = super().forward(x)
        return y, poptorch.identity_loss(y * weighting, "sum")


@pytest.mark.parametrize(
    ("choice", "rows", "rounds"),
    [("bfloat16", 65, True), ("bfloat16", 8, False), ("float32", 65, False)],
)
def test_large_products_are_rounded_only_when_asked(backend, precision, choice, rows, rounds):
    def factor(tensor):
        return (tensor.bfloat16() if rounds else tensor).double()

    model, x, weighting = Scored(67, 70), torch.randn(rows, 67), torch.randn(rows, 70)
    expected = factor(x) @ factor(model.weight).t() + model.bias
    updated = model.weight - factor(weighting).t() @ factor(x)
    precision(choice)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    y, _ = trainer(x, weighting)
    trainer.copyWeightsToHost()
    torch.testing.assert_close([y, model.weight], [expected.float(), updated.float()])


def test_a_bfloat16_model_keeps_its_type_and_values(backend, precision):
    model, x = nn.Linear(64, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    expected = x.double() @ model.weight.double().t() + model.bias.double()
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), expected.bfloat16())


def test_operands_that_do_not_fit_are_still_refused(precision):
    class Mismatched(nn.Module):
        def forward(self, x):
            return x.mm(x)

    precision("bfloat16")
    with pytest.raises(RuntimeError, match="64"):
        poptorch.inferenceModel(Mismatched())(torch.ones(64, 65))


def test_a_processor_without_bfloat16_stays_in_float32_and_says_so(precision, monkeypatch):
    precision("bfloat16")
    monkeypatch.setattr(bfloat16, "is_fast", lambda: False)
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    with pytest.warns(UserWarning, match="stay in float32"):
        torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))


def test_an_unknown_choice_is_refused(precision):
    precision("fp8")
    with pytest.raises(poptorch.Error, match="float32 or bfloat16"):
        poptorch.inferenceModel(nn.Linear(64, 64))(torch.randn(64, 64))


@pytest.mark.parametrize(
    ("features", "is_fast"),
    [(["avx512_bf16", "sse4a"], True), (["avx512_bf16", "amx_bf16"], False), (["sse4a"], False)],
)
def test_only_amd_processors_with_the_instruction_count_as_fast(monkeypatch, features, is_fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert bfloat16.is_fast() == is_fast
