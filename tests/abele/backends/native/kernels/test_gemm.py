import random
from itertools import product

import pytest
import torch

from abele.backends.native.kernels import library

LARGE = [
    (1, 16, 256, 784),
    (1, 256, 784, 16),
    (1, 470, 131, 500),
    (1, 270, 270, 1030),
    (1, 40, 2100, 33),
    (3, 100, 10, 2100),
    (1, 1, 2100, 270),
    (2, 1, 4301, 131),
    (2, 3, 530, 1001),
]


LAYOUTS = ["rows", "columns"] * 3 + ["padded", "stepped", "shared", "repeated"]
RESULTS = ["stored", "held", "added", "both"]


def operand(kind, batch, rows, columns):
    """A stack of matrices in one of the layouts that views give."""
    if kind == "columns":
        return torch.randn(batch, columns, rows).mT
    if kind == "padded":
        return torch.randn(batch, rows, columns + 200)[..., 200:]
    if kind == "stepped":
        return torch.randn(batch, rows, columns, 2)[..., 1]
    shape = (1 if kind == "shared" else batch, 1 if kind == "repeated" else rows, columns)
    return torch.randn(shape).expand(batch, rows, columns)


def check(kernels, draw, shape, choices=None):
    batch, m, n, k = shape
    a_kind, b_kind, result = choices or map(draw.choice, (LAYOUTS, LAYOUTS, RESULTS))
    a, b = operand(a_kind, batch, m, k), operand(b_kind, batch, k, n)
    packed, threads = draw.random() < 0.2, draw.randint(2, 6)
    bias = torch.randn(n) if result != "added" and draw.random() < 0.5 else None
    margin = torch.randn(batch, m, n + draw.choice([0, 3]))
    c, untouched = margin[..., :n], margin[..., n:].clone()
    expected = a.double() @ b.double() + (c if result == "added" else 0 if bias is None else bias)
    sizes = [batch, m, n, k, *a.stride(), *b.stride(), *c.stride()[:2], packed, result == "added"]
    if packed:
        source, b = b, torch.full((library.gemm_packed_size(batch, k, n),), torch.nan)
        kernels("gemm_pack", sizes, [source, b], threads)
    seen = torch.zeros(batch, m, n) if result in ("held", "both") else None
    outputs = [None if result == "held" else c, seen]
    kernels.agreed("gemm", sizes, [a, b, bias, *outputs], outputs, threads)
    for output in outputs:
        if output is not None:
            torch.testing.assert_close(output, expected.float(), rtol=1e-4, atol=1e-6 * (k + 9))
    assert torch.equal(margin[..., n:], untouched)


@pytest.mark.parametrize("seed", range(6))
def test_small_products_in_any_layout(kernels, seed):
    draw = random.Random(seed)
    for _ in range(40):
        m, n, k = (draw.randint(1, draw.choice([4, 20, 70, 150])) for _ in range(3))
        check(kernels, draw, (draw.choice([1, 1, 2, 3, 17]), m, n, k))


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_products_that_take_several_blocks(kernels, shape):
    draw = random.Random(sum(shape))
    for choices in product(LAYOUTS[:2], LAYOUTS[:2], RESULTS[:3]):
        check(kernels, draw, shape, choices)


@pytest.mark.parametrize("shape", [(1, 5, 7, 0), (1, 0, 7, 3), (1, 5, 0, 3), (0, 5, 7, 3)], ids=str)
def test_empty_products(kernels, shape):
    draw = random.Random(0)
    for _ in range(8):
        check(kernels, draw, shape)


@pytest.mark.parametrize(
    ("shape", "threads", "pools"),
    [((600, 150, 210), 16, True), ((600, 150, 210), 3, False), ((40, 900, 210), 16, False)],
)
def test_threads_that_need_the_same_columns_pack_them_once(kernels, shape, threads, pools):
    m, n, k = shape
    a, b, c = torch.randn(1, m, k), torch.randn(1, n, k).mT, torch.empty(1, m, n)
    sizes = [1, m, n, k, *a.stride(), *b.stride(), *c.stride()[:2], False, False]
    kernels.agreed("gemm", sizes, [a, b, None, c, None], [c], threads)
    torch.testing.assert_close(c, a @ b, rtol=1e-4, atol=1e-4)
    pooled, private = (
        int((x.isfinite() & (x != 0)).sum()) for x in (kernels.pool, kernels.scratch)
    )
    assert (pooled, private > 0) == (k * n * pools, not pools)
