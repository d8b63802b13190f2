"""Views and in-place changes must mean in a graph what they mean in eager PyTorch."""

import random

import pytest
import torch
from stepping import assert_like_eager, session_for

from abele.errors import CaptureError

VIEWS = [
    lambda x, r: x.transpose(r.randrange(x.dim()), -1),
    lambda x, r: x.permute(r.sample(range(x.dim()), x.dim())),
    lambda x, r: x[..., r.randrange(x.shape[-1]) :: r.choice([1, 2])],
    lambda x, r: x.unsqueeze(r.randrange(x.dim() + 1)),
    lambda x, r: x.unsqueeze(-1).select(0, r.randrange(len(x))),
    lambda x, r: x.reshape(-1, r.choice([1, x.shape[0]])),
    lambda x, r: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
    lambda x, r: x.unfold(0, 1, 2),
    lambda x, r: x.narrow(0, 0, (len(x) + 1) // 2),
    lambda x, r: x.contiguous(),
    lambda x, r: x.clone(),
    lambda x, r: x * 2,
]
CHANGES = [
    lambda x, y: x.add_(y.sum()),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.copy_(y.mean()),
    lambda x, y: x[0].zero_(),
    lambda x, y: x.masked_fill_(x > 1, 0.25),
    lambda x, y: x.index_add_(0, torch.tensor([0]), x[-1:] * 2),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    def program(x):
        choices, tensors = random.Random(seed), [x]
        for _ in range(14):
            first, second = choices.choices(tensors, k=2)
            if choices.random() < 0.6:
                tensors.append(choices.choice(VIEWS)(first, choices))
            else:
                choices.choice(CHANGES)(first, second)
        return tensors

    assert_like_eager(program, torch.randn(3, 4, 2), rtol=1e-4, atol=1e-4)


def through_strides(x):
    x.as_strided((2, 2), (1, 3), 1).mul_(3)
    return x, x.as_strided((3,), (2,))


def changing_shape(x):
    view = x[0]
    x.t_().unsqueeze_(0).add_(1)
    return x, view


def into_an_empty_tensor(x):
    return torch.add(x, 1, out=torch.empty(0))


def into_a_tensor_of_another_shape(x):
    out = torch.zeros(2)
    torch.matmul(x[0], x.t(), out=out)
    return out


def into_several_tensors(x):
    values, indices = torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    torch.max(x, 1, out=(values, indices))
    return values, indices


def summing_in_the_dtype_of_out(x):
    return torch.cumsum(x * 3, 1, out=torch.zeros(2, 3, dtype=torch.int64))


def shrinking(x):
    return x.resize_(2, 2)


def with_a_mask(x):
    x[x > 0] = -1
    x[:, x[0] < -0.5] = 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        through_strides,
        changing_shape,
        into_an_empty_tensor,
        into_a_tensor_of_another_shape,
        into_several_tensors,
        summing_in_the_dtype_of_out,
        shrinking,
        with_a_mask,
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements")
def test_changes_of_other_kinds(function):
    assert_like_eager(function, torch.randn(2, 3), gradients=False)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[0].add_(x), RuntimeError, "doesn't match the broadcast shape"),
        (lambda x: x.long().add_(x), RuntimeError, "can't be cast"),
        (lambda x: x.set_(x * 2), CaptureError, "replaces a tensor's memory"),
    ],
)
def test_impossible_changes_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        session_for(function, torch.ones(2, 3))
