"""Collectives in the middle of a step, against the same sums over a stack of replicas."""

import pytest
import torch
from stepping import loss_of, run, session_for

from abele.errors import CaptureError
from abele.functional import collectives

PAIRS = [[0, 2], [1, 3]]

CASES = {
    "sum": (collectives.all_reduce, lambda xs: xs.sum(0).expand_as(xs)),
    "mean of pairs": (
        lambda x: collectives.all_reduce(x, "mean", PAIRS),
        lambda xs: (xs + xs.roll(2, 0)) / 2,
    ),
    "gather": (collectives.all_gather, lambda xs: xs.expand(4, *xs.shape)),
    "scatter": (collectives.reduce_scatter, lambda xs: xs.sum(0).view(4, 3)),
    "all to all": (collectives.all_to_all, lambda xs: xs.transpose(0, 1)),
    "index": (
        lambda x: x * collectives.replica_index(),
        lambda xs: xs * torch.arange(4).view(4, 1, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend):
    ours, stacked = CASES[name]
    xs = torch.randn(4, 4, 3, requires_grad=True)
    session = session_for(lambda x: ours(x.sin()).tanh(), xs[0], gradients=True, replicas=4)
    expected = stacked(xs.sin()).tanh()
    (gradient,) = torch.autograd.grad(sum(loss_of([each]) for each in expected), xs)
    torch.testing.assert_close(run(session, xs.detach()), [expected, gradient])


def test_groups_must_cover_the_replicas():
    with pytest.raises(CaptureError, match="each of the 3 replicas once"):
        session_for(lambda x: collectives.all_reduce(x, groups=PAIRS), torch.ones(1), replicas=3)
