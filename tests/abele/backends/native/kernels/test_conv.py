import random

import pytest
import torch
from torch.nn import functional

from abele.backends.native.kernels import library

# Batch, input channels, output channels, groups, and for each axis: size, kernel, stride, padding
# and dilation.
LARGE = {
    "three channels": (3, 3, 16, 1, (32, 3, 1, 1, 1), (32, 3, 1, 1, 1)),
    "stem": (1, 3, 64, 1, (80, 7, 2, 3, 1), (80, 7, 2, 3, 1)),
    "many channels": (2, 300, 260, 1, (4, 3, 1, 1, 1), (4, 3, 1, 1, 1)),
    "wide": (2, 64, 80, 1, (15, 3, 1, 1, 1), (30, 3, 1, 1, 1)),
    "downsampling": (2, 64, 128, 1, (14, 1, 2, 0, 1), (14, 1, 2, 0, 1)),
    "pointwise": (2, 130, 140, 1, (9, 1, 1, 0, 1), (9, 1, 1, 0, 1)),
    "thin pointwise": (2, 16, 24, 1, (30, 1, 1, 0, 1), (30, 1, 1, 0, 1)),
    "narrowing pointwise": (3, 150, 10, 1, (41, 1, 1, 0, 1), (37, 1, 1, 0, 1)),
    "widening pointwise": (3, 10, 150, 1, (41, 1, 1, 0, 1), (37, 1, 1, 0, 1)),
    "depthwise": (2, 100, 100, 100, (28, 5, 2, 2, 1), (28, 5, 2, 2, 1)),
    "long": (2, 2, 5, 1, (1, 1, 1, 0, 1), (3000, 11, 2, 5, 3)),
    "patches": (2, 3, 20, 1, (64, 32, 32, 0, 1), (64, 32, 32, 0, 1)),
    "empty batch": (0, 3, 4, 1, (5, 3, 1, 1, 1), (5, 3, 1, 1, 1)),
}


def random_axis(draw):
    kernel, dilation = draw.choice([1, 2, 3, 3, 5]), draw.choice([1, 1, 1, 2, 3])
    padding = draw.choice([0, kernel // 2, draw.randint(0, 5)])
    size = max(1, (kernel - 1) * dilation + 1 - 2 * padding) + draw.randint(0, 9)
    return size, kernel, draw.choice([1, 1, 2, 3, 4]), padding, dilation


def channels_last(tensor):
    return tensor.detach().permute(0, 2, 3, 1).float().contiguous()


def check(
    kernels, draw, batch, inputs, outputs, groups, height, width, tile=0, slides=False, threads=0
):
    size, kernel, stride, padding, dilation = zip(height, width, strict=True)
    x = torch.randn(batch, inputs, *size, requires_grad=True)
    weight = torch.randn(outputs, inputs // groups, *kernel, requires_grad=True)
    bias, input_bias = torch.randn(outputs), torch.randn(inputs)
    y = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    dy = torch.randn_like(y)
    dx, dw = torch.autograd.grad(y, (x, weight), dy)
    x, y, dy, dx = map(channels_last, (x, y, dy, dx))
    sizes = [batch, inputs, outputs, groups, height[0], y.shape[1], *height[1:]]
    sizes += [width[0], y.shape[2], *width[1:]]
    threads = threads or draw.randint(2, 5)

    def compare(name, operands, expected, *, options=(False,), shared=(), stores=True):
        result = torch.full(expected.shape, torch.nan) if stores else None
        seen = torch.zeros(expected.shape)
        tensors = [*operands, result, *shared, seen]
        kernels.agreed(name, [*sizes, *options], tensors, [result, seen], threads)
        tolerance = 1e-5 * float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(seen, expected, rtol=1e-4, atol=tolerance)
        assert result is None or torch.equal(result, seen)

    if slides:
        channels, taps = [inputs // groups, outputs // groups], kernel[0] * kernel[1]
        assert library.slides(*channels, groups, [sizes[4:10], sizes[10:]])
        size, parts = library.slide_packed_size(*channels, groups, taps), draw.randint(1, 4)
        sums = torch.full((parts * size,), torch.nan)
        kernels("slide_weight_parts", [*sizes, False, parts], [x, dy, sums], threads)
        compare("slide_weight_grad", [sums], dw, options=[False, parts])
        for backward, (source, start, expected) in enumerate([(x, bias, y), (dy, None, dx)]):
            if library.slides(*channels, groups, [sizes[4:10], sizes[10:]]):
                size = library.slide_packed_size(*channels, groups, taps)
                packed = torch.full((size,), torch.nan)
                kernels("slide_pack", [*sizes, False, backward], [weight, packed], threads)
                compare("slide", [source, packed, start], expected, options=[False, backward])
            channels.reverse()
        return
    if tile:
        packed = torch.full((library.winograd_packed_size(tile, weight.shape),), torch.nan)
        for backward, (source, start, expected) in enumerate([(x, bias, y), (dy, None, dx)]):
            options = [False, tile, backward]
            kernels("winograd_pack", [*sizes, *options], [weight, packed], threads)
            compare("winograd", [source, packed, start], expected, options=options)
            if tile == 4:
                compare("winograd_unpacked", [source, weight, start], expected, options=options)
        shared = torch.full(
            (library.winograd_shared_size(tile, weight.shape, y.shape[:3]),), torch.nan
        )
        compare(
            "winograd_weight_grad",
            [x, dy],
            dw,
            options=options,
            shared=[shared],
            stores=draw.random() < 0.5,
        )
        return
    compare("conv_forward", [x, weight, bias], y)
    packed = torch.full((library.conv_packed_size(weight.shape, groups),), torch.nan)
    kernels("conv_pack", [*sizes, False], [weight, packed], threads)
    compare("conv_forward", [x, packed, None], y - bias, options=[True])
    compare("conv_input_grad", [dy, weight, input_bias], dx + input_bias)
    shared = torch.full((library.conv_weight_grad_shared_size(weight.shape),), torch.nan)
    compare("conv_weight_grad", [x, dy], dw, shared=[shared], stores=draw.random() < 0.5)
    if groups == 1 and height[1:4] == width[1:4] == (1, 1, 0):
        sums = torch.full((5, *weight.shape), torch.nan)
        kernels.agreed("conv_weight_parts", [*sizes, False, 5], [x, dy, sums], [sums], threads)
        torch.testing.assert_close(sums.sum(0), dw, rtol=1e-4, atol=1e-5 * float(dw.abs().max()))


@pytest.mark.parametrize("seed", range(6))
def test_any_stride_padding_dilation_and_groups(kernels, seed):
    draw = random.Random(seed)
    for _ in range(15):
        groups = draw.choice([1, 1, 1, 2, 3])
        channels = [groups * draw.randint(1, draw.choice([3, 20, 80])) for _ in range(2)] + [groups]
        if draw.random() < 0.2:
            channels = [channels[0]] * 3
        check(kernels, draw, draw.randint(1, 4), *channels, random_axis(draw), random_axis(draw))


@pytest.mark.parametrize("name", LARGE)
def test_convolutions_that_take_several_blocks(kernels, name):
    check(kernels, random.Random(name), *LARGE[name])


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [
        *[(1, 1, groups) for groups in (16, 17, 40, 130, 1010)],
        *[(2, 2, 11), (4, 4, 9), (8, 8, 2), (8, 8, 21), (16, 16, 9), (24, 40, 3), (3, 24, 1)],
    ],
)
def test_sliding_along_rows(kernels, inputs, outputs, groups):
    draw = random.Random(inputs * groups)

    def axis(kernel, longest):
        padding = draw.choice([kernel // 2, draw.randrange(kernel)])
        size = max(1, kernel - 2 * padding) + draw.randint(0, draw.choice([4, longest]))
        return size, kernel, draw.randint(1, 2), padding, 1

    for _ in range(12):
        axes = axis(draw.randint(1, 7), 6), axis(draw.choice([3, 5, 7]) if outputs == 1 else 3, 60)
        channels = inputs * groups, outputs * groups, groups
        check(kernels, draw, draw.randint(1, 2), *channels, *axes, slides=True)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "largest"),
    [(1, 16, 16, 6), (3, 48, 80, 40), (2, 256, 144, 14), (4, 1024, 16, 14), (4, 48, 400, 9)],
)
def test_winograds_algorithm(kernels, tile, batch, inputs, outputs, largest):
    draw = random.Random(tile * inputs)
    for _ in range(3):
        axes = [(draw.randint(3, largest), 3, 1, draw.randint(0, 2), 1) for _ in range(2)]
        check(kernels, draw, batch, inputs, outputs, 1, *axes, tile)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(70, 50, 1), (90, 80, 2)])
def test_a_large_team_packs_a_weight_once(kernels, monkeypatch, inputs, outputs, groups):
    pooled, agreed = [], kernels.agreed

    def counting(*arguments):
        agreed(*arguments)
        pooled.append(int((kernels.pool.isfinite() & (kernels.pool != 0)).sum()))

    monkeypatch.setattr(kernels, "agreed", counting)
    axis = (17, 3, 2, 1, 1)
    check(kernels, random.Random(0), 4, inputs, outputs, groups, axis, axis, threads=16)
    weight = inputs * outputs // groups * 9
    assert pooled == [weight, 0, weight, 0]  # The second call's weight was packed beforehand.
