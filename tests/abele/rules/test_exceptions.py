import math

import pytest
import torch
from stepping import assert_like_eager, compiled

from abele.errors import Fault
from abele.rules.exceptions import trapping


def trapped(function):
    def call(x):
        with trapping({"x": x}):
            return function(x)

    return call


@pytest.mark.parametrize(
    ("function", "values", "event"),
    [
        (lambda x: 1 / x, [1, 0], "divided by zero"),
        (lambda x: x * 0, [1, math.inf], "no real result"),
        (lambda x: x - x, [1, math.inf], "no real result"),
        (torch.sqrt, [math.nan, -1], "no real result"),
        (lambda x: x.exp().clamp(max=1), [1, 100], "overflowed"),
        (lambda x: x.half(), [1, 70000], "a conversion .* overflowed"),
        (lambda x: x.half()[None] @ x.half()[:, None], [300, 300], "overflowed"),
        (lambda x: x > 0, [1, math.nan], "compared a NaN"),
    ],
)
def test_the_first_bad_result_is_a_fault(function, values, event):
    with pytest.raises(Fault, match=f"Floating-point exception: .*{event}"):
        compiled(trapped(function), torch.tensor(values, dtype=torch.float32))
    good = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(compiled(trapped(function), good), [function(good)])


def test_a_gradient_that_is_not_finite_is_a_fault(backend):
    with pytest.raises(Fault, match="gradient of x is not finite"):
        compiled(trapped(torch.sqrt), torch.zeros(2), gradients=True)


def test_masks_of_infinities_are_no_fault():
    def attend(x):
        masked = x.masked_fill(torch.tensor([False, True, False]), -math.inf) * 2
        return masked.softmax(0), (x + -math.inf).exp(), (x * 0).norm()

    x = torch.randn(3)
    torch.testing.assert_close(compiled(trapped(attend), x, gradients=True)[:3], list(attend(x)))
    assert_like_eager(lambda x: 1 / x, torch.zeros(1), gradients=False)
