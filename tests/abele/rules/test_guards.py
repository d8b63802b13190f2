import pytest
import torch
from stepping import assert_like_eager, compiled, eager, run, session_for
from torch.nn import functional

from abele.errors import Fault

GOOD = torch.tensor([2, 0, 1])

USES = {
    "index_select": lambda x, i: x.index_select(1, i),
    "index": lambda x, i: x[i, i],
    "index_put": lambda x, i: x.index_put((i,), x * 2, accumulate=True),
    "gather": lambda x, i: x.gather(0, i.view(1, 3)),
    "scatter_add": lambda x, i: x.scatter_add(1, i.expand(3, 3), x),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "embedding": lambda x, i: functional.embedding(i, x),
    "cross_entropy": lambda x, i: functional.cross_entropy(x, i),
    "bincount": lambda x, i: i.bincount(minlength=3) * x,
}


@pytest.mark.parametrize("name", USES)
def test_an_index_out_of_range_is_a_fault_and_the_step_runs_again(name):
    x = torch.randn(3, 3)
    session = session_for(USES[name], x, GOOD, gradients=True)
    for bad in (3, -4, 2**40):
        with pytest.raises(Fault, match=r"test_guards\.py:\d+ is out of range"):
            run(session, x, torch.tensor([0, bad, 1]))
    torch.testing.assert_close(run(session, x, GOOD), eager(USES[name], x, GOOD, gradients=True))


def test_negative_indices_and_ignored_labels_are_legal():
    assert_like_eager(USES["index"], torch.randn(3, 3), torch.tensor([-1, -3, 0]))
    assert_like_eager(USES["cross_entropy"], torch.randn(3, 3), torch.tensor([1, -100, 0]))


@pytest.mark.parametrize(
    "function",
    [lambda x: x[torch.tensor([True, False])], lambda x: x.index_put((x[:, :1] > 0,), x[0, 0])],
)
def test_a_mask_of_the_wrong_shape_is_refused(function):
    for runner in (eager, compiled):
        with pytest.raises(IndexError, match="shape of the mask"):
            runner(function, torch.randn(3, 3))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_is_a_fault(divide):
    assert_like_eager(divide, torch.tensor([7, -7]), torch.tensor([2, 3]), gradients=False)
    with pytest.raises(Fault, match="divided by zero"):
        compiled(divide, torch.tensor([7, -7]), torch.tensor([2, 0]))


def test_a_bincount_of_constants_needs_no_length():
    assert_like_eager(lambda w: torch.tensor([4, 1, 1]).bincount(w), torch.rand(3), gradients=False)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("flat", [False, True])
def test_the_ctc_loss_takes_lengths_that_vary(reduction, flat):
    def loss(scores, labels, lengths, counts):
        log_p = scores.log_softmax(2)
        return functional.ctc_loss(log_p, labels, lengths, counts, 0, reduction, True)

    labels = torch.tensor([1, 2, 2, 3, 1]) if flat else torch.tensor([[1, 2, 2], [3, 1, 2]])
    scores, lengths = torch.randn(6, 2, 4), torch.tensor([6, 4])
    session = session_for(loss, scores, labels, lengths, lengths, gradients=True)
    for lengths, counts in (([6, 4], [3, 2]), ([5, 1], [2, 3])):
        arguments = scores, labels, torch.tensor(lengths), torch.tensor(counts)
        torch.testing.assert_close(
            run(session, *arguments), eager(loss, *arguments, gradients=True)
        )
    with pytest.raises(Fault, match="CTC label is out of range"):
        run(session, scores, labels + 3, *arguments[2:])
    with pytest.raises(Fault, match="do not fit together"):
        run(session, scores, labels, torch.tensor([7, 4]), arguments[3])


def test_bincount_sums_all_weights_but_float32_in_float64(backend):
    def counts(labels, w):
        types = torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32
        return [labels.bincount(w.to(dtype), minlength=2) for dtype in types]

    assert_like_eager(counts, torch.arange(600) % 2, torch.ones(600), gradients=False)


def test_masked_scatter_has_gradients_and_needs_enough_elements(backend):
    def filled(x, mask, source):
        return x.masked_scatter(mask, source)

    x, mask, source = torch.randn(2, 4), torch.tensor([True, False, False, True]), torch.randn(5)
    session = session_for(filled, x, mask, source, gradients=True)
    with pytest.raises(Fault, match="fewer elements"):
        run(session, x, torch.ones_like(mask), source)
    expected = eager(filled, x, mask, source, gradients=True)
    torch.testing.assert_close(run(session, x, mask, source), expected)
