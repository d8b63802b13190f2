"""Embeddings with sparse gradients train as they do in eager."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from twins import Twins, update

import abele
from abele.errors import EagerWarning

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "SparseAdam": partial(optim.SparseAdam, lr=0.1),
}


def ids(seed):
    """Some are repeated, and how many, and how many are padding, varies."""
    return (torch.randint(12, (3, 4), generator=torch.Generator().manual_seed(seed)),)


def trained(make, loss=lambda w, x: w.table(x).sin().sum(), kind=nn.Embedding, **options):
    def build(w):
        w.table = kind(200, 3, sparse=True, **options)
        w.optimizer = make(w.table.parameters())
        return lambda x: update(w.optimizer, loss(w, x))

    return build


def assert_same_entries(twins):
    ours, theirs = (world.table.weight.grad for world in (twins.compiled, twins.eager))
    assert ours.is_coalesced() == theirs.is_coalesced()
    assert torch.equal(ours._indices(), theirs._indices())
    torch.testing.assert_close(ours._values(), theirs._values())


@pytest.mark.parametrize("padding", [None, 0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding(backend, name, padding):
    twins = Twins(trained(OPTIMIZERS[name], padding_idx=padding)).run(8, ids)
    twins.assert_compiled()
    assert not twins.report.variants[0].in_pytorch
    assert_same_entries(twins)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bag(name, mode):
    def loss(w, x):
        factors = x.flatten() / 7 if mode == "sum" else None
        return w.table(x.flatten(), torch.tensor([0, 5, 5, 6]), factors).sin().sum()

    build = trained(OPTIMIZERS[name], loss, nn.EmbeddingBag, mode=mode, padding_idx=2)
    twins = Twins(build).run(6, ids)
    twins.assert_compiled()
    assert_same_entries(twins)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_table_that_is_used_twice_with_a_schedule(backend, name):
    def loss(w, x):
        return (w.table(x) * w.table(x.T.int() + 1).sum(1).mean(0)).sum()

    def decay(w):
        w.optimizer.param_groups[0]["lr"] *= 0.9

    make = partial(OPTIMIZERS[name], maximize=True)
    twins = Twins(trained(make, loss, padding_idx=1)).run(8, ids, decay)
    twins.assert_compiled(2)
    twins.assert_settled(2, ids, decay)


def test_a_batch_of_nothing_but_padding():
    twins = Twins(trained(OPTIMIZERS["SparseAdam"], padding_idx=0)).run(4, ids)
    twins.assert_settled(1, lambda _: (torch.zeros(3, 4, dtype=torch.int64),))
    assert_same_entries(twins)


def test_a_dense_use_makes_the_gradient_dense():
    build = trained(OPTIMIZERS["SGD"], lambda w, x: (w.table(x) @ w.table.weight.T).sin().mean())
    Twins(build).run(5, ids).assert_compiled()


def test_two_backward_passes_and_an_update_by_hand():
    def build(w):
        w.table = nn.Embedding(200, 3, sparse=True)

        def step(x):
            w.table.zero_grad()
            for rows in x:
                w.table(rows).sin().sum().backward()
            w.table.weight.grad /= 3
            w.table.weight.data.sub_(0.1 * w.table.weight.grad)
            return w.table.weight.grad.to_dense().norm()

        return step

    Twins(build).run(5, ids).assert_compiled()


def test_the_users_code_sees_only_eagers_entries():
    def build(w):
        train = trained(OPTIMIZERS["SGD"], padding_idx=0)(w)

        def step(x):
            train(x)
            grad = w.table.weight.grad.coalesce()
            return grad.indices(), grad.values().mean(), w.table.weight.grad._nnz()

        return step

    twins = Twins(build).run(4, lambda _: ids(0))
    twins.assert_settled(2, lambda _: (ids(0)[0].flip(0),))
    twins.run(2, ids)


CHANGES = {
    "mul_": lambda grad: grad.mul_(0.5),
    "div_": lambda grad: grad.div_(2),
    "add_": lambda grad: grad.add_(grad.clone()),
    "values": lambda grad: grad._values().clamp_(-0.2, 0.2),
    "coalesced": lambda grad: grad.coalesce().div_(2),
}


@pytest.mark.parametrize("count, padding", [(12, None), (12, 8), (1, None)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_through_data_reaches_the_gradient_only_if_it_does_in_eager(name, count, padding):
    def build(w):
        w.table = nn.Embedding(200, 3, padding, sparse=True)

        def step(x):
            w.table.zero_grad()
            w.table(x.flatten()[:count]).sin().sum().backward()
            CHANGES[name](other := w.table.weight.grad.data)
            return other.to_dense(), w.table.weight.grad.to_dense()

        return step

    Twins(build).run(4, lambda _: ids(0)).assert_compiled()


def test_the_state_goes_on_in_eager():
    def go_on(w):
        saved = w.optimizer.state_dict()
        w.optimizer = optim.SparseAdam(w.table.parameters())
        w.optimizer.load_state_dict(saved)
        w.optimizer.step()

    Twins(trained(OPTIMIZERS["SparseAdam"])).run(5, ids).do(go_on)


def test_a_bad_id_changes_nothing(backend):
    twins = Twins(trained(OPTIMIZERS["Adagrad"]), strict=False).run(4, ids)
    twins.fail(IndexError, lambda w: w.step(ids(0)[0] + 195))


def test_many_calls_and_a_check(backend):
    twins = Twins(trained(OPTIMIZERS["Adagrad"], padding_idx=0)).run(4, ids)
    rows = torch.stack([ids(seed)[0] for seed in range(5)])
    assert abele.check(twins.compiled.step, rows[0]).largest < 1e-5
    twins.do(
        lambda w: w.step.scan(rows) if w is twins.compiled else torch.stack([*map(w.step, rows)])
    )


def with_momentum(w):
    return trained(partial(optim.SGD, lr=0.1, momentum=0.9))(w)


def accumulating(w):
    w.table = nn.Embedding(200, 3, sparse=True)
    return lambda x: w.table(x).sin().sum().backward()


def with_checked_indices(w):
    return lambda x: torch.sparse_coo_tensor(x[:1], x[1] / 2, [12], check_invariants=True)


def forward_only(w):
    w.table = nn.EmbeddingBag(200, 3, sparse=True)
    return lambda x: w.table(x).sum()


@pytest.mark.parametrize("build", [with_momentum, accumulating, with_checked_indices, forward_only])
def test_what_runs_eagerly(build):
    with pytest.warns(EagerWarning, match="sparse"):
        Twins(build, strict=False).run(4, ids)
