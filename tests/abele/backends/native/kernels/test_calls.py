"""The kernels as generated programs call them."""

import pytest
import torch
import torch.nn.functional as F
from native_support import assert_matches_eager, plan, run, with_gradients
from torch import nn

import poptorch
from abele.backends import native
from abele.ops.recurrent import RECURRENT
from abele.rules.bfloat16 import bfloat16_product

random = torch.Generator().manual_seed(0)


def real(*shape):
    return (torch.randn(shape, generator=random) / 2).requires_grad_()


def recurrent(function, gates):
    def layer(x, state, *weights):
        state = state.unbind() if function is torch.lstm else state[0]
        return RECURRENT[function](x, state, weights, True, 1, 0.0, True, True, True)

    shapes = [(gates * 20, 6), (gates * 20, 20), (gates * 20,), (gates * 20,)] * 2
    return layer, real(3, 5, 6), real(2, 2, 3, 20), *(real(*shape) for shape in shapes)


CASES = {
    "winograd": (
        lambda x, w, b: F.conv2d(x, w, b, padding=(1, 0)) * 2,
        *(real(3, 64, 19, 22), real(48, 64, 3, 3), real(48)),
    ),
    "winograd on a large image": (F.conv2d, real(1, 32, 90, 70), real(32, 32, 3, 3)),
    "transposed winograd": (F.conv_transpose2d, real(3, 64, 20, 20), real(64, 48, 3, 3), real(48)),
    "one dimension": (
        lambda x, w: F.conv1d(x, w, None, 2, 3, 2, groups=6),
        *(real(2, 6, 31), real(6, 1, 4)),
    ),
    "depthwise with a multiplier": (
        lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=7),
        *(real(2, 7, 9, 8), real(21, 1, 3, 3), real(21)),
    ),
    "output padding": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 3), 1, (1, 2), 2),
        *(real(2, 4, 5, 6), real(4, 3, 3, 2), real(6)),
    ),
    "causal attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        *(real(2, 4, 9, 8), real(2, 2, 9, 8), real(2, 2, 9, 8)),
    ),
    "shared factor": (lambda a, b: a.bmm(b.expand(3, 5, 7)), real(3, 4, 5), real(5, 7)),
    "bfloat16": (
        lambda a, b, c: [bfloat16_product(a, b.t(), c), bfloat16_product(a.t(), b[:33], None).t()],
        *(real(*shape).detach() for shape in [(33, 67), (70, 67), (70,)]),
    ),
    "bfloat16 batches": (
        lambda a, b: bfloat16_product(a[..., ::2], b.mT, None),
        *(real(3, 9, 80).detach(), torch.where(real(3, 5, 40) > 1.3, torch.nan, 1.01171875)),
    ),
    "lstm": recurrent(torch.lstm, 4),
    "gru": recurrent(torch.gru, 3),
    "relu": recurrent(torch.rnn_relu, 1),
}


@pytest.fixture(scope="module")
def outcomes():
    cases = [(with_gradients(function), arguments) for function, *arguments in CASES.values()]
    return dict(zip(CASES, run(cases), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_eager(outcomes, name):
    function, *arguments = CASES[name]
    assert outcomes[name].left_to_torch == []
    assert_matches_eager(outcomes[name].results, with_gradients(function), arguments, slack=8)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("winograd", {"winograd_unpacked"}),
        ("winograd on a large image", {"winograd_pack", "winograd"}),
        ("transposed winograd", {"winograd_unpacked", "winograd_pack", "winograd"}),
    ],
)
def test_winograds_algorithm_serves_all_three_passes(name, expected):
    function, *arguments = CASES[name]
    program, _ = plan([(with_gradients(function), arguments)])
    calls = set(native.generate(program).library_calls) - {"transpose_matrices"}
    assert calls == {*expected, "winograd_weight_grad"}


def test_packed_weights_follow_the_model(monkeypatch):
    sources, generate = [], native.generate
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.setattr(native, "generate", lambda p: sources.append(generate(p)) or sources[-1])
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, 2, groups=32)),
        *(nn.Conv2d(32, 70, 1), nn.Flatten(), nn.Linear(70 * 7 * 7, 10)),
    )
    compiled, x = poptorch.inferenceModel(model), torch.randn(2, 3, 20, 20)
    torch.testing.assert_close(compiled(x), model(x))
    assert {"conv_pack", "winograd_pack", "gemm_pack"} <= set(sources[0].library_calls)
    with torch.no_grad():
        for weight in model.parameters():
            weight.neg_()
    compiled.copyWeightsToDevice()
    torch.testing.assert_close(compiled(x), model(x))
