"""Copies that transpose large matrices are calls of the library, and move the same elements."""

import pytest
import torch
from native_support import assert_matches_eager, plan, run

from abele.backends import native

COPIES = {
    "matrix": (lambda x: x.t(), (70, 1100)),
    "channels last": (lambda x: x.permute(0, 2, 3, 1), (3, 17, 9, 11)),
    "batch in the middle": (lambda x: x.permute(2, 1, 0), (33, 5, 40)),
    "part": (lambda x: x[3:-2:2, 5:].t(), (131, 90)),
    "reversed": (lambda x: x.flip(0).t(), (64, 65)),
    "repeated": (lambda x: x.t().expand(3, -1, -1), (50, 47)),
    "into a part": (lambda x: torch.cat([x + 1, x.t()], 1), (67, 67)),
}


@pytest.mark.parametrize("name", COPIES)
def test_the_library_transposes(name):
    function, shape = COPIES[name]
    source = native.generate(plan([(function, [torch.zeros(shape)])])[0])
    assert "transpose_matrices" in source.library_calls


def test_the_elements_are_those_of_eager(three_threads):
    torch.manual_seed(0)
    cases = [(function, [torch.randn(shape)]) for function, shape in COPIES.values()]
    for outcome, case in zip(run(cases), cases, strict=True):
        assert_matches_eager(outcome.results, *case, slack=0)


def test_state_can_be_replaced_by_its_own_transpose():
    x = torch.randn(80, 80)
    (outcome,) = run([(torch.t, [x])], updates=True)
    assert torch.equal(outcome.results[0], x.t())
