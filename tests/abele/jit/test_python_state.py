"""What a step reads of Python is followed, and what it writes ends as eager leaves it."""

import copy
import sys
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Twins, batch, learner, mlp, update

import abele

SCALE = 1.0


def reader(w):
    class Settings:
        shift = 0.0

        @property
        def doubled(self):
            return 2 * self.shift

    def penalty(out, power=2):
        return out.abs().pow(power).mean()

    def set_weight(value):
        nonlocal weight
        weight = value

    def step(x, y):
        out = w.net(x * w.table["gains"][-1] + w.settings.doubled) + w.offset
        loss = w.criterion(out, y) + weight * w.penalty(out) + getattr(w, "bonus", 0)
        for term in w.terms:
            loss = loss + term(out)
        return update(w.optimizer, loss * 2 if w.kind == "double" else loss)

    weight = 0.1
    learner(w, mlp(nn.BatchNorm1d(6), nn.Dropout(0.2)))
    w.settings, w.table, w.terms, w.kind = Settings(), {"gains": [1.0]}, [], "single"
    w.criterion, w.penalty, w.set_weight, w.offset = F.mse_loss, penalty, set_weight, torch.ones(3)
    w.saved = copy.deepcopy(w.net.state_dict())
    return step


def replace_layer(w):
    w.net[0] = nn.Linear(4, 6)
    w.optimizer.add_param_group({"params": w.net[0].parameters()})


def load_optimizer(w):
    state = copy.deepcopy(w.optimizer.state_dict())
    state["param_groups"][0]["momentum"] = 0.5
    state["state"][0]["momentum_buffer"].zero_()
    w.optimizer.load_state_dict(state)


class Doubled(nn.Tanh):
    def forward(self, x):
        return 2 * x.tanh()


CHANGES = {
    "a string": lambda w: setattr(w, "kind", "double"),
    "a function": lambda w: setattr(w, "criterion", F.smooth_l1_loss),
    "a new attribute": lambda w: setattr(w, "bonus", 1.5),
    "a class attribute": lambda w: setattr(type(w.settings), "shift", 0.5),
    "an attribute that hides the class's": lambda w: setattr(w.settings, "shift", 0.5),
    "a property": lambda w: setattr(type(w.settings), "doubled", property(lambda _: 0.7)),
    "a closure": lambda w: w.set_weight(0.7),
    "a float that becomes a tensor": lambda w: w.set_weight(torch.tensor(0.7)),
    "a default argument": lambda w: setattr(w.penalty, "__defaults__", (3,)),
    "a nested item": lambda w: w.table["gains"].__setitem__(0, 2.0),
    "a longer list": lambda w: w.table["gains"].append(0.5),
    "a list that was empty": lambda w: w.terms.append(torch.mean),
    "a rebound tensor": lambda w: setattr(w, "offset", torch.zeros(3)),
    "a tensor of another shape": lambda w: setattr(w, "offset", torch.rand(5, 1)),
    "eval": lambda w: w.net.eval(),
    "one layer's mode": lambda w: w.net[2].eval(),
    "a dropout rate": lambda w: setattr(w.net[3], "p", 0.6),
    "a frozen layer": lambda w: w.net[0].requires_grad_(False),
    "a replaced layer": replace_layer,
    "a replaced activation": lambda w: w.net.__setitem__(1, nn.Sigmoid()),
    "an appended layer": lambda w: w.net.append(nn.Tanh()),
    "a layer's class": lambda w: setattr(w.net[1], "__class__", Doubled),
    "a layer's forward": lambda w: setattr(w.net[1], "forward", torch.sin),
    "a removed bias": lambda w: setattr(w.net[4], "bias", None),
    "rebound data": lambda w: setattr(w.net[0].weight, "data", torch.randn(6, 4)),
    "transposed data": lambda w: setattr(w.net[0].weight, "data", torch.randn(4, 6).t()),
    "a rebound buffer": lambda w: setattr(w.net[2], "running_mean", torch.ones(6)),
    "a forward hook": lambda w: w.net[0].register_forward_hook(lambda _, __, out: out * 2),
    "a hook before forward": lambda w: w.net.register_forward_pre_hook(lambda _, x: -x[0]),
    "a hook on a weight": lambda w: w.net[0].weight.register_hook(torch.neg),
    "a parametrization": lambda w: nn.utils.parametrize.register_parametrization(
        w.net[0], "weight", nn.Tanh()
    ),
    "loaded weights": lambda w: w.net.load_state_dict(w.saved),
    "assigned weights": lambda w: w.net.load_state_dict(w.saved, assign=True),
    "a loaded optimizer": load_optimizer,
    "cleared moments": lambda w: w.optimizer.state.clear(),
    "a new optimizer": lambda w: setattr(w, "optimizer", torch.optim.RMSprop(w.net.parameters())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change):
    twins = Twins(reader).run(3)
    twins.assert_settled(1)
    twins.do(CHANGES[change])
    twins.run(3).assert_settled(1)


def test_a_global_and_a_patched_function(monkeypatch):
    twins = Twins(lambda w: lambda x, _: F.softplus(x) * SCALE).run(4)
    for value in (2.0, 3.0, 4.0, 5.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", value)
        twins.run(1)
    twins.assert_compiled(2)
    monkeypatch.setattr(F, "softplus", torch.sin)
    twins.run(2).assert_settled()


def test_a_hook_on_all_modules():
    twins = Twins(learner).run(4)
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 0.9):
        twins.run(2).assert_settled()
    twins.run(2)


def test_going_back_to_an_earlier_mode_needs_no_capture():
    twins = Twins(reader)
    for _ in range(3):
        twins.run(3).do(lambda w: w.net.train(not w.net.training))
    twins.assert_compiled(2)


def test_loading_weights_needs_no_capture():
    Twins(reader).run(between=CHANGES["loaded weights"]).assert_compiled()


def test_what_the_step_never_reads_may_change_freely():
    def build(w):
        w.replay, w.episodes = deque(maxlen=3), 0
        return learner(w)

    def play(w):
        w.replay.append(torch.randn(w.episodes))
        w.episodes += 1

    Twins(build).run(between=play).assert_compiled()


def test_a_tensor_that_is_rebound_before_every_call():
    twins = Twins(reader).run(10, between=lambda w: setattr(w, "offset", torch.rand(3)))
    twins.assert_compiled(2)


def test_counters_lists_and_rebound_attributes():
    def build(w):
        train = learner(w)
        w.calls, w.rows, w.smooth, w.losses, w.kept = 0, 0, 0.0, [], []
        w.recent, w.sums, w.hidden = deque(maxlen=3), defaultdict(float), torch.zeros(4)

        def step(x, y):
            loss = train(x + w.hidden, y)
            w.calls += 1
            w.rows += len(x)
            w.smooth = 0.9 * w.smooth + 0.1 * loss.item()
            w.losses.append(loss.item())
            w.kept.append((w.calls, loss))
            w.recent.append(loss)
            w.sums["loss"] += float(loss)
            w.hidden = (w.hidden + x.mean(0)).tanh()
            w.last = {"loss": loss, "done": True}

        return step

    Twins(build).run(10).assert_compiled(3)


def test_a_closure_and_a_global_are_written():
    def build(w):
        calls, space = 0, {"total": 0}
        exec("def add(n):\n    global total\n    total += n", space)

        def step(x, _):
            nonlocal calls
            calls += 1
            space["add"](calls)
            return x * calls

        w.read = lambda: (calls, space["total"])
        return step

    twins = Twins(build).run(between=lambda w: w.read())
    twins.assert_compiled(2)
    assert twins.compiled.read() == (8, 36)


def test_a_counter_and_a_list_are_reset_from_outside():
    def build(w):
        w.calls, w.log = 0, []

        def step(x, _):
            w.calls += 1
            w.log.append(x.sum() / w.calls)

        return step

    twins = Twins(build).run(5)
    twins.do(lambda w: vars(w).update(calls=0, log=[]))
    twins.run(4).do(lambda w: w.log.clear())
    twins.run(3).assert_compiled(3)


def test_a_write_of_the_value_that_was_already_there_is_still_made():
    def build(w):
        w.net, w.dirty = mlp(nn.Dropout()), True

        def step(x, _):
            w.dirty = True
            w.net.train()
            return w.net(x).detach()

        return step

    twins = Twins(build).run(4)
    twins.run(5, between=lambda w: (setattr(w, "dirty", False), w.net.eval()))
    twins.assert_compiled(2)


def test_two_attributes_are_swapped():
    def build(w):
        w.front, w.back = torch.zeros(4), torch.ones(4)

        def step(x, _):
            w.back.copy_(w.front * 0.5 + x[0])
            w.front, w.back = w.back, w.front

        return step

    Twins(build).run(10).assert_compiled(3)


def test_an_argument_is_written():
    def step(record, log):
        record.total = record.x.sum()
        log.append(record.total * 2)

    twins = Twins(lambda w: step).run(6, lambda i: (SimpleNamespace(x=batch(i)[0]), []))
    twins.assert_compiled()


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_step_reads_the_list_that_it_appends_to():
    def build(w):
        w.history = []

        def step(x, _):
            w.history.append(x.mean())
            return sum(w.history) / len(w.history), w.history[0]

        return step

    assert len(Twins(build, strict=False).run(8).compiled.history) == 8


def test_a_decorated_method_serves_each_instance():
    def build(w):
        class Agent:
            def __init__(self, gain):
                self.train, self.gain, self.calls = learner(self), gain, 0

            @w.compile
            def learn(self, x, y):
                self.calls += 1
                return self.train(x * self.gain, y)

        w.agents = [Agent(1.0), Agent(2.0)]
        return lambda: None

    twins = Twins(build)
    for i in range(12):
        twins.do(lambda w, i=i: w.agents[i % 2].learn(*batch(i)))
    assert abele.explain(twins.compiled.agents[0].learn).compiled_calls >= 2


def test_a_bound_method():
    def build(w):
        w.net = mlp().requires_grad_(False)
        return w.net.forward

    Twins(build).run(5, lambda i: batch(i)[:1]).assert_compiled()
