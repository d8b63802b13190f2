"""Numbers taken from tensors, numbers that change, branches, and sizes that depend on data."""

import math

import pytest
import torch
from torch.nn import functional as F
from twins import Twins, batch, learner, update


def test_item_and_float_give_python_numbers(backend):
    def build(w):
        train = learner(w)

        def step(x, y):
            loss = train(x, y)
            hits = (x > 0).sum().item()
            return loss.item(), float(loss), hits, hits / 20, math.exp(loss.item()), x[0].tolist()

        return step

    twins = Twins(build).run()
    twins.assert_compiled()
    assert [*map(type, twins.call(*batch(9)))] == [float, float, int, float, float, list]


def test_a_number_from_a_tensor_goes_back_into_one():
    def step(x, _):
        largest = x.abs().max().item()
        row = -x[x[:, 0].argmax()]
        return x / largest, torch.full((2,), largest), x.clamp(max=largest / 2), row

    Twins(lambda w: step).run().assert_compiled()


USES = {
    "a factor": lambda x, k: x * k + (1 - k) / 2,
    "a keyword": lambda x, k: torch.add(x, x, alpha=k).clamp(-k, k),
    "a power": lambda x, k: x.abs() ** k + k**2,
    "a fill": lambda x, k: x.masked_fill(x > 0, k) + torch.tensor(k),
    "a slope": lambda x, k: F.leaky_relu(x, k),
    "math": lambda x, k: x * math.exp(-k) * math.sqrt(k) + math.cos(k),
    "a minimum": lambda x, k: x * min(1.0, k) * max(k, 0.0),
    "the result": lambda x, k: (x + 1, k, k * 2),
}


@pytest.mark.parametrize("use", USES)
def test_a_changing_float_argument(use):
    twins = Twins(lambda w: USES[use]).run(8, lambda i: (batch(i)[0], 0.1 + i / 20))
    twins.assert_compiled(2)


def test_a_changing_int_keeps_pythons_arithmetic():
    def step(x, n):
        return x * n, n // 3, n % 3, n / 2, n * 2**70, torch.arange(3) + n

    twins = Twins(lambda w: step).run(10, lambda i: (batch(i)[0], 2 * i - 9))
    twins.assert_compiled(2)


def test_equal_numbers_of_different_types_are_told_apart():
    twins = Twins(lambda w: lambda k: (torch.arange(3) * k, k, 1 / (torch.ones(1) * k)))
    for k in [1] * 3 + [1.0] * 3 + [True] * 3 + [0.0] * 3 + [-0.0, math.inf, math.nan, 1]:
        twins.call(k)
    assert twins.report.compiled_calls >= 4


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x[:n].sum(0),
        lambda x, n: x[n],
        lambda x, n: x.repeat(n, 1),
        lambda x, n: sum(x * i for i in range(n)),
        lambda x, n: x * [1.0, 2.0, 3.0, 4.0][n],
        lambda x, n: x * {1: 0.5, 2: 0.25, 3: 8.0}[n],
        lambda x, n: (x + 1, f"{n:03d}", str(n), isinstance(n, int), type(n)),
    ],
)
def test_a_changing_int_is_a_size_an_index_or_text(use):
    twins = Twins(lambda w: use, strict=False).run(15, lambda i: (batch(i)[0], 1 + i % 3))
    assert twins.report.captures <= 5


def test_an_update_is_skipped_if_the_loss_is_not_finite():
    def build(w):
        learner(w)
        w.skipped = 0

        def step(x, y):
            loss = F.mse_loss(w.net(x), y)
            if torch.isfinite(loss):
                update(w.optimizer, loss)
            else:
                w.skipped += 1
            return loss.item()

        return step

    def data(i):
        x, y = batch(i)
        return x, y * math.inf if i % 4 == 3 else y

    twins = Twins(build).run(16, data)
    twins.assert_compiled(3)
    assert twins.compiled.skipped == 4


def test_a_branch_on_a_counter():
    def build(w):
        train = learner(w)
        w.calls = 0

        def step(x, y):
            w.calls += 1
            if w.calls % 4 == 0:
                w.net[0].weight.data.mul_(0.5)
            return train(x, y)

        return step

    twins = Twins(build).run(12)
    twins.assert_settled(8)
    twins.assert_compiled(3)


def test_a_late_branch_repeats_no_write_and_no_draw(backend):
    def build(w):
        train = learner(w)
        w.calls, w.log = 0, []

        def step(x, y):
            loss = train(x + torch.randn_like(x), y)
            w.calls += 1
            w.log.append(loss)
            return loss * 2 if x.sum() > 0 else -loss

        return step

    twins = Twins(build).run(12, lambda i: (batch(i)[0].abs() * (-1) ** (i // 3), batch(i)[1]))
    twins.assert_compiled(3)


def test_a_loop_runs_until_a_tensor_is_small():
    def step(x):
        while x.norm() > 1:
            x = x / 2
        return x

    twins = Twins(lambda w: step).run(12, lambda i: (torch.tensor([1.5 * 2 ** (i % 3)]),))
    twins.assert_compiled(3)


def masked(w):
    learner(w)
    return lambda x, y, mask: update(w.optimizer, F.mse_loss(w.net(x)[mask], y[mask]))


def test_a_boolean_mask(backend):
    def data(i):
        return *batch(i), (torch.arange(5) < 2 + i % 2).roll(i)

    Twins(masked).run(10, data).assert_compiled(2)


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_mask_whose_count_never_repeats():
    twins = Twins(masked, strict=False)
    twins.run(24, lambda i: (*batch(i, 30), torch.arange(30) <= i))
    assert len(twins.report.variants) <= 16


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.masked_select(x > 0),
        lambda x: len(x[x > 0]),
        lambda x: torch.zeros(int(x.sum())),
        lambda x: x.clone().index_put_((x > 0,), torch.tensor(7)),
    ],
)
def test_other_sizes_that_depend_on_data(use):
    rows = torch.tensor([[0, 1, 1, 0], [2, 0, 1, 3]])
    Twins(lambda w: use).run(10, lambda i: (rows[i % 2].roll(i),)).assert_compiled(3)
