"""Annotations that name what is imported only for type checkers, as Python 3.14 allows."""

import sys

import pytest
import torch

import abele
import poptorch
from abele import custom_ops

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")


def test_forward_and_a_custom_op(backend):
    @custom_ops.register("test.signatures", "Twice")
    def twice(x: Absent) -> Absent:  # noqa: F821
        return x + x

    class Model(torch.nn.Module):
        def forward(self, x: Absent, offset: Absent = 1) -> Absent:  # noqa: F821
            return poptorch.custom_op([x], "Twice", "test.signatures", 1, [x])[0] + offset

    x = torch.randn(3)
    torch.testing.assert_close(poptorch.inferenceModel(Model())(x), 2 * x + 1)


def test_a_compiled_function(backend):
    @abele.compile(strict=True)
    def step(x: Absent) -> Absent:  # noqa: F821
        def inner(y: Absent) -> Absent:  # noqa: F821
            return y.sin()

        return inner(x)

    for x in torch.randn(5, 3):
        torch.testing.assert_close(step(x), x.sin())
