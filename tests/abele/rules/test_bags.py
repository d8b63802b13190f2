import pytest
import torch
from stepping import assert_like_eager, compiled, run, session_for
from torch.nn import functional

from abele.errors import Fault

INDICES = torch.tensor([3, 1, 1, 0, 4, 2, 2, 3])
OFFSETS = torch.tensor([0, 3, 3, 5, 7])


def bags(**options):
    return lambda table, *rest: functional.embedding_bag(rest[0], table, *rest[1:], **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_eager(mode, backend):
    table = torch.randn(5, 6)
    assert_like_eager(bags(mode=mode, padding_idx=2), table, INDICES, OFFSETS)
    assert_like_eager(bags(mode=mode), table, INDICES.view(2, 4).int())


def test_weighted_bags_with_a_last_offset_match_eager():
    def weighted(table, factors, indices, offsets):
        options = {"mode": "sum", "include_last_offset": True, "padding_idx": 0}
        return bags(per_sample_weights=factors, **options)(table, indices, offsets)

    offsets = torch.tensor([0, 3, 3, 8])
    assert_like_eager(weighted, torch.randn(5, 6), torch.randn(8), INDICES, offsets)


def test_gradients_can_be_scaled_by_frequency():
    arguments = torch.randn(5, 6), INDICES.view(2, 4)
    _, scaled = compiled(bags(mode="sum", scale_grad_by_freq=True), *arguments, gradients=True)
    _, plain = compiled(bags(mode="sum"), *arguments, gradients=True)
    torch.testing.assert_close(scaled, plain / INDICES.bincount()[:, None])


def test_a_table_too_large_to_try_on_zeros(backend):
    assert_like_eager(bags(mode="mean"), torch.randn(40_000, 64), INDICES.view(2, 4))


@pytest.mark.parametrize("offsets", [[1, 3, 3, 5, 7], [0, 4, 3, 5, 7], [0, 3, 3, 5, 9]])
def test_bad_offsets_are_a_fault(offsets):
    table = torch.randn(5, 6)
    session = session_for(bags(), table, INDICES, OFFSETS, gradients=True)
    with pytest.raises(Fault, match="must start at 0, never fall"):
        run(session, table, INDICES, torch.tensor(offsets))
