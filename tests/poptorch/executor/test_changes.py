"""A change on the host that an executor will not see draws one warning, and no other does."""

import copy
from collections import defaultdict

import pytest
import torch
from small_models import WithLoss
from torch import nn

import poptorch
from poptorch._executor import changes

X = torch.ones(2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(1, 1)
        self.a.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([1, torch.nan]))
        self.gain, self.best = 1.0, 0.0

    def forward(self, x):
        return poptorch.identity_loss(self.b(self.a(x)) * self.gain * self.mask[0], "mean")


class Run:
    def __init__(self, kind=torch.optim.Adam):
        self.net = Net()
        self.optimizer = kind(self.net.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.trainer = poptorch.trainingModel(self.net, optimizer=self.optimizer)
        self.trainer(X)


def evaluate(run):
    with torch.no_grad():
        run.trainer(X)


def reload(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def message(caplog):
    (record,) = caplog.records
    return record.getMessage()


UNSEEN = [
    (lambda r: r.scheduler.step(), "setOptimizer"),
    (lambda r: r.optimizer.param_groups[0].update(betas=(0.5, 0.5)), "setOptimizer"),
    (lambda r: r.optimizer.param_groups[0].update(amsgrad=True), "setOptimizer"),
    (lambda r: r.optimizer.add_param_group({"params": [torch.ones(1)]}), "groups have changed"),
    (lambda r: setattr(r.optimizer, "state", defaultdict(dict)), "state was replaced"),
    (reload, "state was replaced"),
    (lambda r: r.optimizer.register_step_pre_hook(print), "step hooks"),
    (lambda r: r.optimizer.register_step_post_hook(print), "step hooks"),
    (lambda r: setattr(r.optimizer, "step", lambda: None), "step hooks"),
    (lambda r: r.net.load_state_dict(Net().state_dict()), "a.weight was changed"),
    (lambda r: r.net.b.weight.data.clamp_(-0.01, 0.01), "b.weight was changed"),
    (lambda r: r.net.mask.zero_(), "mask was changed"),
    (lambda r: setattr(r.net.b, "bias", nn.Parameter(torch.ones(1))), "b.bias was changed"),
    (lambda r: r.net.a.requires_grad_(), "a.weight was frozen or unfrozen"),
    (lambda r: r.net.b.requires_grad_(False), "b.weight was frozen or unfrozen"),
    (lambda r: setattr(r.net, "b", nn.Linear(3, 1)), "layer b was replaced"),
    (lambda r: setattr(r.net, "gain", 2.0), "Net.gain is now 2.0"),
    (lambda r: r.trainer.eval(), "updates the weights at every call"),
    (evaluate, "updates the weights at every call"),
]


@pytest.mark.parametrize(("change", "words"), UNSEEN)
def test_an_unseen_change(change, words, caplog):
    change(run := Run())
    for _ in range(3):
        run.trainer(X)
    assert words in message(caplog)


@pytest.mark.parametrize(("change", "words"), [UNSEEN[0], UNSEEN[9], UNSEEN[-1]])
def test_what_may_not_last_is_looked_for_at_every_call(change, words, caplog, monkeypatch):
    monkeypatch.setattr(changes, "_FIRST_CALLS", 0)
    monkeypatch.setattr(changes, "_PAUSE", 1e12)
    change(run := Run())
    run.trainer(X)
    assert words in message(caplog)


def test_a_correct_program_draws_none(backend, caplog):
    run = Run(poptorch.optim.AdamW)
    net, trainer = run.net, run.trainer
    predictor = poptorch.inferenceModel(net)
    for step in (
        lambda: (run.scheduler.step(), trainer.setOptimizer(run.optimizer)),
        lambda: (net.b.weight.data.clamp_(-0.1, 0.1), trainer.copyWeightsToDevice()),
        lambda: trainer.load_state_dict(Net().state_dict()),
        lambda: net.load_state_dict(copy.deepcopy(net.state_dict())),
        lambda: reload(run),
        lambda: (net.unused.reset_parameters(), setattr(net, "best", 0.5), net.eval()(X)),
        lambda: (trainer.eval(), trainer.train()),
        trainer.detachFromDevice,
    ):
        step()
        with torch.no_grad():
            expected = predictor(X)
        torch.testing.assert_close(trainer(X), expected)
    assert not caplog.text


@pytest.mark.parametrize("read", [False, True])
def test_an_inference_model_made_before_its_trainer(read, caplog):
    net = Net()
    predictor = poptorch.inferenceModel(net)
    before = predictor(X)
    (trainer := poptorch.trainingModel(net))(X)
    if read:
        trainer.copyWeightsToHost()
    assert predictor(X) == predictor(X) == before
    assert "made after the trainingModel" in message(caplog)


def test_a_target_network_may_lag_on_purpose(caplog):
    target = poptorch.inferenceModel(net := Net())
    target(X)
    trainer = poptorch.trainingModel(net)
    target.copyWeightsToDevice()
    trainer(X), target(X)
    assert not caplog.text


def test_a_mode_set_on_a_compiled_inference_model(caplog):
    predictor = poptorch.inferenceModel(nn.Dropout())
    predictor(X), predictor.eval(), predictor(X)
    assert "once for each mode" in message(caplog)


@pytest.mark.parametrize("copied", [False, True])
def test_two_trainers_that_share_a_module(copied, caplog):
    maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    trainers = []
    for own, other in (maker, critic), (critic, maker):
        own.requires_grad_(), other.requires_grad_(False)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        trainers.append(
            poptorch.trainingModel(WithLoss(nn.Sequential(maker, critic)), None, optimizer)
        )
        trainers[-1](X)
    for trainer in trainers * 2:
        if copied:
            trainer.copyWeightsToHost(), trainer.copyWeightsToDevice()
        trainer(X)
    assert len(caplog.records) == caplog.text.count("by another executor") == (0 if copied else 2)


def test_adamw_can_be_told_to_couple_its_decay():
    plain = copy.deepcopy(net := Net())
    ours, theirs = (torch.optim.AdamW(x.parameters(), 0.1, weight_decay=5) for x in (net, plain))
    for optimizer in ours, theirs:
        optimizer.param_groups[0]["decoupled_weight_decay"] = False
    poptorch.trainingModel(net, optimizer=ours)(X)
    plain(X).backward()
    theirs.step()
    torch.testing.assert_close(net.b.weight, plain.b.weight)
