import copy

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import poptorch
from abele import custom_ops

DOMAIN = "test.custom"


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def call(name, inputs, like, domain=DOMAIN, **attributes):
    return poptorch.custom_op(inputs, name, domain, 1, like, attributes)


def infer(function, *inputs, replicas=1):
    options = poptorch.Options().replicationFactor(replicas)
    return poptorch.inferenceModel(Calling(function), options)(*inputs)


@custom_ops.register(DOMAIN, "Traced")
def traced(x, power=2.0):
    return x.abs() ** power, x.argmax(-1)


@torch.library.custom_op("test_custom::WithAutograd", mutates_args=())
def with_autograd(x: Tensor, power: float) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(np.abs(x.detach().numpy()) ** power), x.argmax(-1)


def slope(x, grad, power):
    return grad * power * x.abs() ** (power - 1) * x.sign()


def remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.power = inputs[1]


with_autograd.register_autograd(
    lambda ctx, grad, _: (slope(*ctx.saved_tensors, grad, ctx.power), None), setup_context=remember
)

library = torch.library.Library("test_custom", "FRAGMENT")


def define(schema, function):
    library.impl(library.define(schema), function, "CPU")


def shift(weight, x):
    weight += x.sum().to(weight.dtype)


@torch.library.custom_op("test_custom::DecoratedShift", mutates_args=["weight"])
def decorated_shift(weight: Tensor, x: Tensor) -> None:
    shift(weight.detach(), x)


define("WithGradOp(Tensor x, float power) -> (Tensor, Tensor)", traced)
define("WithGradOpGrad(Tensor x, Tensor grad, float power) -> Tensor", slope)
define("NoGradient(Tensor x, float power) -> (Tensor, Tensor)", traced)
define("Shift(Tensor(a!) weight, Tensor x) -> ()", shift)
define("Positive(Tensor x) -> Tensor", lambda x: x[x > 0])
define("Widen(Tensor x) -> Tensor", lambda x: x.double())
define("Bytes(Tensor x) -> Tensor", lambda x: torch.full_like(x, x.element_size()))
define("Same(Tensor[] xs, str[] order) -> Tensor[]", lambda xs, order: [xs[int(i)] for i in order])
custom_ops.register(DOMAIN, "TracedShift", changes=[0])(lambda weight, x: shift(weight.data, x))


class Network(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.linear = name, nn.Linear(4, 3)

    def forward(self, x):
        x = self.linear(x)
        y, best = call(self.name, [x], [x, x.argmax(-1)], power=3.0) if self.name else traced(x, 3)
        return best, poptorch.identity_loss(y, "mean")


@pytest.mark.parametrize("name", ["Traced", "WithAutograd", "WithGradOp"])
def test_trains_as_plain_torch_does(name, backend):
    model, x = Network(name), torch.randn(5, 4)
    plain = copy.deepcopy(model)
    plain.name = None
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    trainer = poptorch.trainingModel(model)
    for _ in range(3):
        best, loss = trainer(x)
        optimizer.zero_grad()
        expected_best, expected_loss = plain(x)
        expected_loss.backward()
        optimizer.step()
        torch.testing.assert_close((best, loss), (expected_best.int(), expected_loss))
    torch.testing.assert_close(model.linear.weight, plain.linear.weight)


@pytest.mark.parametrize("name", ["Traced", "WithAutograd", "WithGradOp"])
def test_runs_in_plain_torch(name):
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: call(name, [x], [x, x.argmax(-1)], power=3.0)[0], x)


def test_a_gradient_is_needed_only_in_training():
    model, x = Network("NoGradient"), torch.randn(5, 4)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x)[1], model(x)[1])
    with pytest.raises(poptorch.Error, match="Register an op named NoGradientGrad"):
        poptorch.trainingModel(model)(x)


@pytest.mark.parametrize("name", ["Shift", "TracedShift", "DecoratedShift"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_change_in_place_is_kept_when_the_result_is_unused(name, dtype, backend):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, dtype=dtype))

        def forward(self, x):
            before = self.total.clone()
            call(name, [self.total, x], [self.total])
            return before

    counter = poptorch.inferenceModel(Counter())
    assert [counter(torch.ones(3)).tolist() for _ in range(3)] == [[0, 0], [3, 3], [6, 6]]


@pytest.mark.parametrize("name", ["Shift", "TracedShift", "DecoratedShift"])
def test_a_weight_is_changed_in_training(name):
    class Model(nn.Linear):
        def forward(self, x):
            call(name, [self.bias, x], [self.bias])
            return poptorch.identity_loss(x @ self.weight.T, "sum")

    model = Model(2, 2)
    before = model.bias.detach().clone()
    poptorch.trainingModel(model)(torch.ones(1, 2))
    torch.testing.assert_close(model.bias.detach(), before + 2)


def test_integers_arrive_as_the_model_sees_them():
    (size,) = infer(lambda x: call("Bytes", [x], [x]), torch.tensor([7]))
    assert (size.tolist(), size.dtype) == ([4], torch.int32)


def test_lists_of_tensors_and_strings():
    x, y = torch.randn(2), torch.randn(3)
    results = infer(lambda x, y: call("Same", [x, y], [y, x], order=("1", "0")), x, y)
    torch.testing.assert_close(results, [y, x])


def test_a_result_is_checked_each_time_that_the_op_runs(backend):
    model = poptorch.inferenceModel(Calling(lambda x: call("Positive", [x], [x])[0]))
    with pytest.raises(poptorch.Error, match=r"Positive has the shape \[1\], but should have \[2"):
        model(torch.tensor([1.0, -1.0]))
    assert model(torch.tensor([1.0, 2.0])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: call("Absent", [x], [x]), "test.custom.Absent is not registered.*build-op"),
        (lambda x: call("Absent", [x], [x], "ai.graphcore"), "not registered"),
        (lambda x: call("Widen", [x], [x]), "torch.float64, but should have torch.float32"),
        (lambda x: call("Widen", [x], [x, x]), "has 1 results, but should have 2"),
        (lambda x: call("Widen", [x, x], [x]), "was given 2 inputs"),
        (lambda x: call("Widen", [x], [x], size=1), "'size': 1"),
        (lambda x: call("WithGradOp", [x], [x, x], power="two"), "'power'"),
        (lambda x: call("Traced", [x], [x]), "has 2 results, but should have 1"),
        (lambda x: call("Traced", [x], [x[:1], x]), r"Result 0 .* shape \[2\]"),
        (lambda x: call("Traced", [x], [x, x.sum()]), "Result 1 .* dtype"),
        (lambda x: call("Traced", [x], [x], size=1), "unexpected keyword argument 'size'"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(poptorch.Error, match=message):
        infer(function, torch.ones(2))


@pytest.mark.parametrize(
    "attributes", [{1: 1}, {"a": None}, {"a": [1, "b"]}, {"a": [[1]]}, {"a": ["é"]}, [1]]
)
def test_attributes_are_numbers_strings_or_uniform_lists(attributes):
    x = torch.ones(1)
    with pytest.raises(ValueError, match="attribute"):
        poptorch.custom_op([x], "Traced", DOMAIN, 1, [x], attributes)


def test_fast_gather():
    def gather(x, index):
        like = torch.zeros(index.shape)
        return call("FastGatherLastDim", [x, index], [like], "poptorch.custom_ops")[0]

    x, index = torch.randn(3, 5), torch.randint(5, (3, 2))
    torch.testing.assert_close(infer(gather, x, index), x.gather(1, index))
    with pytest.raises(poptorch.Error, match="differ only in their last dimension"):
        infer(gather, x, index[:1])


def test_ctc():
    log_p = torch.randn(6, 2, 4).log_softmax(-1)
    inputs = log_p, torch.tensor([[1, 2], [3, 3]]), torch.tensor([6, 5]), torch.tensor([2, 1])
    (loss,) = infer(
        lambda *xs: call("Ctc", xs, [torch.zeros(())], "ai.graphcore", reduction="Sum"), *inputs
    )
    torch.testing.assert_close(loss, nn.functional.ctc_loss(*inputs, reduction="sum"))


def test_ctc_as_conformer_calls_it(backend):
    rest = torch.tensor([[1, 2], [3, 3]]), torch.tensor([6, 5]), torch.tensor([2, 1])
    given = {"reduction": "Sum", "outDataType": "UNDIFINED", "enableReducedClassesInLabel": True}

    def forward(*rest):
        log_p = model.logits.log_softmax(-1)
        loss, slope = call("Ctc", [log_p, *rest], [torch.zeros(()), log_p], "ai.graphcore", **given)
        return slope, poptorch.identity_loss(loss, "none")

    model, logits = Calling(forward), torch.randn(6, 2, 4, requires_grad=True)
    model.logits = nn.Parameter(logits.detach().clone())
    found = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(*rest)
    loss = nn.functional.ctc_loss(log_p := logits.log_softmax(-1), *rest, reduction="sum")
    slope, grad = torch.autograd.grad(loss, [log_p, logits])
    torch.testing.assert_close([*found, model.logits], [slope, loss, logits - grad])


@pytest.mark.parametrize(
    ("name", "attributes", "shape", "result", "gradient"),
    [
        ("ReplicatedAllGather", {}, (2, 2), [[1, 2, 3, 4]] * 2, [[1, 2], [7, 8]]),
        ("ReplicatedAllGather", {}, (4,), [[1, 2, 3, 4]] * 2, [[1, 2], [7, 8]]),
        ("ReplicatedAllReduce", {}, (2,), [[4, 6]] * 2, [[4, 6]] * 2),
        ("ReplicatedAllReduceTP", {"backwards": False}, (2,), [[4, 6]] * 2, [[1, 2], [3, 4]]),
        ("ReplicatedAllReduceTP", {"backwards": True}, (2,), [[1, 2], [3, 4]], [[4, 6]] * 2),
        ("ReplicatedReduceScatter", {}, (1,), [[4], [6]], [[1, 2]] * 2),
        ("ReplicatedAllToAll", {}, (2,), [[1, 3], [2, 4]], [[1, 3], [2, 4]]),
    ],
)
def test_collectives(name, attributes, shape, result, gradient):
    def forward(x, arriving):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (y,) = call(name, [x], [torch.zeros(shape)], "ai.graphcore", **attributes)
            return y, torch.autograd.grad((y.flatten() * arriving).sum(), x)[0]

    arriving = torch.arange(1.0, 1 + 2 * len(result[0]))
    y, grad = infer(forward, torch.arange(1.0, 5), arriving, replicas=2)
    assert (y.view(2, -1).tolist(), grad.view(2, -1).tolist()) == (result, gradient)
