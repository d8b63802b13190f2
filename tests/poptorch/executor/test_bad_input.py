"""A mistake is an error that names it, and costs neither the weights nor the executor."""

import copy

import pytest
import torch
from reference import PlainLoop, assert_same_weights, options_for
from torch import nn
from torch.nn import functional

import poptorch


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, tokens, labels):
        scores = self.head(self.norm(self.embedding(tokens)))
        return scores, functional.cross_entropy(scores, labels)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.function = function

    def forward(self, x, *rest):
        return self.function(x * self.weight, *rest)


def batch(rows):
    return torch.arange(rows) % 9, torch.arange(rows) % 3


def test_a_batch_that_does_not_divide():
    trainer = poptorch.trainingModel(Tagger(), options_for(2, 3))
    with pytest.raises(AssertionError, match=r"Invalid batch dimension.*'tokens' has 20 rows.* 6 "):
        trainer(*batch(20))
    assert trainer(*batch(24))[0].shape == (4, 3)


def test_changed_arguments_are_named():
    model = Tagger()
    trainer = poptorch.trainingModel(model)
    tokens, labels = batch(8)
    trainer(tokens, labels)
    before = copy.deepcopy(model)
    for arguments, text in [
        ((tokens, labels[:4]), r"Shape mismatch for labels: expected torch.Size\(\[8\]\)"),
        ((tokens.float(), labels), "Data type mismatch for tokens"),
        ((tokens, None), "Type mismatch for labels"),
        ((tokens,), "Mandatory parameter labels missing"),
    ]:
        with pytest.raises(poptorch.Error, match=text):
            trainer(*arguments)
    assert_same_weights(model, before, rtol=0, atol=0)
    assert trainer(labels=labels, tokens=tokens)[1].isfinite()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x.sum(), "Couldn't find a loss in graph"),
        (lambda x: functional.mse_loss(x, x * 2) + functional.l1_loss(x, x * 2), "Multiple"),
        (lambda x: functional.mse_loss(x, x * 2, reduction="none"), "must be a scalar tensor"),
        (lambda x: x * x.sum().item(), r"\.item\(\).*test_bad_input.py:\d+"),
        (lambda x: x if x.sum() > 0 else -x, r"condition.*test_bad_input.py:\d+"),
        (lambda x: x[x > 0], r"mask.*test_bad_input.py:\d+"),
        (lambda x: x.nonzero(), r"nonzero.*test_bad_input.py:\d+"),
        (lambda x: x.tolist(), r"tolist.*test_bad_input.py:\d+"),
        (lambda x: x.detach().cpu().numpy(), r"numpy.*test_bad_input.py:\d+"),
    ],
)
def test_a_forward_that_cannot_be_trained(function, text):
    model = Function(function)
    weight = model.weight
    trainer = poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error, match=text):
        trainer(torch.ones(4))
    assert model.weight is weight
    assert weight.tolist() == [1, 1, 1, 1]
    assert not trainer.isCompiled()
    assert not poptorch.isRunningOnIpu()


@pytest.mark.parametrize("layout", [(3, 1, 1), (3, 2, 2)])
@pytest.mark.parametrize(("which", "bad"), [(0, 9), (0, -1), (0, 2**40), (1, 3), (1, -1)])
def test_a_value_out_of_range_leaves_the_last_finished_update(layout, which, bad, backend):
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    plain = PlainLoop(model, optimizer, 1, *layout[1:])
    trainer = poptorch.trainingModel(model, options_for(*layout), optimizer)
    rows = 4 * layout[1] * layout[2]
    good, spoiled = batch(3 * rows), batch(3 * rows)
    spoiled[which][2 * rows - 1] = bad  # The last micro-batch of the second update.

    text = ["An index in layer 'embedding'", "A label"][which]
    with pytest.raises(poptorch.Error, match=rf"{text} at .*test_bad_input.py:\d+ is out of range"):
        trainer(*spoiled)
    plain(*(x[:rows] for x in good))
    assert_same_weights(model, plain.model)

    trainer(*good)
    for part in zip(*(x.chunk(3) for x in good), strict=True):
        plain(*part)
    assert_same_weights(model, plain.model)


def test_every_kind_of_index_is_checked(backend):
    def forward(x, a, b, c, d, e, f):
        return (
            x[a],
            x.gather(0, b),
            x.index_add(0, c, x[:2]),
            x.scatter(0, d, 5.0),
            functional.one_hot(e, 4),
            7 // (f - 4),
        )

    x, index = torch.arange(4.0), torch.tensor([3, 0])
    executor = poptorch.inferenceModel(Function(forward))
    for position in range(6):
        indices = [index] * 6
        indices[position] = torch.tensor([3, 4])
        with pytest.raises(poptorch.Error, match="out of range" if position < 5 else "by zero"):
            executor(x, *indices)
    indices = [index - 4, *[index] * 5]
    torch.testing.assert_close(executor(x, *indices), forward(x, *indices), check_dtype=False)


def test_an_integer_result_is_never_wrapped(backend):
    executor = poptorch.inferenceModel(Function(lambda x, n: n * n))
    assert executor(torch.ones(4), torch.tensor([40_000])).item() == 1_600_000_000
    with pytest.raises(poptorch.Error, match="does not fit in 32 bits"):
        executor(torch.ones(4), torch.tensor([50_000]))


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (torch.bool, [1, 0], [1, 1]),
        (torch.uint8, [200, 55], [200, 56]),
        (torch.int32, [-5, 2], [2**30] * 2),
    ],
)
def test_a_summed_integer_is_never_wrapped(dtype, fits, overflows):
    options = options_for(2).outputMode(poptorch.OutputMode.Sum)
    executor = poptorch.inferenceModel(nn.Identity(), options)
    with pytest.raises(poptorch.Error, match=f"sum of output 0 .* does not fit in {dtype}"):
        executor(torch.tensor(overflows, dtype=dtype))
    assert executor(torch.tensor(fits, dtype=dtype)).item() == sum(fits)


@pytest.mark.parametrize("replicas", [1, 3])
def test_input_groups_that_no_longer_divide_the_replicas(replicas):
    options = options_for(replicas=4).inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    with pytest.raises(poptorch.Error, match=rf"\(2\) must divide .* \({replicas}\)"):
        poptorch.inferenceModel(nn.Identity(), options.replicationFactor(replicas))(torch.ones(6))
