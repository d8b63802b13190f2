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
    lambda x, r: x.expand(2, *x.shape)[1],
    lambda x, r: x.unfold(0, min(len(x), 2), 1)[0],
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
        (lambda x: x.expand(2, 2, 3).add_(1), CaptureError, "result of expand .* share one place"),
        (lambda x: x.unfold(1, 2, 1).mul_(2), CaptureError, "result of unfold .* share one place"),
        (lambda x: x[1].view(torch.int32).unfold(0, 1, 2).zero_(), CaptureError, "unfold.*Clone"),
    ],
)
def test_impossible_changes_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        session_for(function, torch.ones(2, 3))


def complex_view(x):
    return torch.view_as_complex(x.view(-1, 2))


WRITES = [
    lambda x: x.view(torch.int32).bitwise_and_(-65536),
    lambda x: x[:, 1].view(torch.int32).bitwise_xor_(-(2**31)),
    lambda x: x.view(torch.int32).unfold(1, 1, 2).zero_(),
    lambda x: x[1:].view(torch.uint8)[:, ::4].zero_(),
    lambda x: x.view(torch.int64)[0].bitwise_and_(-(2**32)),
    lambda x: x.view(torch.int16).copy_(torch.arange(33, dtype=torch.int16)[1:].view(4, 8)),
    lambda x: complex_view(x).mul_(1j),
    lambda x: complex_view(x).real.add_(1),
    lambda x: complex_view(x).conj().add_(2j),
    lambda x: complex_view(x).conj().imag[1:].add_(3),
    lambda x: complex_view(x).conj().resolve_conj().mul_(2),
    lambda x: (complex_view(x).conj(), x.add_(1))[0].mul_(1 + 1j),
    lambda x: x.expand(3, 4, 4)[1].add_(1),
    lambda x: x[0].expand(3, 4).fill_(2),
    lambda x: x[1:].unfold(1, 2, 1).fill_(x[0, 0]),
    lambda x: x.unfold(1, 2, 1)[:, 0].add_(1),
    lambda x: x.unfold(1, 3, 1)[1:].zero_(),
    lambda x: x.as_strided((3, 3), (1, 1))[0].mul_(2),
    lambda x: x.as_strided((3, 2), (2, 3)).mul_(2),
]


def test_writes_through_every_kind_of_view(backend):
    def function(x):
        copies = [x.clone() for _ in WRITES]
        for write, copy in zip(WRITES, copies, strict=True):
            write(copy)
        return copies

    assert_like_eager(function, torch.randn(4, 4), gradients=False, rtol=1e-6, atol=1e-30)


def test_gradients_pass_through_writes_to_views():
    def function(x):
        x.unfold(1, 2, 1)[:, 1].mul_(3)
        x.expand(2, 4, 4)[1, 0].mul_(-2)
        complex_view(x).conj().mul_(2 + 1j)
        return x, torch.view_as_real(complex_view(x).conj() * complex_view(x * 2 + 1))

    assert_like_eager(function, torch.randn(4, 4))
