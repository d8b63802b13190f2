"""Whole models through `trainingModel`, against eager PyTorch."""

import copy
import gc
import io
import runpy
from pathlib import Path

import pytest
import torch
from native_models import Classifier
from reference import PlainLoop, assert_same_weights, options_for
from torch import nn
from torch.nn import functional

import poptorch


def convolutional():
    layers = nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU(True), nn.MaxPool2d(2)
    return Classifier(*layers, nn.Flatten(), nn.Linear(45, 3)), torch.randn(24, 3, 9, 9)


def tied_encoder():
    embedding, head = nn.Embedding(3, 8), nn.Linear(8, 3)
    head.weight = embedding.weight
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
    pool = nn.AdaptiveAvgPool2d((1, 8))
    return Classifier(embedding, layer, pool, nn.Flatten(), head), torch.randint(3, (24, 5))


@pytest.mark.parametrize("make", [convolutional, tied_encoder])
def test_a_model_trains_as_in_eager(make, backend):
    model, x = make()
    labels = torch.randint(3, (24,))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    plain = PlainLoop(model, optimizer, 3)
    trainer = poptorch.trainingModel(model, options_for(3), optimizer)
    for _ in range(2):
        torch.testing.assert_close(trainer(x, labels)[1], plain(x, labels)[1][-1, 0])
    assert_same_weights(model, plain.model)
    scores, _ = poptorch.inferenceModel(model.eval())(x, labels)
    torch.testing.assert_close(scores, plain.model.eval()(x, labels)[0], rtol=1e-4, atol=1e-4)


def trained():
    model = Classifier(nn.Linear(4, 3))
    batch = torch.randn(6, 4), torch.randint(3, (6,))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    plain, weight = PlainLoop(model, optimizer), model.layers[0].weight
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch)
    plain(*batch)
    return model, trainer, weight, plain.model.layers[0].weight, batch


def saved_and_loaded(item, **options):
    file = io.BytesIO()
    torch.save(item, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "read",
    [
        lambda model, old: old + 0,
        lambda model, old: old.data,
        lambda model, old: torch.cat([old]),
        lambda model, old: torch.tensor(old.tolist()),
        lambda model, old: next(model.layers.parameters()),
        lambda model, old: copy.deepcopy(model).layers[0].weight,
        lambda model, old: copy.deepcopy(model.layers)[0].weight,
        lambda model, old: saved_and_loaded(model.state_dict())["layers.0.weight"],
        lambda model, old: saved_and_loaded(model.layers, weights_only=False)[0].weight,
    ],
)
def test_every_way_of_reading_the_host_sees_the_training(read):
    model, _trainer, old, expected, _ = trained()
    torch.testing.assert_close(read(model, old), expected)


def test_the_weights_survive_a_dropped_executor():
    _model, trainer, weight, expected, _ = trained()
    del trainer
    gc.collect()
    assert type(weight) is nn.Parameter
    torch.testing.assert_close(weight, expected)


def test_a_change_on_the_host_counts_once_it_is_copied():
    model, trainer, _, _, batch = trained()
    zeros = {name: torch.zeros_like(x) for name, x in model.state_dict().items()}
    model.load_state_dict(zeros)
    assert trainer(*batch)[0].any()
    model.load_state_dict(zeros)
    trainer.copyWeightsToDevice()
    assert not trainer(*batch)[0].any()


def test_an_inference_model_follows_its_trainer():
    model, trainer, _, _, batch = trained()
    predictor = poptorch.inferenceModel(model)
    for _ in range(3):
        torch.testing.assert_close(predictor(*batch), trainer(*batch))


def test_nested_and_keyword_inputs(backend):
    class Nested(nn.Module):
        def forward(self, pair, *, named, scale=2):
            return {"sum": pair[0] + pair[1][0] * scale, "rest": [named["b"] - named["a"], None]}

    executor = poptorch.inferenceModel(Nested(), options_for(2))
    a, b, c, d = torch.randn(4, 6, 3)
    for named in ({"a": c, "b": d}, {"b": a, "a": b}):
        torch.testing.assert_close(executor((a, [b]), named=named), Nested()((a, [b]), named=named))


def test_backward_starts_at_the_last_loss(caplog):
    class Scaled(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.weight, self.wrap = nn.Parameter(torch.ones(())), wrap

        def forward(self, x):
            loss = 3 * functional.l1_loss(self.weight * x, torch.zeros_like(x))
            return poptorch.identity_loss(loss, "none") if self.wrap else loss

    for wrap, gradient in ((True, 3), (False, 1)):
        model = Scaled(wrap)
        assert poptorch.trainingModel(model)(torch.ones(2)) == 3
        assert model.weight.item() == pytest.approx(1 - 0.01 * gradient)
        assert ("identity_loss" in caplog.text) != wrap


def dropped(seed):
    options = options_for(2, replicas=2).randomSeed(seed)
    executor = poptorch.inferenceModel(nn.Sequential(nn.Dropout(0.25)), options)
    return torch.cat([executor(torch.ones(4, 5000)) for _ in range(2)])


def test_dropout_is_seeded_independent_and_the_same_on_both_backends(monkeypatch):
    rows = dropped(1)
    assert rows.unique().tolist() == pytest.approx([0, 4 / 3])
    torch.testing.assert_close(rows.mean(1), torch.ones(8), rtol=0, atol=0.04)
    torch.testing.assert_close(
        torch.cat([rows, dropped(2)]).corrcoef(), torch.eye(16), rtol=0, atol=0.07
    )
    monkeypatch.setenv("ABELE_BACKEND", "native")
    assert torch.equal(dropped(1) > 0, rows > 0)


def test_the_demo_learns_the_digits(monkeypatch, capsys, one_thread):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    runpy.run_path(str(Path(__file__).parents[3] / "examples/digits.py"), run_name="__main__")
    reports = capsys.readouterr().out.split("Test accuracy: ")[1:]
    assert [float(report.partition("%")[0]) >= 95 for report in reports] == [True] * 3


def test_reading_the_weights_during_a_call_does_not_hide_its_later_updates():
    class Watched(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return poptorch.identity_loss(self.weight * look(x), "sum")

    model, seen = Watched(), []
    weight = model.weight
    look = poptorch.CPU(lambda x: seen.append(weight.item()) or x, "look")
    poptorch.trainingModel(model, options_for(3), torch.optim.SGD([weight], 1.0))(torch.ones(3))
    assert weight.item() == -3


def test_a_model_can_skip_its_look_at_values_as_under_torch_compile():
    class Masked(nn.Module):
        def forward(self, x, mask):
            return x if not torch.compiler.is_compiling() and mask.all() else x * mask

    x, mask = torch.ones(2), torch.tensor([True, False])
    assert poptorch.inferenceModel(Masked())(x, mask).tolist() == [1, 0]
    assert not torch.compiler.is_compiling()
