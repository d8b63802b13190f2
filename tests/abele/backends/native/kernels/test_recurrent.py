import pytest
import torch

from abele.backends.native.kernels import library
from abele.ops.recurrent import recurrent, recurrent_backward

PRODUCTS = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


@pytest.mark.parametrize("cell", PRODUCTS)
@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "threads"),
    [(1, 1, 1, 2), (5, 7, 21, 3), (4, 9, 64, 3), (3, 2, 150, 4), (3, 13, 370, 2)],
)
def test_the_time_loop_matches_its_operators(kernels, cell, steps, batch, hidden, threads):
    rows = PRODUCTS[cell] * hidden
    inputs, weight = torch.randn(steps, batch, rows), torch.randn(rows, hidden) / hidden**0.5
    initial, d_final = torch.randn(2, 2 if cell == "lstm" else 1, batch, hidden)
    bias, d_hidden = torch.randn(rows) if batch % 2 else None, torch.randn(steps, batch, hidden)
    shared = torch.full((library.recurrent_shared_size(weight.shape),), torch.nan)
    sizes = [list(PRODUCTS).index(cell), steps, batch, hidden]

    def compare(name, operator, *operands):
        expected = operator(cell, *operands)
        results = tuple(torch.full_like(tensor, torch.nan) for tensor in expected)
        kernels.agreed(name, sizes, [*operands, *results, shared], results, threads)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=2e-5)
        return expected

    states, gates = compare("recurrent_forward", recurrent, inputs, initial, weight, bias)
    compare("recurrent_backward", recurrent_backward, d_hidden, d_final, states, gates, weight)
