"""Optimizers, clipping and averages compile whole, from their own code."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import swa_utils
from torch.optim.optimizer import register_optimizer_step_pre_hook
from twins import Twins, batch, learner, mlp, update

DECAY = {"weight_decay": 0.1}
COMMON = [{}, DECAY | {"maximize": True}, DECAY | {"foreach": True}]
DECOUPLED = DECAY | {"decoupled_weight_decay": True}
ADAM = [
    *COMMON,
    {"amsgrad": True},
    {"amsgrad": True, "foreach": True, "maximize": True},
    {"fused": True},
    DECAY | {"fused": True, "amsgrad": True, "maximize": True},
]
FLAGS = {
    "Adadelta": COMMON,
    "Adafactor": COMMON,
    "Adagrad": [*COMMON, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}, {"fused": True}],
    "Adam": [*ADAM, DECOUPLED],
    "Adamax": COMMON,
    "AdamW": ADAM,
    "ASGD": [*COMMON, {"t0": 3}],
    "Muon": [{}, {"nesterov": False, "weight_decay": 0}, {"adjust_lr_fn": "match_rms_adamw"}],
    "NAdam": [*COMMON, DECOUPLED],
    "RAdam": [*COMMON, DECOUPLED],
    "RMSprop": [*COMMON, {"centered": True, "momentum": 0.9}, {"centered": True, "foreach": True}],
    "Rprop": [{}, {"maximize": True}, {"foreach": True}],
    "SGD": [
        *COMMON,
        {"momentum": 0.9, "dampening": 0.1},
        {"momentum": 0.9, "nesterov": True, "foreach": True},
        {"fused": True},
        DECAY | {"momentum": 0.9, "nesterov": True, "fused": True},
    ],
}
# These branch on their step count or on a norm, and each outcome is captured.
CAPTURES = {"Adafactor": 5, "ASGD": 4, "RAdam": 4}


def trained_by(make, bias=True):
    def build(w):
        w.net = nn.Linear(4, 3, bias)
        w.optimizer = make(w.net.parameters())
        return lambda x, y: update(w.optimizer, F.mse_loss(w.net(x), y))

    return build


def decay_rate(w):
    for group in w.optimizer.param_groups:
        group["lr"] *= 0.9


def test_no_class_of_torch_is_left_out():
    classes = {name for name, value in vars(optim).items() if isinstance(value, type)}
    assert classes - {"Optimizer", "LBFGS", "SparseAdam"} == FLAGS.keys()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param(name, flags, marks=[pytest.mark.long] * bool(flags or name != "AdamW"))
        for name in FLAGS
        for flags in FLAGS[name]
    ],
    ids=str,
)
def test_every_class_and_flag_under_a_changing_rate(name, flags):
    muon = name == "Muon"  # It takes only matrices, and orthogonalises them in bfloat16.
    build = trained_by(lambda weights: getattr(optim, name)(weights, lr=0.02, **flags), not muon)
    twins = Twins(build, tolerance=3e-2 if muon else 0).run(10, between=decay_rate)
    twins.assert_compiled(CAPTURES.get(name, 2))
    twins.do(lambda w: w.optimizer.state_dict())


def test_the_step_of_the_manual(backend):
    def build(w):
        w.net = mlp(nn.BatchNorm1d(6), nn.Dropout(0.2))
        w.optimizer = optim.AdamW(w.net.parameters(), 0.01, eps=1e-4)
        w.schedule = optim.lr_scheduler.CosineAnnealingLR(w.optimizer, 100)
        w.average = swa_utils.AveragedModel(w.net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        def step(x, y):
            w.optimizer.zero_grad()
            penalty = sum(p.square().sum() for p in w.net.parameters())
            loss = F.cross_entropy(w.net(x), y.argmax(1)) + 0.01 * penalty
            loss.backward()
            nn.utils.clip_grad_norm_(w.net.parameters(), 0.5)
            w.optimizer.step()
            w.schedule.step()
            w.average.update_parameters(w.net)
            return loss.detach()

        return step

    twins = Twins(build).run(4)
    twins.assert_settled(4)
    twins.assert_compiled(2)


@pytest.mark.parametrize("flags", [{}, {"fused": True}], ids=str)
def test_a_rate_that_is_a_tensor(flags):
    build = trained_by(lambda weights: optim.Adam(weights, torch.tensor(0.02), **flags))
    Twins(build).run(between=decay_rate).assert_compiled(2)


def test_groups_keep_their_own_settings_and_one_can_be_added():
    def build(w):
        step = learner(w)
        first = w.net[0]
        groups = [{"params": [first.weight], "betas": (0.5, 0.9)}]
        groups += [{"params": [first.bias], "lr": 0.1, "weight_decay": 0, "amsgrad": True}]
        w.optimizer = optim.AdamW(groups, 0.01)
        return step

    twins = Twins(build).run()
    twins.assert_compiled(2)
    twins.do(lambda w: w.optimizer.add_param_group({"params": w.net[2].parameters()}))
    twins.run(4).assert_settled()


def test_hooks_around_the_update():
    def build(w):
        step = learner(w)
        w.updates, w.total = 0, torch.zeros(())

        def before(optimizer, args, kwargs):
            w.net[0].weight.grad.mul_(0.5)

        def after(optimizer, args, kwargs):
            w.updates += 1
            w.total += w.net[0].weight.detach().sum()

        w.handle = w.optimizer.register_step_pre_hook(before)
        w.optimizer.register_step_post_hook(after)
        return step

    twins = Twins(build).run()
    twins.assert_compiled(2)
    twins.do(lambda w: w.handle.remove())
    twins.run(3).assert_settled()


def test_a_hook_on_all_optimizers_takes_effect_at_once():
    def halve(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].grad.mul_(0.5)

    twins = Twins(learner).run(4)
    with register_optimizer_step_pre_hook(halve):
        twins.run(3).assert_settled()
    twins.run(2)


class Lion(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01, "betas": (0.9, 0.99), "decay": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                if not (state := self.state[p]):
                    state["average"] = torch.zeros_like(p)
                p.mul_(1 - group["lr"] * group["decay"])
                p.add_(state["average"].lerp(p.grad, 1 - first).sign_(), alpha=-group["lr"])
                state["average"].mul_(second).add_(p.grad, alpha=1 - second)


class CountingAdam(optim.Optimizer):
    """Adam as it was first written: `.data`, a Python counter and `math`."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                grad, state = p.grad.data, self.state[p]
                if len(state) == 0:
                    state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
                state["step"] += 1
                state["mean"].mul_(0.9).add_(grad, alpha=0.1)
                state["square"].mul_(0.99).addcmul_(grad, grad, value=0.01)
                size = group["lr"] * math.sqrt(1 - 0.99 ** state["step"])
                size /= 1 - 0.9 ** state["step"]
                p.data.addcdiv_(state["mean"], state["square"].sqrt().add_(1e-6), value=-size)


class HalvedSGD(optim.SGD):
    """It would train wrongly if its base class were recognised and its code not run."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.1)

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = p.grad / 2
        super().step()


@pytest.mark.parametrize("make", [Lion, HalvedSGD])
def test_an_optimizer_of_the_users_own(make):
    Twins(trained_by(make)).run(between=decay_rate).assert_compiled(2)


def test_an_optimizer_with_a_python_counter(backend):
    Twins(trained_by(CountingAdam)).run(between=decay_rate).assert_compiled(2)


def test_an_update_without_an_optimizer():
    def build(w):
        w.net = mlp()

        def step(x, y):
            F.mse_loss(w.net(x), y).backward()
            with torch.no_grad():
                for p in w.net.parameters():
                    p -= 0.1 * p.grad
                    p.grad = None

        return step

    Twins(build).run().assert_compiled()


def test_an_optimizer_is_given_a_closure_inside_the_step():
    def build(w):
        learner(w)

        def step(x, y):
            def closure():
                w.optimizer.zero_grad()
                loss = F.mse_loss(w.net(x), y)
                loss.backward()
                return loss.detach()

            return w.optimizer.step(closure)

        return step

    Twins(build).run().assert_compiled()


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_gets_a_compiled_closure(search):
    def build(w):
        w.net = mlp().double()
        w.optimizer = optim.LBFGS(w.net.parameters(), 0.5, max_iter=4, line_search_fn=search)
        x, y = batch(0, 20, torch.float64)

        def closure():
            w.optimizer.zero_grad()
            loss = F.mse_loss(w.net(x), y)
            loss.backward()
            return loss

        return closure

    twins = Twins(build, tolerance=1e-6)
    for _ in range(3):
        twins.do(lambda w: w.optimizer.step(w.step))
    twins.assert_compiled()


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_lbfgs_inside_the_step_is_right():
    def build(w):
        w.net = mlp().double()
        w.optimizer = optim.LBFGS(w.net.parameters(), 0.5, max_iter=2)

        def step(x, y):
            def closure():
                w.optimizer.zero_grad()
                loss = F.mse_loss(w.net(x), y)
                loss.backward()
                return loss

            return w.optimizer.step(closure).detach()

        return step

    Twins(build, strict=False, tolerance=1e-6).run(5, lambda _: batch(0, 20, torch.float64))


def test_a_checkpoint_resumes_in_plain_torch():
    twins = Twins(trained_by(optim.Adam)).run()
    twins.assert_compiled(2)

    def resume(w):
        net = copy.deepcopy(w.net)
        optimizer = optim.Adam(net.parameters())
        optimizer.load_state_dict(copy.deepcopy(w.optimizer.state_dict()))
        x, y = batch(99)
        update(optimizer, F.mse_loss(net(x), y))
        return net, optimizer

    twins.do(resume)


CLIPS = {
    "norm": lambda weights: nn.utils.clip_grad_norm_(weights, 0.6),
    "foreach": lambda weights: nn.utils.clip_grad_norm_(weights, 0.6, foreach=True),
    "largest": lambda weights: nn.utils.clip_grad_norm_(weights, 0.2, math.inf),
    "checked": lambda weights: nn.utils.clip_grad_norm_(weights, 2, 1, error_if_nonfinite=True),
    "value": lambda weights: nn.utils.clip_grad_value_(weights, 0.05),
    "foreach value": lambda weights: nn.utils.clip_grad_value_(weights, 0.05, foreach=True),
}


@pytest.mark.parametrize("kind", CLIPS)
def test_clipping(kind):
    def build(w):
        learner(w)

        def step(x, y):
            w.optimizer.zero_grad()
            F.mse_loss(w.net(x), y).backward()
            norm = CLIPS[kind](w.net.parameters())
            w.optimizer.step()
            return norm

        return step

    Twins(build).run().assert_compiled()


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"use_buffers": True},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"avg_fn": swa_utils.get_swa_avg_fn()},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9), "use_buffers": True},
    ],
)
def test_averaged_model(flags):
    def build(w):
        train = learner(w, mlp(nn.BatchNorm1d(6)))
        w.average = swa_utils.AveragedModel(w.net, **flags)

        def step(x, y):
            train(x, y)
            w.average.update_parameters(w.net)

        return step

    Twins(build).run().assert_compiled(2)


@torch.no_grad()
def by_foreach(targets, sources):
    torch._foreach_mul_(targets, 0.9)
    torch._foreach_add_(targets, sources, alpha=0.1)


@torch.no_grad()
def by_lerp(targets, sources):
    torch._foreach_lerp_(targets, sources, 0.1)


def by_copying_data(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(0.1 * source.data + 0.9 * target.data)


def by_assigning_data(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.data = 0.1 * source.data + 0.9 * target.data


@pytest.mark.parametrize("follow", [by_foreach, by_lerp, by_copying_data, by_assigning_data])
def test_a_target_network(follow):
    def build(w):
        train = learner(w)
        w.target = copy.deepcopy(w.net)

        def step(x, y):
            with torch.no_grad():
                goal = y + 0.9 * w.target(x)
            loss = train(x, goal)
            follow(list(w.target.parameters()), list(w.net.parameters()))
            return loss

        return step

    Twins(build).run().assert_compiled()


def test_a_target_network_is_loaded_every_few_calls():
    def build(w):
        train = learner(w)
        w.target, w.calls = copy.deepcopy(w.net), 0

        def step(x, y):
            w.calls += 1
            if w.calls % 3 == 0:
                w.target.load_state_dict(w.net.state_dict())
            return train(x, y + w.target(x).detach())

        return step

    Twins(build).run(14).assert_compiled(4)
