"""Gradients anywhere, to any order, inside the step or outside it."""

import pytest
import torch
from torch import func, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import Twins, batch, learner, mlp, update

import abele


def test_a_gan_with_two_optimizers_and_a_gradient_penalty(backend):
    def build(w):
        w.maker, w.critic = mlp(outputs=4), mlp(outputs=1)
        w.of_maker = torch.optim.Adam(w.maker.parameters(), 0.01, eps=1e-3)
        w.of_critic = torch.optim.RMSprop(w.critic.parameters(), 0.01, eps=1e-3)

        def step(real, _):
            fake = w.maker(torch.randn(5, 4))
            mixed = torch.lerp(real, fake.detach(), torch.rand(5, 1)).requires_grad_()
            (slope,) = torch.autograd.grad(w.critic(mixed).sum(), mixed, create_graph=True)
            gap = w.critic(fake.detach()).mean() - w.critic(real).mean()
            first = update(w.of_critic, gap + (slope.norm(dim=1) - 1).square().mean())
            return first, update(w.of_maker, -w.critic(fake).mean())

        return step

    Twins(build).run().assert_compiled(2)


def test_several_losses_of_one_graph():
    def build(w):
        learner(w)

        def step(x, y):
            w.optimizer.zero_grad()
            out = w.net(x)
            F.mse_loss(out, y).backward(retain_graph=True)
            out.abs().mean().backward(inputs=[w.net[0].weight], retain_graph=True)
            out.backward(y / 10)
            w.optimizer.step()

        return step

    Twins(build).run().assert_compiled()


def test_accumulation_in_a_loop():
    def build(w):
        learner(w)

        def step(x, y):
            for part, goal in zip(x.split(2), y.split(2), strict=True):
                F.mse_loss(w.net(part), goal).backward()
            w.optimizer.step()
            w.optimizer.zero_grad()

        return step

    Twins(build).run().assert_compiled()


@pytest.mark.parametrize("to_none", [True, False])
def test_accumulation_over_calls(to_none):
    def build(w):
        learner(w)
        w.calls = 0

        def step(x, y):
            (F.mse_loss(w.net(x), y) / 3).backward()
            w.calls += 1
            if w.calls % 3 == 0:
                w.optimizer.step()
                w.optimizer.zero_grad(to_none)

        return step

    twins = Twins(build).run(15)
    twins.assert_settled(3)
    twins.assert_compiled(7)


def test_accumulation_with_the_optimizer_outside():
    def build(w):
        learner(w)
        return lambda x, y: F.mse_loss(w.net(x), y).backward()

    twins = Twins(build)
    for _ in range(4):
        twins.run(3).do(lambda w: (w.optimizer.step(), w.optimizer.zero_grad()))
    twins.assert_compiled(2)


def test_a_gradient_that_was_kept_is_not_overwritten():
    twins = Twins(learner)
    twins.do(lambda w: setattr(w, "kept", []))
    twins.run(between=lambda w: w.kept.append(w.net[0].weight.grad)).assert_compiled()


def test_an_unused_weight_gets_no_gradient():
    def build(w):
        net = mlp()
        net.unused = nn.Parameter(torch.ones(2))
        return learner(w, net)

    twins = Twins(build).run()
    twins.assert_compiled()
    assert twins.compiled.net.unused.grad is None


def test_a_third_derivative_in_float64(backend):
    def build(w):
        learner(w, mlp(inputs=1, outputs=1).double())

        def step(x):
            derivative = w.net(x.requires_grad_())
            for _ in range(3):
                (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
            return update(w.optimizer, (derivative - x.sin()).square().mean())

        return step

    Twins(build).run(6, lambda i: (batch(i)[0][:, :1].double(),)).assert_compiled()


def test_hooks_on_tensors_weights_and_modules():
    def build(w):
        learner(w)
        w.seen = torch.zeros(5, 3)
        w.net[0].weight.register_hook(lambda grad: grad * 2)
        w.net[0].bias.register_post_accumulate_grad_hook(lambda p: [p.grad.neg_(), None][1])
        w.net[2].register_full_backward_hook(lambda _, __, out: [w.seen.add_(out[0]), None][1])

        def step(x, y):
            hidden = w.net[:2](x)
            hidden.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
            hidden.retain_grad()
            update(w.optimizer, F.mse_loss(w.net[2](hidden), y))
            return hidden.grad

        return step

    Twins(build).run().assert_compiled()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -context.scale * grad, None


def test_a_function_with_its_own_backward():
    def build(w):
        learner(w)
        return lambda x, y, k: update(w.optimizer, F.mse_loss(Reversed.apply(w.net(x), k), y))

    Twins(build).run(8, lambda i: (*batch(i), 0.1 + i / 50)).assert_compiled(2)


def test_checkpointing():
    def build(w):
        learner(w)
        return lambda x, y: update(
            w.optimizer, F.mse_loss(checkpoint(w.net, x, use_reentrant=False), y)
        )

    Twins(build).run().assert_compiled()


def loss_at(weights, net, x, y):
    return F.mse_loss(func.functional_call(net, weights, (x,)), y)


def per_sample(net, x, y):
    weights = dict(net.named_parameters())
    grads = func.vmap(func.grad(loss_at), in_dims=(None, None, 0, 0))(weights, net, x, y)
    return sum(grad.square().mean() for grad in grads.values())


def adapted(net, x, y):
    weights = dict(net.named_parameters())
    grads = func.grad(loss_at)(weights, net, x, y)
    return loss_at({name: weights[name] - 0.1 * grads[name] for name in weights}, net, x, y)


TRANSFORMS = {
    "vmap of grad": per_sample,
    "an inner update": adapted,
    "jacrev": lambda net, x, y: func.vmap(func.jacrev(net))(x).square().mean(),
    "jvp": lambda net, x, y: F.mse_loss(func.jvp(net, (x,), (torch.ones_like(x),))[1], y),
    "vjp": lambda net, x, y: func.vjp(net, x)[1](y)[0].square().mean(),
    "hessian": lambda net, x, y: func.hessian(net)(x[0]).square().mean(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    def build(w):
        learner(w)
        return lambda x, y: update(w.optimizer, TRANSFORMS[name](w.net, x, y))

    Twins(build).run(5).assert_compiled()


def train_outside(twins, loss_of, calls=6):
    for i in range(calls):
        twins.do(lambda w, i=i: update(w.optimizer, loss_of(w, *batch(i))))
    twins.assert_compiled(2)


def module(w):
    learner(w, mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)))
    return w.net


def test_a_module_with_backward_and_the_optimizer_outside(backend):
    train_outside(Twins(module), lambda w, x, y: F.mse_loss(w.step(x), y))


def test_a_module_is_called_several_times_before_one_backward():
    train_outside(Twins(module), lambda w, x, y: F.mse_loss(w.step(x) * w.step(-x) + w.step(x), y))


def test_a_forward_pass_between_eager_layers():
    def build(w):
        learner(w, mlp(nn.Linear(6, 6)))
        return lambda hidden: (w.net[2](hidden).sin(), hidden.cos(), hidden.argmax(1))

    def loss_of(w, x, y):
        used, _, _ = w.step(w.net[0](x))
        return F.mse_loss(w.net[3](used), y)

    train_outside(Twins(build), loss_of)


def test_a_result_is_differentiated_twice_outside():
    def build(w):
        learner(w)
        return w.net

    def loss_of(w, x, y):
        out = w.step(x.requires_grad_())
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return F.mse_loss(out, y) + slope.square().mean()

    twins = Twins(build)
    for i in range(6):
        twins.do(lambda w, i=i: update(w.optimizer, loss_of(w, *batch(i))))
    assert twins.report.captures > 0


def test_hooks_run_once_when_backward_is_outside():
    def build(w):
        net = module(w)
        net[0].weight.register_hook(lambda grad: grad * 2)
        return net

    train_outside(Twins(build), lambda w, x, y: F.mse_loss(w.step(x), y))


def test_backward_inside_reaches_an_argument():
    twins = Twins(learner).run(8, lambda i: (batch(i)[0].requires_grad_(), batch(i)[1]))
    twins.assert_compiled()


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_backward_inside_reaches_a_graph_that_was_made_outside():
    def build(w):
        w.stem = nn.Linear(4, 4)
        return learner(w)

    twins = Twins(build, strict=False)
    for i in range(5):
        twins.do(lambda w, i=i: w.step(w.stem(batch(i)[0]), batch(i)[1]))
    assert twins.compiled.stem.weight.grad is not None


def test_autograd_notices_that_a_step_changed_a_saved_weight(backend):
    twins = Twins(learner).run(4)
    twins.assert_compiled()
    stale = twins.compiled.net(batch(0)[0]).sum()
    twins.compiled.step(*batch(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("computed", [False, True])
def test_a_returned_view_keeps_the_gradient_of_its_custom_function(computed):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, grad: -grad)

    def both(x):
        x = 2 * x if computed else x
        return Reversed.apply(x), x

    function = abele.compile(both)
    with pytest.warns(abele.EagerWarning, match="a custom function or a hook"):
        for _ in range(4):
            x = torch.ones(2, requires_grad=True)
            function(x)[0].sum().backward()
            assert x.grad.tolist() == [-2 if computed else -1] * 2
