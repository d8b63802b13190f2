"""Kernels that differ only in their sizes share a function."""

import torch
import torch.nn.functional as F
from native_support import plan, run, with_gradients

from abele.backends import native
from abele.backends.native import sharing


def block(x, weight, gain):
    return F.silu(F.batch_norm(F.conv2d(x, weight), None, None, gain, gain, True))


def cases(sizes):
    random = torch.Generator().manual_seed(0)
    shapes = [[(2, 3, side, side), (width, 3, 1, 1), (width,)] for width, side in sizes]
    return [
        (with_gradients(block), [torch.randn(x, generator=random).requires_grad_() for x in each])
        for each in shapes
    ]


def test_a_large_programs_code_hardly_grows_with_its_sizes(monkeypatch):
    monkeypatch.setattr(sharing, "_LEAST_SAVING", 0)
    few, many = (
        native.generate(plan(cases([(16 * n, 5) for n in range(2, last)]))[0]) for last in (4, 12)
    )
    assert len(many.functions) > 3 * len(few.functions)
    shared = [len(sharing.share(list(source.functions)).bodies) for source in (few, many)]
    assert shared[1] < 2 * shared[0]


def test_shared_functions_give_the_same_bits(monkeypatch):
    programs = cases([(32, 5), (48, 6), (20, 5), (41, 7), (96, 40), (80, 44)])
    monkeypatch.setattr(sharing, "_LEAST_SAVING", float("inf"))
    apart = [outcome.results for outcome in run(programs)]
    monkeypatch.setattr(sharing, "_LEAST_SAVING", 0)
    assert "a[-1]" in native.generate(plan(programs)[0]).code
    shared = [outcome.results for outcome in run(programs)]
    torch.testing.assert_close(shared, apart, rtol=0, atol=0)
