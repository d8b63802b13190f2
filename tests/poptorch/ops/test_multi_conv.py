import pytest
import torch
from torch import nn

import poptorch


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b = body, nn.Conv1d(2, 3, 3), nn.ConvTranspose1d(2, 3, 3)

    def forward(self, x):
        self.a(x)
        settings = poptorch.MultiConv().availableMemoryProportions([0.2, 0.4]).cycleBackOff(0.1)
        settings.partialsTypes(torch.half).enableConvDithering(True).perConvReservedTiles(8)
        with settings.planType(poptorch.MultiConvPlanType.Serial):
            return self.body(self, x)


def nested(model, x):
    with poptorch.MultiConv():
        return model.a(x)


def failing(model, x):
    raise KeyError("the model's own")


def test_results_are_those_of_the_convolutions():
    model, x = Model(lambda model, x: (model.a(x), model.b(x))), torch.randn(1, 2, 5)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), (model.a(x), model.b(x)))


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (nested, poptorch.Error, "Nested"),
        (lambda model, x: x * 2, poptorch.Error, "holds no convolution"),
        (failing, KeyError, "own"),
    ],
)
def test_an_error_leaves_the_next_model_alone(body, kind, message):
    x = torch.randn(1, 2, 5)
    with pytest.raises(kind, match=message):
        poptorch.inferenceModel(Model(body))(x)
    assert poptorch.inferenceModel(Model(lambda model, x: model.b(x)))(x).shape == (1, 3, 7)


def test_nothing_is_checked_in_plain_torch():
    assert Model(nested)(torch.randn(1, 2, 5)).shape == (1, 3, 3)


def test_settings_are_checked():
    with pytest.raises(ValueError, match="partials"):
        poptorch.MultiConv().partialsTypes([torch.float, torch.int32])
    for setter in ("planType", "perConvReservedTiles", "cycleBackOff"):
        with pytest.raises(AssertionError, match="many"):
            getattr(poptorch.MultiConv(), setter)("many")
