"""Files from the first version, which every later one must open. They are never made again.

Each was saved part of the way through a run. `next.json` has the losses with which it went on.
"""

import json
from pathlib import Path

import pytest
import torch
from reference import options_for
from regressor import Regressor

import poptorch

FIXTURES = Path(__file__).parent / "fixtures"
NEXT = json.loads((FIXTURES / "next.json").read_text())


def test_state_dicts_and_the_random_state():
    saved = torch.load(FIXTURES / "version-1.pt", weights_only=True)
    model = Regressor(dropout=0.3, norm=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.5)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    trainer = poptorch.trainingModel(model, options_for(2, 2), optimizer)
    trainer.compile(*saved["batch"])
    trainer.rng_state = saved["random"]
    losses = [trainer(*saved["batch"])[1].item() for _ in range(3)]
    assert losses == pytest.approx(NEXT["poptorch"], rel=1e-5)


def test_a_popart_checkpoint_with_external_data(training):
    running = training(FIXTURES / "version-1.onnx")
    running.session.setRandomSeed(NEXT["seed"])
    assert running.run() == pytest.approx(NEXT["popart"], rel=1e-5)


def test_poparts_saved_variables(training, model_for):
    running = training(model_for())
    running.session.loadExecutable(FIXTURES / "version-1.popef")
    running.session.setRandomSeed(NEXT["seed"])
    assert running.run() == pytest.approx(NEXT["popart"], rel=1e-5)
