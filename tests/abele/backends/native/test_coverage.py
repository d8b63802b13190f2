"""Steps as they are usually written, of which nothing may be left to PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from stepping import run, session_for
from torch import distributions

from abele.backends.native.lowering import lower
from abele.backends.native.tasks import Fallback
from abele.errors import AbeleError


def policy_gradient(logits, advantage):
    policy = distributions.Categorical(logits=logits, validate_args=False)
    action = policy.sample()
    ratio, advantage = policy.log_prob(action).exp(), advantage / advantage.std()
    loss = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + policy.entropy()
    valid = policy.support.check(action), distributions.constraints.simplex.check(policy.probs)
    return loss, policy.sample((3,)), [torch._is_all_true(each) for each in valid]


def squashed_normal(mean, spread):
    policy = distributions.Normal(mean, F.softplus(spread), validate_args=False)
    action = policy.rsample()
    return policy.log_prob(action) - (1 - action.tanh() ** 2).log() + policy.entropy()


def gradient_penalty(x, weight, gain):
    y = F.leaky_relu(F.instance_norm(F.conv2d(x, weight, None, 2, 1), weight=gain), 0.2)
    y = F.batch_norm(F.conv_transpose2d(y, weight, None, 2, 1), None, None, gain, gain, True)
    y = F.layer_norm(F.group_norm(y, 2, gain).tanh(), y.shape[1:])
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return (slope.flatten(1).norm(2, 1) - 1).square()


def language_model(table, gain):
    tokens = torch.randint(9, (2, 5))[torch.randperm(2)]
    x = F.dropout(F.layer_norm(F.embedding(tokens, table), (8,), gain))
    q = x.view(2, 5, 2, 4).transpose(1, 2)
    y = sum(F.scaled_dot_product_attention(q, q, q, None, rate, True) for rate in (0, 0.1))
    y = y + (q @ q.mT).masked_fill(torch.ones(5, 5).tril() == 0, -math.inf).softmax(-1) @ q
    logits = F.linear(F.gelu(y.transpose(1, 2).reshape(10, 8)), table)
    return F.cross_entropy(logits, tokens.flatten()), logits.topk(2)


def update(weight, grad):
    weight = weight.detach()
    weight.grad = grad.detach()
    torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
    torch.optim.Muon([weight]).step()
    torch.optim.RMSprop([weight], foreach=True).step()
    torch.optim.AdamW([weight], fused=True).step()
    return weight * grad


STEPS = {
    policy_gradient: [(8, 4), (8,)],
    squashed_normal: [(8, 4), (8, 4)],
    gradient_penalty: [(2, 4, 70, 70), (4, 4, 4, 4), (4,)],
    language_model: [(9, 8), (8,)],
    update: [(8, 6), (8, 6)],
}


def left_to_torch(step, *examples):
    program = session_for(step, *examples, gradients=True).step.program
    tasks = (task for part in program.segments for task in lower(part, program.slots, (), False))
    return [task.operator for task in tasks if isinstance(task, Fallback)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
def test_nothing_is_left_to_torch(step, dtype):
    assert not left_to_torch(step, *(torch.zeros(shape, dtype=dtype) for shape in STEPS[step]))


def test_nothing_is_left_to_torch_under_autocast():
    step = torch.autocast("cpu", torch.bfloat16)(language_model)
    assert not left_to_torch(step, *map(torch.zeros, STEPS[language_model]))


def test_cross_entropy_refuses_a_chance_above_one(backend):
    half = torch.full((3,), 0.5)
    session = session_for(F.binary_cross_entropy, half, half)
    with pytest.raises((AbeleError, RuntimeError), match="input should be between 0 and 1"):
        run(session, half * 3, half)
