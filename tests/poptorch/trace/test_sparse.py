import pytest
import torch
from small_models import Lambda, assert_trains_like_eager, infer
from torch import nn

import poptorch

DENSE = torch.tensor([[0, 2.0, 0], [1, 0, 0], [0, 0, 3]])
SPARSE = DENSE.to_sparse()


def test_a_sparse_constant_can_be_read():
    def read(x):
        flipped = (SPARSE * torch.tensor(2.0)).t().coalesce()
        assert (flipped.layout, flipped.sparse_dim()) == (torch.sparse_coo, 2)
        return x[flipped.indices()[1]] * flipped.values() + float(SPARSE.values().numpy().sum())

    x = torch.randn(3)
    torch.testing.assert_close(infer(read, x), read(x))


def test_products_with_one_train(backend):
    rows = DENSE.to_sparse_csr()
    products = Lambda(lambda x: torch.sparse.mm(SPARSE, x) + SPARSE @ x + rows.mm(x) + x @ SPARSE)
    assert_trains_like_eager(nn.Sequential(nn.Linear(3, 3), products), torch.randn(3, 3) / 9)


def test_the_rest_is_refused():
    for function in (lambda x: x + SPARSE, lambda x: SPARSE.mul_(2)):
        with pytest.raises(poptorch.Error, match="to_dense"):
            infer(function, torch.ones(3, 3))
    assert torch.equal(SPARSE.to_dense(), DENSE)
    model = nn.Linear(3, 3)
    model.register_buffer("pattern", SPARSE)
    with pytest.raises(poptorch.Error, match="pattern is sparse"):
        poptorch.inferenceModel(model)(torch.ones(3))
