"""Parts of PyTorch that work around the dispatcher, or that capture must treat specially."""

import copy

import pytest
import torch
from torch import nn

import poptorch


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_bits_are_changed_through_a_view(backend):
    def function(x, n):
        truncated, rounded, negated = x.clone(), x.clone(), n.clone()
        truncated.view(torch.int32).bitwise_and_(-65536)
        bits = rounded.view(torch.int32)
        rounded *= 3
        bits[1:] += 0x8000
        bits &= -65536
        negated.view(torch.float32).neg_()
        n.view(torch.int16)[::2] = 7
        return truncated, rounded, bits, negated, n

    x, n = torch.randn(5), torch.randint(1 << 30, (5,), dtype=torch.int32)
    results = poptorch.inferenceModel(Calling(function))(x, n.clone())
    torch.testing.assert_close(results, function(x, n), rtol=0, atol=0)


def test_a_view_as_float64_cannot_be_changed():
    model = poptorch.inferenceModel(Calling(lambda x: x.view(torch.float64).neg_()))
    with pytest.raises(poptorch.Error, match=r"view as torch\.float64"):
        model(torch.ones(2))


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return poptorch.identity_loss((self.weight * x).sqrt(), "sum")


def test_anomaly_detection_looks_at_each_call(backend):
    model = Root()
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.5))
    with torch.autograd.set_detect_anomaly(True):
        assert trainer(torch.ones(2)) == 2
        with pytest.raises(poptorch.Error, match=r"SqrtBackward0 at .*features\.py.* nan values"):
            trainer(-torch.ones(2))
    assert model.weight.tolist() == [0.75, 0.75]


@pytest.mark.parametrize("options", [None, nn.LinearCrossEntropyOptions(batch_chunk_size=2)])
def test_linear_cross_entropy_is_a_loss(options):
    model = Calling(nn.LinearCrossEntropyLoss(8, 3, options=options))
    twin, x, y = copy.deepcopy(model), torch.randn(4, 8), torch.tensor([0, 1, 2, 0])
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.5))(x, y)
    twin(x, y).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_random_tensors_like_another_take_a_generator(backend):
    given = {"generator": torch.Generator()}

    def function(x, high):
        bounds = (3,), (2, 5), (high,)
        integers = [torch.randint_like(x, *each, **given) for each in bounds]
        return torch.rand_like(x, **given), torch.randn_like(x, **given), *integers

    model = poptorch.inferenceModel(Calling(function))
    uniform, normal, *integers = model(torch.ones(2000), torch.tensor(2))
    assert [uniform.mean(), normal.mean(), normal.std()] == pytest.approx([0.5, 0, 1], abs=0.1)
    assert [x.unique().tolist() for x in integers] == [[0, 1, 2], [2, 3, 4], [0, 1]]


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile_is_passed_through(fullgraph):
    graphs, x = [], torch.randn(4, 8)
    plain = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    model = torch.compile(plain, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), plain(x))
    assert not graphs
    model(x)
    assert len(graphs) == 1
    torch.compiler.reset()


def test_a_result_that_the_backward_pass_needs_can_be_changed(backend):
    def forward(x):
        y = model.layer(x)
        parts = y.sigmoid(), y.softmax(1), y.clone().relu_(), y.tanh()
        parts = parts if poptorch.isRunningOnIpu() else [part.clone() for part in parts]
        first, second, third, fourth = parts
        first *= 3
        second[0] = 5
        nn.functional.hardtanh(third, 0.2, 0.5, inplace=True)
        fourth[:, 1:].neg_()
        return poptorch.identity_loss((first + second * third + second * fourth).square(), "mean")

    model, x = Calling(forward), torch.randn(4, 3)
    model.layer = nn.Linear(3, 3)
    (grad,) = torch.autograd.grad(loss := model(x), model.layer.weight)
    expected = loss, model.layer.weight - grad
    found = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(x)
    torch.testing.assert_close((found, model.layer.weight), expected, rtol=1e-4, atol=1e-4)


def test_a_change_that_autograd_was_not_shown_is_still_its_error():
    def forward(x):
        y = model.layer(x).sigmoid()
        y.detach().mul_(2)
        return poptorch.identity_loss(y.add_(1), "sum")

    model = Calling(forward)
    model.layer = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        poptorch.trainingModel(model)(torch.ones(3))
