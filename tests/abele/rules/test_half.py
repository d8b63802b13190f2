import pytest
import torch
from stepping import compiled, eager, nodes_of, session_for
from torch.nn import functional

from abele.ir.graph import tensors_of, value

CASES = {
    "mm": (torch.mm, (4, 64), (64, 3)),
    "convolution": (functional.conv2d, (2, 3, 6, 6), (4, 3, 3, 3)),
    "layer_norm": (lambda x, w: functional.layer_norm(x, (8,), w), (3, 8), (8,)),
    "batch_norm": (lambda x, w: functional.batch_norm(x, None, None, w, None, True), (6, 4), (4,)),
    "attention": (
        lambda q, k: functional.scaled_dot_product_attention(q, k, k),
        (1, 2, 5, 8),
        (1, 2, 5, 8),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_halves_are_stored_narrow_and_computed_wide(name, dtype):
    function, *shapes = CASES[name]
    halves = [torch.randn(shape).to(dtype) for shape in shapes]
    results = compiled(function, *halves, gradients=True)
    expected = eager(function, *[x.float() for x in halves], gradients=True)
    tolerance = 8 * torch.finfo(dtype).eps
    assert {x.dtype for x in results} == {dtype}
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
    nodes = nodes_of(session_for(function, *halves, gradients=True))
    heavy = [value(node) for node in nodes if name in str(node.target)]
    assert {x.dtype for x in tensors_of(heavy)} == {torch.float32}


@pytest.mark.parametrize("data", [torch.float16, torch.float32])
@pytest.mark.parametrize("norm", [functional.batch_norm, functional.instance_norm])
def test_running_statistics_in_half_are_updated(norm, data, backend):
    def statistics(x, mean, variance):
        norm(x, mean, variance, None, None, True)
        return mean, variance

    x, running = (3 * torch.randn(8, 3, 4) + 2).to(data), torch.rand(2, 3).half()
    expected = eager(statistics, x.float(), *running.float())
    torch.testing.assert_close(compiled(statistics, x, *running), [y.half() for y in expected])


@pytest.mark.parametrize("pixels", [(70_000,), (2, 175, 200)])
def test_a_mean_loss_over_more_labels_than_a_half_can_count(pixels):
    def loss(scores, labels):
        return functional.cross_entropy(scores, labels) * 1000

    scores, labels = torch.randn(pixels[0], 2, *pixels[1:]).half(), torch.randint(2, pixels)
    results = compiled(loss, scores, labels, gradients=True)
    expected = eager(loss, scores.float(), labels, gradients=True)
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=0.01, atol=1e-4)
