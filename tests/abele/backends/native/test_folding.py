"""Batch normalisation for inference, folded into the weights of the convolution before it."""

import pytest
import torch
from torch import nn

import poptorch
from abele.backends import native


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(
            [
                nn.Conv2d(3, 16, 3, 2),
                nn.Conv2d(16, 32, 3, padding=1, groups=16, bias=False),
                nn.Conv2d(32, 32, 3, padding=1, bias=False),
                nn.Conv2d(32, 24, 1),
            ]
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(each.out_channels) for each in self.convolutions)

    def forward(self, x):
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            unnormalised = convolution(x)
            x = norm(unnormalised).relu()
        return x + unnormalised


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_folded_weights_follow_changes_to_the_statistics(monkeypatch, backend):
    monkeypatch.setenv("ABELE_BACKEND", backend)
    built, build = [], native.build
    monkeypatch.setattr(native, "build", lambda *given: built.append(given[0]) or build(*given))
    torch.manual_seed(0)
    model, x = Network().eval(), torch.randn(2, 3, 33, 33)
    compiled = poptorch.inferenceModel(model)
    for again in (False, True):
        with torch.no_grad():
            for tensor in model.norms.state_dict().values():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
        if again:
            compiled.copyWeightsToDevice()
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    if backend == "native":  # Only the last, whose input has another use, is left to apply.
        assert built[0].code.count("abele::fma(") == 1
