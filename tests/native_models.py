"""Small models that between them use most of the native backend, and a way to train them."""

import torch
import torch.nn.functional as F
from torch import nn

import poptorch

BATCH, STEPS, CLASSES = 12, 3, 5


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        scores = self.layers(x)
        return scores, F.cross_entropy(scores, labels)


class LastOutput(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def mlp(*between):
    return Classifier(nn.Linear(37, 70), nn.GELU(), *between, nn.Linear(70, CLASSES))


def cnn():
    return Classifier(
        *(nn.Conv2d(3, 18, 3, bias=False), nn.BatchNorm2d(18), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(18, 18, 3, groups=18), nn.Flatten(), nn.Linear(72, CLASSES)),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(24, 2, 40, 0.0, batch_first=True)
    return Classifier(nn.Embedding(30, 24), layer, nn.Flatten(), nn.Linear(9 * 24, CLASSES))


def lstm():
    return Classifier(LastOutput(7, 21, batch_first=True), nn.Linear(21, CLASSES))


def tokens(rows):
    return torch.randint(30, (rows, 9))


def real(*shape, dtype=torch.float32):
    return lambda rows: torch.randn(rows, *shape).to(dtype)


MODELS = {
    "mlp": (mlp, real(37)),
    "cnn": (cnn, real(3, 10, 10)),
    "transformer": (transformer, tokens),
    "lstm": (lstm, real(6, 7)),
    "float16": (lambda: mlp().half(), real(37, dtype=torch.float16)),
    "dropout": (lambda: mlp(nn.Dropout(0.3)), real(37)),
}


def trainer_for(name):
    """A model, what trains it for a few steps, and their data."""
    torch.manual_seed(0)
    make, inputs = MODELS[name]
    model, batch = make(), (inputs(STEPS * BATCH), torch.randint(CLASSES, (STEPS * BATCH,)))
    options = poptorch.Options().deviceIterations(STEPS).outputMode(poptorch.OutputMode.All)
    if name == "mlp":
        optimizer = poptorch.optim.AdamW(model.parameters(), 0.01, eps=1e-5)
    else:
        optimizer = poptorch.optim.SGD(model.parameters(), 0.05, 0.9)
    return model, poptorch.trainingModel(model, options.randomSeed(1), optimizer), batch


def trained(name):
    """The scores and losses of each step, and the state after the last."""
    model, trainer, batch = trainer_for(name)
    results = trainer(*batch)
    assert not trainer._executable.session.chooser.native.calls_python
    trainer.destroy()
    return results, model.state_dict()
