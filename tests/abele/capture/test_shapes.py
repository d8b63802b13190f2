"""Results found without data have the geometry and the errors of eager PyTorch."""

from itertools import product

import pytest
import torch

from abele.capture.shapes import geometry, infer

aten = torch.ops.aten
SHAPES = [(), (5,), (4, 1), (1, 5), (4, 5), (6, 1, 1, 1), (1, 3, 1, 1), (6, 3, 1, 1), (6, 3, 4, 5)]


def layouts():
    for shape in SHAPES:
        x = torch.zeros(shape)
        yield from (x, x.int(), x.expand(6, 3, 4, 5))
        if x.dim() == 4:
            yield torch.empty_like(x, memory_format=torch.channels_last)


def test_pointwise_results_are_laid_out_as_in_eager():
    for x, y in product(layouts(), repeat=2):
        for operator in aten.mul.Tensor, aten.lt.Tensor:
            assert geometry(infer(operator, (x, y), {}, True)) == geometry(operator(x, y))


@pytest.mark.parametrize("order", [torch.preserve_format, torch.channels_last])
def test_copies_are_laid_out_as_in_eager(order):
    options = {"dtype": torch.float16, "memory_format": order}
    for x in (x for x in layouts() if x.dim() == 4):
        found = infer(aten._to_copy.default, (x,), options, True)
        assert geometry(found) == geometry(aten._to_copy.default(x, **options))


def test_an_error_names_the_real_sizes():
    with pytest.raises(RuntimeError, match=r"\(5\) must match the size of tensor b \(7\)"):
        infer(aten.add.Tensor, (torch.zeros(3, 5), torch.zeros(3, 7)), {}, True)
