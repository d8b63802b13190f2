"""The user's own tensors are read and written in place, whatever their type and shape."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Twins, batch, learner, mlp, update

import abele


def test_weights_buffers_and_moments_stay_where_they_are(backend):
    twins = Twins(lambda w: learner(w, mlp(nn.BatchNorm1d(6)))).run(1)

    def tensors(w):
        moments = [state["momentum_buffer"] for state in w.optimizer.state.values()]
        return [*w.net.parameters(), *w.net.buffers(), *moments]

    before = [(x, x.data_ptr()) for x in tensors(twins.compiled)]
    twins.do(lambda w: setattr(w, "arrays", [x.detach().numpy() for x in tensors(w)]))
    twins.run().assert_compiled(2)
    for (old, address), new in zip(before, tensors(twins.compiled), strict=True):
        assert new is old and new.data_ptr() == address


def test_a_frozen_weight_is_edited_through_numpy(backend):
    def build(w):
        w.net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64)).requires_grad_(False)
        w.array = w.net[2].weight.numpy()
        return lambda x, _: w.net(x)

    def edit(w):
        w.array[3] += 0.5

    Twins(build).run(between=edit).assert_compiled()


def test_two_compiled_functions_and_eager_code_share_the_weights():
    def build(w):
        step = learner(w)
        w.predict = w.compile(torch.no_grad()(lambda x: w.net(x)))
        return step

    def between(w):
        w.net[0].weight.data.mul_(0.9)
        return w.predict(torch.ones(2, 4)), w.net.state_dict()

    Twins(build).run(between=between).assert_compiled()


def test_results_of_earlier_calls_keep_their_values():
    twins = Twins(learner)
    twins.do(lambda w: [w.step(*batch(i)) for i in range(8)])
    twins.assert_compiled()


def test_a_result_that_is_an_argument_or_a_view_of_state_stays_so():
    def build(w):
        w.total = torch.zeros(5, 4)

        def step(x, _):
            w.total += x
            fresh = x + 1
            return x.mul_(2), w.total, w.total[1], fresh, fresh, fresh[0]

        return step

    def call_and_edit(w, i):
        x, y = batch(i)
        results = w.step(x, y)
        results[2].add_(1)
        results[5].zero_()
        return x, results

    twins = Twins(build)
    for i in range(5):
        twins.do(lambda w, i=i: call_and_edit(w, i))
    twins.assert_compiled()


def test_a_result_has_eagers_strides():
    twins = Twins(lambda w: lambda x, _: (x.t() * 2, (x + 1).t(), x.sum(0).expand(3, 4)))
    for i in range(4):
        twins.do(lambda w, i=i: [result.stride() for result in w.step(*batch(i))])
    twins.assert_compiled()


def test_a_constant_made_in_the_step_is_new_on_each_call():
    twins = Twins(lambda w: lambda: (torch.zeros(3), torch.tensor([1.0, 2.0])))
    for _ in range(5):
        twins.do(lambda w: [result.add_(1) for result in w.step()])
    twins.assert_compiled()


def test_tied_weights_and_weights_that_are_views_of_one_buffer():
    def build(w):
        net = mlp(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        net[4].weight = net[2].weight
        w.flat = torch.randn(12)
        net[2].bias.data, net[4].bias.data = w.flat.split(6)
        return learner(w, net)

    Twins(build).run().assert_compiled()


def test_float64_and_int64_keep_every_bit(backend):
    def build(w):
        w.count, w.total = torch.tensor(2**60 + 1), torch.ones((), dtype=torch.float64)

        def step(amount):
            w.count += 2**33 + 1
            w.total += amount
            return w.count * 3 % 1_000_003, (w.total - 1) * 1e12

        return step

    twins = Twins(build).run(8, lambda i: ((i + 1) * 1e-12,))
    twins.assert_compiled(2)
    assert twins.compiled.total.item() == twins.eager.total.item()


def test_training_in_float64():
    twins = Twins(lambda w: learner(w, mlp(nn.LayerNorm(6)).double()))
    twins.run(8, lambda i: batch(i, dtype=torch.float64)).assert_compiled()


def test_autocast_inside(backend):
    def build(w):
        learner(w)

        def step(x, y):
            with torch.autocast("cpu", torch.bfloat16):
                out = w.net(x)
                loss = F.mse_loss(out, y)
            return out.detach(), update(w.optimizer, loss)

        return step

    twins = Twins(build, tolerance=0.1 if backend == "native" else 0).run(5)
    twins.assert_compiled()
    assert [x.dtype for x in twins.call(*batch(9))] == [torch.bfloat16, torch.float32]


MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
def test_inference_follows_the_mode_of_its_caller(mode):
    def build(w):
        w.net = mlp(nn.BatchNorm1d(6), nn.Dropout()).eval()
        return w.net

    def predict(w, context):
        with context():
            out = w.step(batch(0)[0])
        return out, out.is_inference()

    twins = Twins(build)
    for context in [torch.no_grad] * 3 + [MODES[mode]] * 4 + [torch.no_grad]:
        twins.do(lambda w, context=context: predict(w, context))
    twins.assert_compiled(2)


def test_the_default_dtype_is_followed():
    twins = Twins(lambda w: lambda: torch.ones(2) / 3).run(4, lambda _: ())
    torch.set_default_dtype(torch.float64)
    try:
        assert twins.call().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_few_alternating_shapes():
    twins = Twins(learner).run(12, lambda i: batch(i, (5, 2)[i % 2]))
    twins.assert_compiled(2, eager=2)
    assert len(twins.report.variants) == 2


def test_a_short_last_batch_that_comes_once_is_not_captured():
    twins = Twins(learner).run(8, lambda i: batch(i, 2 if i == 5 else 5))
    twins.assert_compiled(1, eager=2)


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_shapes_that_never_repeat_are_not_captured():
    twins = Twins(learner, strict=False).run(12, lambda i: batch(i, i + 1))
    assert twins.report.captures == 0


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_variants_are_capped():
    twins = Twins(lambda w: lambda x, _: x.sum(0), strict=False)
    twins.run(72, lambda i: batch(i, 1 + i // 3))
    assert 8 <= len(twins.report.variants) <= 16


@pytest.mark.parametrize("rows", [0, 1])
def test_an_empty_batch_or_a_single_row(rows):
    Twins(learner).run(5, lambda i: batch(i, rows)).assert_compiled()


LAYOUTS = [
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat(2, 2)[::2, 1::2],
    lambda x: x[:1].expand(5, 4),
    lambda x: x.repeat(2, 1)[3:8],
]


def test_strided_arguments():
    twins = Twins(learner).run(20, lambda i: (LAYOUTS[i % 5](batch(i)[0]), batch(i)[1]))
    twins.assert_compiled(5, eager=5)


def test_a_strided_argument_is_written_in_place(backend):
    def build(w):
        w.table = torch.zeros(4, 12)
        return lambda column, x: column.add_(x).sum()

    twins = Twins(build)
    for i in range(8):
        twins.do(lambda w, i=i: w.step(w.table[:, i], batch(i)[0][0]))
    twins.assert_compiled()


ALIASES = {
    "the same": lambda w, x: (x, x),
    "views": lambda w, x: (x, x.view(5, 4)),
    "overlapping": lambda w, x: (lambda both: (both[:5], both[2:7]))(x.repeat(2, 1)),
    "state": lambda w, x: (w.state, x),
    "through NumPy": lambda w, x: (x, torch.from_numpy(x.numpy())),
}


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
@pytest.mark.parametrize("kind", ALIASES)
def test_arguments_start_and_stop_aliasing(kind):
    def build(w):
        w.state = torch.ones(5, 4)
        return lambda a, b: a.add_(1) * b + w.state

    def call(w, i):
        x = batch(i)[0]
        arguments = ALIASES[kind](w, x) if 4 <= i < 8 else (x, x * 2)
        return w.step(*arguments), arguments

    twins = Twins(build, strict=False)
    for i in range(10):
        twins.do(lambda w, i=i: call(w, i))
    assert twins.report.compiled_calls >= 4


def test_arguments_that_aliased_during_capture_come_apart():
    twins = Twins(lambda w: lambda a, b: a * 2 + b)
    twins.run(4, lambda i: batch(i)[:1] * 2).run(4, lambda i: (batch(i)[0], batch(-i)[0]))
    twins.assert_compiled(2, eager=2)


Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Slotted:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


@pytest.mark.parametrize("holder", [Pair, Record, Slotted])
def test_arguments_and_results_sit_in_any_object(holder):
    def build(w):
        train = learner(w)

        def step(data, *, extra):
            loss = train(data.x * extra["scales"][0], data.y)
            return {"held": holder(loss, [data.x + 1, None]), "tag": extra["tag"]}

        return step

    twins = Twins(build)
    for i in range(6):
        result = twins.call(holder(*batch(i)), extra={"scales": [torch.rand(())], "tag": "a"})
        assert result["held"].y[1] is None
    twins.assert_compiled()


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_tensor_of_the_state_is_resized_or_transposed_in_place():
    def build(w):
        w.state = torch.arange(9.0).view(3, 3)
        return lambda: w.state.cumsum(0)

    twins = Twins(build, strict=False)
    for change in (lambda w: None, lambda w: w.state.t_(), lambda w: w.state.resize_(2, 2)):
        twins.do(change)
        twins.run(3, lambda _: ())
    assert twins.report.compiled_calls > 0


def test_a_large_gradient_is_used_again_only_if_nothing_else_has_it(backend):
    weight = torch.nn.Parameter(torch.zeros(128, 128))

    @abele.compile(strict=True)
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()

    for number in range(4):
        step(torch.tensor(float(number)))
    address = weight.grad.data_ptr()
    step(torch.tensor(4.0))
    assert weight.grad.data_ptr() == address
    for keep in (lambda grad: grad), torch.Tensor.detach, torch.Tensor.numpy:
        kept = keep(weight.grad)
        step(torch.tensor(5.0))
        assert (kept == 4).all() and (weight.grad == 5).all()
        step(torch.tensor(4.0))


def test_plain_tensors_compile_after_sparse_ones_of_the_same_shape():
    step = abele.compile(lambda x: x * 2)
    with pytest.warns(abele.EagerWarning, match="not an ordinary dense tensor"):
        for _ in range(3):
            step(torch.eye(2).to_sparse())
    for _ in range(3):
        assert step(torch.eye(2)).sum() == 4
    assert abele.explain(step).compiled_calls == 2
