"""Results have eager's strides at any size. Those also decide the order of random numbers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import abele
from abele.capture import shapes

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat(1, 1, 1, 2).to(memory_format=torch.channels_last)[..., ::2],
}


def operators(x, weight):
    y, gain = x.flip(0).contiguous(), weight[:, 0, 0, 0]
    convolved = F.conv2d(x, weight, padding=1)
    return [
        *(convolved, F.conv2d(x, weight[:, :1], groups=4), F.conv_transpose2d(x, weight, None, 2)),
        *torch.autograd.grad(convolved, (x, weight), y),
        *(F.batch_norm(x, None, None, gain, gain, True), F.group_norm(x, 2), F.layer_norm(x, [6])),
        *(F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3), F.pad(x, [1] * 4)),
        *(F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
        *(x.double(), x.clone(), x.roll(1, 1), x.repeat(2, 1, 1, 1)),
        *(F.pixel_shuffle(x, 2), torch.cat([x, x], 1), x.softmax(1), x.cumsum(2), x.sum(2, True)),
        *(x.gt(y), y.copysign(x), x.detach() // y.detach(), x.where(y > 0, y), x.flip(2)),
        *(F.scaled_dot_product_attention(x, x, x), x @ y.mT, x[:, [1, 0]], x.sort(1).values),
    ]


@pytest.mark.parametrize("weights", ["contiguous", "channels last"])
@pytest.mark.parametrize("images", LAYOUTS)
def test_results_too_large_for_a_cheap_trial(monkeypatch, images, weights):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    monkeypatch.setattr(shapes, "_LARGEST_TRIAL", 0)
    monkeypatch.setattr(shapes, "_known", {})
    x = LAYOUTS[images](torch.rand(2, 4, 5, 6) + 1).requires_grad_()
    weight = LAYOUTS[weights](torch.rand(4, 4, 3, 3)).requires_grad_()

    def step():
        return [each.detach() for each in operators(x, weight)]

    compiled = abele.compile(step, strict=True)
    for _ in range(3):
        assert [each.stride() for each in compiled()] == [each.stride() for each in step()]


def test_dropout_after_a_large_channels_last_convolution(backend):
    layer = nn.Conv2d(16, 16, 1)
    x = torch.randn(4, 16, 192, 192).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def step():
        return F.dropout(layer(x)).permute(0, 2, 3, 1).view(-1, 16)

    compiled = abele.compile(step, strict=True)
    for seed in range(3):
        torch.manual_seed(seed)
        expected = step()
        torch.manual_seed(seed)
        torch.testing.assert_close(compiled(), expected)
