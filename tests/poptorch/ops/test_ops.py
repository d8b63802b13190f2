import numpy as np
import pytest
import torch
from reference import PlainLoop, assert_same_weights, options_for
from small_models import Lambda, assert_trains_like_eager, infer
from torch import nn

import poptorch

OVERLAP = poptorch.OverlapMode.OverlapAccumulationLoop


def test_a_loop_runs_every_trip_with_or_without_an_executor(backend):
    def function(x):
        return poptorch.for_loop(5, lambda y, n: (y.mul_(2) + n, n + 1), [x, torch.tensor(0)])

    x = torch.ones(1)
    for y, n in (function(x), infer(function, x)):
        assert (y.item(), n.item(), x.item()) == (58, 5, 1)


def test_bodies_speak_the_dialect():
    def body(labels):
        assert (labels.dtype, labels.device.type) == (torch.int32, "ipu")
        return labels + torch.ones(2, dtype=torch.int32, device="ipu") + offsets

    offsets = torch.tensor([10, 20], dtype=torch.int32)
    result = infer(lambda x: poptorch.for_loop(2, body, [x])[0] + offsets, torch.tensor([0, 1]))
    assert result.tolist() == [32, 63]


class Flowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        (y,) = poptorch.for_loop(3, self.layer, [x])
        (y,) = poptorch.cond(x.sum() > 0, self.left, [y], lambda: self.right(y), [])
        return y, poptorch.identity_loss(y.square(), "mean")


@pytest.mark.parametrize("layout", [(3, 1, 1), (2, 2, 2)])
def test_training_through_a_loop_with_batch_norm_and_a_branch(layout):
    model, x = Flowing(), torch.randn(96, 4)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    plain = PlainLoop(model, optimizer, *layout)
    poptorch.trainingModel(model, options_for(*layout), optimizer)(x)
    plain(x)
    assert_same_weights(model, plain.model)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: poptorch.for_loop(2, abs, x), ValueError, "Object is not list"),
        (lambda x: poptorch.for_loop(2, abs, [x, 1]), ValueError, "index 1 is not torch.tensor"),
        (lambda x: poptorch.for_loop(-1, abs, [x]), ValueError, "must not be negative"),
        (lambda x: poptorch.for_loop(2, lambda y: [[y]], [x]), poptorch.Error, "flat list"),
        (lambda x: poptorch.for_loop(2, torch.sum, [x]), poptorch.Error, "like those that it"),
        (lambda x: poptorch.cond(True, abs, [x], abs, [x]), ValueError, "must be a tensor"),
        (lambda x: poptorch.cond(x[0], abs, x, abs, [x]), ValueError, "then_inps"),
        (lambda x: poptorch.CPU(abs, "f")(x, 1), poptorch.Error, "takes only tensors"),
        (lambda x: poptorch.nop([x]), poptorch.Error, "takes a tensor"),
        (lambda x: poptorch.set_available_memory(1, 0.5), poptorch.Error, "takes a tensor"),
        (lambda x: poptorch.set_overlap_for_input(-x, OVERLAP), poptorch.Error, "tensor input"),
        (lambda x: -poptorch.set_overlap_for_output(x, OVERLAP), poptorch.Error, "tensor output"),
        (lambda x: poptorch.dynamic_slice(x, 0, x[0], 0, 1), poptorch.Error, "must be different"),
        (lambda x: poptorch.dynamic_slice(x, 0, x[0], -1, 1), poptorch.Error, "end less than"),
        (lambda x: poptorch.dynamic_slice(x, 0, x[0], 5, 1), poptorch.Error, "does not fit"),
        (lambda x: poptorch.dynamic_update(x, x[0], 0, x[0], 1), poptorch.Error, r"\(1\) vs \(0"),
        (lambda x: poptorch.dynamic_update(x, x.int(), 0, x[0], 4), poptorch.Error, "torch.int32"),
        (lambda x: poptorch.dynamic_update(x, x, 0, x[0], 2), poptorch.Error, "slice's shape"),
        (lambda x: poptorch.fps(x.view(2, 2), [0, 1]), poptorch.Error, "ptr must rise"),
        (lambda x: poptorch.nearest(x, x, [0, 0, 1, 1]), ValueError, "has the batches"),
        (lambda x: poptorch.nearest(x, x, [1, 0, 1, 1]), ValueError, "not sorted"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message):
        infer(function, torch.ones(4))


def test_a_host_function_sees_every_micro_batch(backend):
    seen = []

    def on_host(x):
        assert not poptorch.isRunningOnIpu()
        seen.append(x.tolist())
        return torch.from_numpy(np.cumsum(x.numpy(), dtype=np.float64)), x.argmax()

    call = poptorch.CPU(on_host, "sums")
    sums, best = infer(lambda x: call(x + 1), torch.arange(8.0), options=options_for(2, 1, 2))
    assert seen == [[0, 0], [1, 2], [3, 4], [5, 6], [7, 8]]
    assert sums.tolist() == [1, 3, 3, 7, 5, 11, 7, 15]
    assert (sums.dtype, best.dtype) == (torch.float32, torch.int32)


def test_a_host_module_passes_gradients_and_is_not_trained():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 2)
            self.on_host = poptorch.CPU(self.second, "second")

        def forward(self, x):
            return self.on_host(self.first(x))

    assert_trains_like_eager(Model(), torch.randn(4, 3))


def test_a_host_function_without_a_gradient_is_refused_in_training():
    call = poptorch.CPU(lambda x: torch.tensor(x.tolist()), "opaque")
    with pytest.raises(poptorch.Error, match="'opaque' has no gradient"):
        assert_trains_like_eager(nn.Sequential(nn.Linear(2, 2), Lambda(call)), torch.ones(2))


def test_a_host_function_that_fails_leaves_the_executor_usable():
    def on_host(x):
        if x[0] == 1:
            raise KeyError("mine")
        return x[:1] if x[0] == 2 else x

    executor = poptorch.inferenceModel(Lambda(poptorch.CPU(on_host, "f")))
    with pytest.raises(KeyError, match="mine"):
        executor(torch.full((2,), 1.0))
    with pytest.raises(poptorch.Error, match="cannot depend on values"):
        executor(torch.full((2,), 2.0))
    assert executor(torch.full((2,), 3.0)).tolist() == [3, 3]


def test_dynamic_slices_follow_their_start(backend):
    def function(x, start):
        part = poptorch.dynamic_slice(x, 1, start, 3, 2)
        return part, poptorch.dynamic_update(x, -part, -1, start, 2)

    x, executor = torch.randn(2, 7), poptorch.inferenceModel(Lambda(function))
    for start in (0, 4):
        part = x[:, start : start + 3 : 2]
        updated = x.slice_scatter(-part, 1, start, start + 2)
        torch.testing.assert_close(executor(x, torch.tensor([start])), (part, updated))
    assert torch.equal(executor(x, torch.tensor([6]))[0], x[:, [6, 1]])


def test_printing_happens_for_each_micro_batch_and_only_in_an_executor(backend, capsys):
    def function(x):
        poptorch.ipu_print_tensor(x, "x")
        return x * 2

    function(torch.ones(2))
    infer(function, torch.tensor([1.5, 2, 30, 4]), options=options_for(2))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("x: ")]
    assert lines == ["x: (1.500, 2.000)", "x: (30.00,  4.00)"]


def test_gradients_are_printed(capsys):
    printing = Lambda(lambda x: poptorch.ipu_print_tensor(x, "h"))
    assert_trains_like_eager(nn.Sequential(nn.Linear(2, 2), printing), torch.ones(2))
    assert "h_gradient: (" in capsys.readouterr().err


def test_decoding():
    best = torch.tensor([[1, 1, 0, 1, 2], [0, 2, 2, 2, 1]]).t()
    log_p = (10.0 * nn.functional.one_hot(best)).log_softmax(2)
    _, counts, labels = infer(poptorch.ctc_beam_search_decoder, log_p, torch.tensor([5, 4]))
    assert counts.tolist() == [[3], [1]]
    assert labels.tolist() == [[[1, 1, 2, 0, 0]], [[2, 0, 0, 0, 0]]]


def test_farthest_points():
    points = torch.tensor([0.0, 1, 10, 4, 6, 20, 21, 29]).view(-1, 1)
    assert infer(lambda x: poptorch.fps(x, [0, 5, 5, 8]), points).tolist() == [0, 2, 3, 5, 7]
    shuffled = infer(lambda x: poptorch.fps(x, [0, 5, 8], 1.0, random_start=True), points)
    assert (set(shuffled[:5].tolist()), set(shuffled[5:].tolist())) == ({0, 1, 2, 3, 4}, {5, 6, 7})


def test_nearest_keeps_to_its_batch():
    x, y = torch.tensor([0.0, 9, 1]), torch.tensor([1.0, 8, 20])
    assert infer(poptorch.nearest, x, y).tolist() == [0, 1, 0]
    assert infer(poptorch.nearest, x, y, [0, 0, 1], torch.tensor([0, 0, 1])).tolist() == [0, 1, 2]


def test_annotations_change_no_value():
    def function(x):
        x = poptorch.set_overlap_for_input(x, OVERLAP)
        with poptorch.Attribute(__outline={"layer": "a"}), poptorch.NameScope("block"):
            y = poptorch.serializedMatMul(x, x, poptorch.MatMulSerializationMode.ReducingDim, 2)
        y, (z,) = poptorch.recomputationCheckpoint(y, poptorch.recomputationCheckpoint([x]))
        y = poptorch.nop(poptorch.set_available_memory(y + z, 0.5))
        return poptorch.set_overlap_for_output(y, OVERLAP)

    x = torch.randn(2, 2)
    torch.testing.assert_close([function(x), infer(function, x)], [x @ x + x] * 2)


def test_a_name_scope_appears_in_messages():
    def function(x, index):
        with poptorch.NameScope("outer"), poptorch.NameScope("inner"):
            return x[index]

    with pytest.raises(poptorch.Error, match="in layer 'outer/inner'"):
        infer(function, torch.ones(2), torch.tensor([2]))


def test_training_with_checkpoints():
    layers = [(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()) for _ in range(3)]
    mark = Lambda(poptorch.recomputationCheckpoint)
    model = nn.Sequential(*(part for layer in layers for part in (*layer, mark)))
    assert_trains_like_eager(model, torch.randn(8, 4))
