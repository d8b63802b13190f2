"""Chains of kernels that run on one band of their rows after another."""

import random

import pytest
import torch
import torch.nn.functional as F
from native_support import assert_matches_eager, load, plan, with_gradients

from abele.backends import native
from abele.backends.native import bands, fusion
from abele.backends.native.lowering import convolutions
from abele.ir.slots import Place


def normalised(x):
    return F.silu(F.batch_norm(x, None, None, training=True))


def inverted_block(x, wide, depthwise, narrow):
    y = normalised(F.conv2d(x, wide))
    y = normalised(F.conv2d(y, depthwise, padding=1, groups=len(depthwise)))
    return F.conv2d(y, narrow) + x


def chains_of(source):
    return [
        [step.name for step in source.steps[number : number + first.bands.steps]]
        for number, first in enumerate(source.steps)
        if first.bands.steps
    ]


def block_source(size):
    shapes = (4, 16, size, size), (64, 16, 1, 1), (64, 1, 3, 3), (16, 64, 1, 1)
    arguments = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    return native.generate(plan([(with_gradients(inverted_block), arguments)])[0])


def test_a_batch_norms_sums_follow_the_convolutions_that_feed_them():
    chains = chains_of(block_source(56))
    assert sum(chain[-1] == "native_batch_norm" for chain in chains) == 2
    assert sum(chain[-1] == "native_batch_norm_backward" for chain in chains) == 2


def test_what_fits_in_the_cache_is_not_cut_up():
    assert not chains_of(block_source(14))


def stack(draw):
    """Some convolutions of all kinds, one after another, and their arguments."""
    channels, height = draw.choice([16, 24]), draw.choice([16, 23, 24, 32])
    arguments = [torch.randn(draw.choice([1, 2, 4]), channels, height, draw.randint(6, 18))]
    layers = []
    for _ in range(4):
        kernel, groups = draw.choice([(1, 1), (1, 1), (3, 1), (3, channels), (5, channels), (2, 2)])
        outputs = channels if groups > 1 else draw.choice([16, 24, 32])
        padding, dilation = draw.choice([kernel // 2, kernel - 1]), draw.choice([1, 1, 1, 2])
        stride = draw.choice([1, 1, 1, 2])
        layers.append(((stride, padding * dilation, dilation, groups), draw.random() < 0.4))
        weight = torch.randn(outputs, channels // groups, kernel, kernel)
        arguments.append(weight / weight[0].numel() ** 0.5)
        channels = outputs

    def function(x, *weights):
        for weight, (settings, normalises) in zip(weights, layers, strict=True):
            y = F.conv2d(x, weight, None, *settings)
            y = normalised(y) if normalises else y.tanh()
            x = x + y if x.shape == y.shape else y
        return x

    learns = draw.random() < 0.6
    return with_gradients(function), [each.requires_grad_(learns) for each in arguments]


@pytest.mark.parametrize("seed", range(2))
def test_bands_give_the_same_bits_on_any_team(monkeypatch, request, seed):
    monkeypatch.setattr(bands, "_LEAST_BYTES", 0)
    monkeypatch.setattr(bands, "_BAND_BYTES", 1 << 12)
    monkeypatch.setattr(convolutions, "_BAND_PIXELS", 1)
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 5000)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.manual_seed(seed)
    draw = random.Random(seed)
    cases = [stack(draw) for _ in range(5)]
    program, contents = plan(cases)
    executable, frame, source = load(program, contents)
    assert max(step.bands.lag for step in source.steps) > 1
    for index, (segment, case) in enumerate(zip(program.segments, cases, strict=True)):
        found = []
        for team in (1, 2, 3, 4, 5):
            torch.set_num_threads(team)
            executable._arena.fill_(0xFF)
            executable._version = None
            executable.run_segment(index, Place(0, 0, 0))
            found.append([frame.stacks[slot].clone() for slot in segment.writes])
        torch.set_num_threads(threads)
        assert_matches_eager(found[0], *case, slack=8)
        for other in found[1:]:
            assert all(map(torch.equal, found[0], other))
