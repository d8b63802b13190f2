"""`anchorTensor`, against the tensors of an eager run."""

import copy

import pytest
import torch
from reference import options_for
from regressor import Regressor, batch

import poptorch
from poptorch import OutputMode, optim


def anchoring(names, options=None):
    options = options or poptorch.Options()
    for name in names:
        options.anchorTensor(name, name)
    return options


def test_each_kind_of_anchor(backend):
    model, (x, target) = Regressor(), batch()
    eager, leaf = copy.deepcopy(model), x.clone().requires_grad_()
    hidden = eager.body[0](leaf)
    hidden.retain_grad()
    loss = torch.nn.functional.mse_loss(eager.head(hidden.relu()), target)
    loss.backward()
    weight = eager.head.weight
    expected = {
        "input": x,
        "input/1": target,
        "Gradient___input": 2 * leaf.grad,
        "body/0/Linear:0": hidden,
        "Gradient___body/0/Linear:0": 2 * hidden.grad,
        "loss": loss,
        "head.weight": weight,
        "Gradient___head.weight": 2 * weight.grad,
        "UpdatedVar___head.weight": weight - 0.1 * weight.grad,
        "Accl1___head.weight": 2 * weight.grad,
        "scaledLearningRate2___specific___head.weight": torch.tensor(0.05),
        "finalLossScale": torch.tensor(2.0),
    }
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9, loss_scaling=2.0)
    executor = poptorch.trainingModel(model, anchoring(expected), optimizer)
    executor(x, target)
    torch.testing.assert_close({n: executor.getAnchoredTensor(n) for n in expected}, expected)


def test_every_listed_name_can_be_anchored():
    model = Regressor(norm=True)
    model.unused = torch.nn.Linear(1, 1)
    plain = poptorch.trainingModel(model, options_for(2, 2), optim.AdamW(model.parameters()))
    plain.compile(*batch())
    names = plain.getTensorNames()
    plain.destroy()
    options = anchoring(names, options_for(2, 2))
    executor = poptorch.trainingModel(model, options, optim.AdamW(model.parameters()))
    executor(*batch())
    assert "body.1.running_mean" in names
    assert all(executor.getAnchoredTensor(name).isfinite().all() for name in names)


def test_an_anchor_has_its_own_mode():
    options = options_for(4, 1, 2)
    modes = {"all": [OutputMode.All], "sum": [OutputMode.Sum], "second": [OutputMode.EveryN, 2]}
    for short, mode in (modes | {"default": []}).items():
        options.anchorTensor(short, "input", *mode)
    executor, (x, target) = poptorch.trainingModel(Regressor(), options), batch()
    executor(x, target)
    pieces = x.view(4, 2, 3)
    expected = {"all": x, "sum": pieces.sum(0), "second": pieces[1::2].flatten(0, 1)}
    for short, tensor in (expected | {"default": pieces[-1]}).items():
        torch.testing.assert_close(executor.getAnchoredTensor(short), tensor)


def test_a_wrong_name_gets_a_suggestion():
    executor = poptorch.trainingModel(Regressor(), anchoring(["Gradient__head.bias"]))
    with pytest.raises(AssertionError, match="No anchor named"):
        executor.getAnchoredTensor("Gradient__head.bias")
    with pytest.raises(poptorch.Error, match=r"Did you mean 'Gradient___head\.bias'"):
        executor(*batch())
