import random

import pytest
import torch

aten = torch.ops.aten


def heads(batch, count, rows, depth):
    """Heads that are interleaved in memory, as a linear layer leaves them."""
    return torch.randn(batch, rows, count, depth).transpose(1, 2)


def random_mask(draw, shape):
    kind = draw.choice(["none", "added", "padding", "holes"])
    if kind == "none":
        return None
    mask = torch.randn((shape[0], 1, 1, shape[3]) if kind == "padding" else shape)
    if kind != "added":
        hidden = draw.choice([-torch.inf, torch.finfo().min])
        mask[torch.rand_like(mask) < 0.4] = hidden
        mask[0, :, 0] = hidden
    return mask.expand(shape)


def check(kernels, draw, queries, keys):
    batch, key_heads, depth = draw.randint(1, 2), draw.randint(1, 3), draw.choice([1, 16, 20, 72])
    count, causal = key_heads * draw.choice([1, 1, 2]), draw.random() < 0.5
    q, d_out = (heads(batch, count, queries, depth) for _ in range(2))
    k, v = (heads(batch, key_heads, keys, depth) for _ in range(2))
    mask = random_mask(draw, (batch, count, queries, keys))
    options = {"attn_mask": mask, "scale": 0.25}
    forward = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        d_out, q, k, v, *forward, 0.0, causal, **options
    )
    out, dq, dk, dv = (torch.full_like(tensor, torch.nan) for tensor in (q, q, k, v))
    logsumexp = torch.full((batch, count, queries), torch.nan)

    def call(name, strided, outputs):
        sizes = [batch, count, key_heads, queries, keys, depth, 256, causal]
        for tensor in strided:
            sizes += (0, 0, 0) if tensor is None else tensor.stride()[:3]
        kernels.agreed(name, sizes, [*strided, logsumexp], outputs, draw.randint(2, 5))

    call("attention_forward", [q, k, v, mask, out], [out, logsumexp])
    call("attention_backward", [d_out, q, k, v, mask, out, dq, dk, dv], [dq, dk, dv])
    actual = (out, logsumexp, dq, dk, dv)
    torch.testing.assert_close(actual, (*forward, *backward), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_short_sequences(kernels, seed):
    draw = random.Random(seed)
    for _ in range(12):
        check(kernels, draw, draw.randint(1, 70), draw.randint(1, 70))


@pytest.mark.parametrize("lengths", [(300, 20), (20, 1100), (600, 600)], ids=str)
def test_sequences_that_take_several_blocks(kernels, lengths):
    draw = random.Random(sum(lengths))
    for _ in range(3):
        check(kernels, draw, *lengths)
