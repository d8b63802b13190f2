import runpy
from pathlib import Path

import pytest
import torch
from small_models import Lambda, assert_trains_like_eager, infer
from torch import nn

import poptorch
from abele.functional.custom import registry

FOLDER = Path(__file__).parents[2] / "examples" / "graphcore_ops"


@pytest.fixture(autouse=True)
def supplied(monkeypatch):
    monkeypatch.setattr(registry._functions, "_entries", {})
    runpy.run_path(str(FOLDER / "remap.py"))


def remapped(x):
    return poptorch.custom_op([x], "RemapCE", "ai.graphcore", 1, [x], {"grain_size": 8})[0]


def test_remapping_makes_a_copy(backend):
    x = torch.randn(3, 5).half()
    torch.testing.assert_close(infer(lambda x: remapped(x).mul_(2) + x, x), 3 * x)


def test_remapping_passes_the_gradient_on(backend):
    x = torch.randn(8, 4, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(remapped(x), x, 2 * x.detach()), [2 * x])
    assert_trains_like_eager(nn.Sequential(nn.Linear(4, 4), Lambda(remapped)), x.detach())
