"""The ports of Poplar ops, against plain PyTorch and NumPy."""

import copy

import numpy as np
import pytest
import torch
from reference import options_for
from small_models import Lambda, assert_trains_like_eager, infer
from torch import nn

import poptorch
from abele import custom_ops
from abele.functional.custom import registry


def op(name, inputs, like=None, domain="ai.graphcore", **attributes):
    results = poptorch.custom_op(inputs, name, domain, 1, like or inputs[:1], attributes)
    return results[0] if len(results) == 1 else results


def test_copies(backend):
    def copied(x):
        x = op("RemapCE", [x], grain_size=8)
        x = op("RemapCE", [x], fwd_grain_size=4, bwd_after_matmul=1, debug_str="a")
        return op("CopyTensor", [x])

    x = torch.randn(3, 4)
    torch.testing.assert_close(infer(lambda x: copied(x).mul_(2) + x, x), 3 * x)
    assert_trains_like_eager(nn.Sequential(nn.Linear(4, 4), Lambda(copied)), x)


def test_a_programs_own_op_wins(monkeypatch):
    monkeypatch.setattr(registry._functions, "_entries", {})
    custom_ops.register("ai.graphcore", "CopyTensor")(lambda x: -x)
    assert infer(lambda x: op("CopyTensor", [x]), torch.ones(1)) == -1


def suppressed(scores, boxes, overlap, least, count, sigma):
    """(box, score, class) of one image's detections, one number at a time."""

    def area(box):
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    left, found = {at: score for at, score in np.ndenumerate(scores) if score > least}, []
    while left and len(found) < count:
        best, kind = max(left, key=left.get)
        found.append((best, left.pop((best, kind)), kind))
        for other in [box for box, its in left if its == kind]:
            a, b = boxes[best], boxes[other]
            both = area([*np.maximum(a, b)[:2], *np.minimum(a, b)[2:]])
            shared = both / (area(a) + area(b) - both)
            left[other, kind] *= np.exp(-(shared**2) / sigma) if sigma else shared <= overlap
            if left[other, kind] <= least:
                del left[other, kind]
    return found


@pytest.mark.parametrize(("count", "sigma"), [(4, 0.0), (40, 0.0), (40, 0.3)])
def test_nms(backend, count, sigma):
    scores, corner = torch.rand(3, 12, 3), torch.rand(3, 12, 2)
    boxes = torch.cat([corner, corner + 0.5 + torch.rand(3, 12, 2)], 2)
    scores[1] = 0
    whole = torch.zeros(3, count, dtype=torch.int32)
    like = [whole.long(), whole.float(), torch.zeros(3, count, 4), whole, whole[:, 0]]
    given = {"threshold": 0.3, "scoreThreshold": 0.2, "numDetections": count, "sigma": sigma}
    results = infer(lambda *inputs: op("Nms", inputs, like, **given), scores, boxes)
    for image, (rows, best, chosen, kinds, length) in enumerate(zip(*results, strict=True)):
        found = suppressed(scores[image].numpy(), boxes[image].numpy(), 0.3, 0.2, count, sigma)
        assert length == len(found)
        found += [(-1, 0, 2**31 - 1)] * (count - len(found))
        assert [rows.tolist(), kinds.tolist()] == [[each[i] for each in found] for i in (0, 2)]
        assert best.tolist() == pytest.approx([each[1] for each in found], abs=1e-5)
        assert torch.equal(chosen, boxes[image, rows] * (rows >= 0).unsqueeze(1))


class Followed(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, 2), nn.Linear(3, 2).requires_grad_(False)

    def pairs(self):
        return zip(self.student.parameters(), self.teacher.parameters(), strict=True)

    def forward(self, x, momentum):
        for pair in self.pairs() if poptorch.isRunningOnIpu() else ():
            op("ExpMovAvg", [*pair, momentum], domain="com.acme")
        return nn.functional.mse_loss(self.student(x), self.teacher(x))


@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (4, 1), (2, 2)])
def test_the_moving_average_follows_each_update(backend, accumulation, replicas):
    model, x = Followed(), torch.randn(3, accumulation * replicas, 3)
    momenta = torch.rand(3, accumulation, 1).expand(-1, -1, replicas)
    eager = copy.deepcopy(model)
    oracle, optimizer = (torch.optim.SGD(m.student.parameters(), 0.1) for m in (eager, model))
    executor = poptorch.trainingModel(model, options_for(3, accumulation, replicas), optimizer)
    for _ in range(2):
        executor(x.flatten(0, 1), momenta.flatten())
        for batch, momentum in zip(x, momenta[:, -1, 0], strict=True):
            oracle.zero_grad()
            eager(batch, None).backward()
            oracle.step()
            for student, teacher in eager.pairs():
                teacher.lerp_(student.detach(), 1 - momentum)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_the_moving_average_is_skipped_with_an_update_that_overflows(backend):
    model, options = Followed().half(), options_for(1, 2, 1)
    options.Training.setAutomaticLossScaling(True)
    optimizer = poptorch.optim.SGD(model.student.parameters(), 0.1)
    executor, before = poptorch.trainingModel(model, options, optimizer), model.teacher.bias.clone()
    executor(torch.full((2, 3), 6e4).half(), torch.zeros(2))
    assert torch.equal(model.teacher.bias, before)
    executor(torch.rand(2, 3).half(), torch.zeros(2))
    assert torch.equal(model.teacher.bias, model.student.bias)


def test_without_training_the_moving_average_runs_at_once():
    weight, average = torch.ones(2), torch.zeros(2)
    op("ExpMovAvg", [weight, average, torch.tensor([0.75])], domain="com.acme")
    assert average.tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("message", "act"),
    [
        ("whole parameter or buffer", lambda run, m: run(m.mean * 2)),
        ("whole parameter or buffer", lambda run, m: run(m.means[0])),
        ("loop", lambda run, m: poptorch.for_loop(2, lambda y: run(m.mean), [m.mean * 2])),
    ],
)
def test_what_cannot_wait_for_the_update_is_refused(message, act):
    class Model(nn.Linear):
        def forward(self, x):
            act(lambda mean: op("ExpMovAvg", [self.bias, mean, x[0]], domain="com.acme"), self)
            return poptorch.identity_loss(super().forward(x), "sum")

    model = Model(2, 2)
    model.register_buffer("mean", torch.zeros(2))
    model.register_buffer("means", torch.zeros(2, 2))
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model)(torch.ones(2))


def test_an_op_for_the_update_must_change_something():
    with pytest.raises(ValueError, match="changes"):
        custom_ops.register("test.ports", "Idle", per_update=True)


def gradients(function, *inputs):
    """The result of a compiled function, and the gradients of the sum of its squares."""
    model = Lambda(lambda: ((y := function(*weights)), poptorch.identity_loss(y.square(), "sum")))
    weights = model.weights = nn.ParameterList([x.clone() for x in inputs])
    result, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(weights, 1))()
    return result, [x - new.detach() for x, new in zip(inputs, weights, strict=True)]


def assert_like(function, reference, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = reference(*leaves)
    expected = result, list(torch.autograd.grad(result.square().sum(), leaves))
    torch.testing.assert_close(gradients(function, *inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_proxy_takes_the_gradient(backend):
    assert_like(
        lambda x: op("AutogradProxy", [x.round(), 3 * x]),
        lambda x: 3 * x + (x.round() - 3 * x).detach(),
        3 * torch.randn(5),
    )


@pytest.mark.parametrize("p", [1, 2])
def test_distances(backend, p):
    first, second = torch.randn(4, 3), torch.randn(5, 3)
    second[0] = first[0]
    assert_like(
        lambda a, b: op(f"L{p}Distance", [a, b], [torch.zeros(4, 5)], root_path="."),
        lambda a, b: (a[:, None] - b).norm(p=p, dim=-1),
        first,
        second,
    )


@pytest.mark.parametrize("mode", ["sparse_dense", "dense_sparse"])
def test_a_block_sparse_product(backend, mode):
    rows, cols, blocks, matrix = [0, 0, 2], [0, 4, 4], torch.randn(3, 2, 2), torch.zeros(4, 6)
    for row, col, block in zip(rows, cols, blocks, strict=True):
        matrix[row : row + 2, col : col + 2] = block
    given = {"n_rows": 4, "n_cols": 6, "block_size": 2, "rows": rows, "cols": cols, "mode": mode}
    given["values"] = blocks.flatten().tolist()
    product = matrix.matmul if mode == "sparse_dense" else matrix.__rmatmul__
    x = torch.randn((6, 3) if mode == "sparse_dense" else (3, 4))
    like = [product(x)]
    assert_like(lambda x: op("StaticSparseMatmul", [x], like, **given), product, x)


def quantized(x, exponent=2, mantissa=1, rounding="nearest", fwd=1, bwd="stop"):
    bits = {"exponent_bits": exponent, "mantissa_bits": mantissa}
    return op("SimulatedQuant", [x], rounding=rounding, fwd=fwd, bwd=bwd, **bits)


def test_simulated_formats(backend):
    levels = torch.tensor([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])

    def nearest(x):
        return levels[(x.abs()[:, None] - levels).abs().argmin(1)] * x.sign()

    x = torch.cat([2 * torch.randn(200), torch.tensor([1.25, -2.5, 0, 100])])
    result, (passed,) = gradients(lambda x: quantized(x, bwd="ste"), x)
    torch.testing.assert_close([result, passed], [nearest(x), 2 * nearest(x)])
    result, (rounded,) = gradients(lambda x: quantized(x, fwd=0, bwd="quantise"), x)
    torch.testing.assert_close([result, rounded], [x, nearest(2 * x)])
    assert not quantized(x.requires_grad_()).requires_grad
    drawn = infer(lambda x: quantized(x, rounding="stochastic"), torch.full((4000,), -1.35))
    assert set(drawn.tolist()) == {-1, -1.5}
    assert drawn.mean().item() == pytest.approx(-1.35, abs=0.02)


def test_four_bit_weights(backend):
    levels, scale, bias = torch.randint(16, (2, 3, 32)), torch.rand(2, 3, 1), torch.rand(2, 3, 1)
    words = (levels.view(-1, 4, 4) * 16 ** torch.arange(4).view(4, 1)).sum(1)
    expected = (levels * scale + bias).flatten(1)
    found = infer(
        lambda *inputs: op("GroupQuantizeDecompress", inputs, [expected], "optimum.custom_ops"),
        words.short().view(2, 3, 8),
        scale,
        bias,
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("grouping", "sums"),
    [([4, 1, 4], [15] * 4), ([4, 1, 2], [3, 3, 12, 12]), ([4, 2, 2], [5, 10, 5, 10])],
)
def test_a_sum_over_groups_of_replicas(grouping, sums):
    def total(grouping):
        given = {"op": "sum", "backwards": False, "__collectiveReplicaGrouping": grouping}
        x, options = torch.tensor([1.0, 2, 4, 8]), options_for(1, 1, 4)
        return infer(lambda x: op("ReplicatedAllReduceTP", [x], **given), x, options=options)

    assert total(grouping).tolist() == sums
    with pytest.raises(poptorch.Error, match="there are 4 replicas"):
        total([2, *grouping[1:]])
