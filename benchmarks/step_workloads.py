"""Training steps in the style of their communities, on made-up data. None mentions Abele."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from workloads import WORKLOADS, cnn

Step = Callable[..., Any]


@dataclass(frozen=True)
class Job:
    step: Step
    loop: Callable[[Step], Iterator[Any]]
    """The endless Python around the step, which yields after each call of it."""
    state: list[nn.Module]
    """What the step trains."""
    calls: int = 10
    """How many calls are timed together."""


def tanh_mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def batches(size: int, *columns: Tensor) -> Iterator[list[Tensor]]:
    while True:
        for rows in torch.randperm(len(columns[0])).split(size):
            yield [column[rows] for column in columns]


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.critic, self.actor = tanh_mlp(8, 64, 64, 1), tanh_mlp(8, 64, 64, 4)

    def get_action_and_value(self, x: Tensor, action: Tensor | None = None) -> tuple[Tensor, ...]:
        probs = Categorical(logits=self.actor(x))
        if action is None:
            action = probs.sample()
        return action, probs.log_prob(action), probs.entropy(), self.critic(x)


def ppo() -> Job:
    """A minibatch of clipped PPO, in CleanRL's style, with its annealed rate and diagnostics."""
    agent, clip, clip_fractions = Agent(), 0.2, []
    optimizer = optim.Adam(agent.parameters(), lr=2.5e-4, eps=1e-5)

    def step(obs, actions, logprobs, advantages, returns, values):
        _, new_logprob, entropy, new_value = agent.get_action_and_value(obs, actions.long())
        log_ratio = new_logprob - logprobs
        ratio = log_ratio.exp()
        with torch.no_grad():
            approx_kl = ((ratio - 1) - log_ratio).mean()
            clip_fractions.append(((ratio - 1.0).abs() > clip).float().mean().item())
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        clamped = torch.clamp(ratio, 1 - clip, 1 + clip)
        policy_loss = torch.max(-advantages * ratio, -advantages * clamped).mean()
        new_value = new_value.view(-1)
        clipped = values + torch.clamp(new_value - values, -clip, clip)
        value_loss = 0.5 * torch.max((new_value - returns) ** 2, (clipped - returns) ** 2).mean()
        loss = policy_loss - 0.01 * entropy.mean() + 0.5 * value_loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return approx_kl

    def loop(step):
        obs, advantages = torch.randn(512, 8), torch.randn(512)
        for iteration in itertools.count():
            optimizer.param_groups[0]["lr"] = 2.5e-4 * (1 - iteration / 1e6)
            with torch.no_grad():
                actions, logprobs, _, values = agent.get_action_and_value(obs)
            values = values.flatten()
            rollout = obs, actions.float(), logprobs, advantages, advantages + values / 2, values
            clip_fractions.clear()
            for minibatch in itertools.islice(batches(128, *rollout), 16):
                yield step(*minibatch)

    return Job(step, loop, [agent], calls=16)


def acting() -> Job:
    """An action for one observation from an environment."""
    agent = Agent()

    @torch.no_grad()
    def step(obs):
        action, logprob, _, value = agent.get_action_and_value(obs)
        return action, logprob, value.flatten()

    def loop(step):
        for obs in itertools.cycle(np.random.randn(100, 1, 8).astype(np.float32)):
            action, logprob, _ = step(torch.from_numpy(obs))
            action.numpy()
            yield logprob

    return Job(step, loop, [], calls=100)


class SoftQ(nn.Module):
    def __init__(self, observed: int, actions: int, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(observed + actions, width), nn.Linear(width, width)
        self.fc3 = nn.Linear(width, 1)

    def forward(self, x: Tensor, action: Tensor) -> Tensor:
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(torch.cat([x, action], 1))))))


class SquashedActor(nn.Module):
    def __init__(self, observed: int, actions: int, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(observed, width), nn.Linear(width, width)
        self.mean, self.log_std = nn.Linear(width, actions), nn.Linear(width, actions)

    def get_action(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = F.relu(self.fc2(F.relu(self.fc1(x))))
        normal = Normal(self.mean(x), (-5 + 3.5 * (torch.tanh(self.log_std(x)) + 1)).exp())
        sample = normal.rsample()
        action = torch.tanh(sample)
        log_prob = normal.log_prob(sample) - torch.log(1 - action.pow(2) + 1e-6)
        return action, log_prob.sum(1, keepdim=True)


class SAC:
    """Twin critics, a delayed actor, a learnt temperature and targets, in CleanRL's style."""

    def __init__(self, observed: int = 11, actions: int = 3, width: int = 256) -> None:
        self.actor = SquashedActor(observed, actions, width)
        self.critics = nn.ModuleList(SoftQ(observed, actions, width) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.q_optimizer = optim.Adam(self.critics.parameters(), lr=1e-3)
        self.actor_optimizer = optim.Adam(self.actor.parameters(), lr=3e-4)
        self.alpha_optimizer = optim.Adam([self.log_alpha], lr=1e-3)
        self.alpha, self.target_entropy, self.updates = 1.0, -actions, 0

    def update(self, obs, actions, rewards, next_obs, dones):
        self.updates += 1
        with torch.no_grad():
            next_actions, next_log_pi = self.actor.get_action(next_obs)
            least = torch.min(*(target(next_obs, next_actions) for target in self.targets))
            goal = rewards + (1 - dones) * 0.99 * (least - self.alpha * next_log_pi).view(-1)
        q_loss = sum(F.mse_loss(critic(obs, actions).view(-1), goal) for critic in self.critics)
        self.q_optimizer.zero_grad()
        q_loss.backward()
        self.q_optimizer.step()
        if self.updates % 2 == 0:
            self.update_actor(obs)
        for param, target in zip(self.critics.parameters(), self.targets.parameters(), strict=True):
            target.data.copy_(0.005 * param.data + (1 - 0.005) * target.data)
        return q_loss.item()

    def update_actor(self, obs):
        pi, log_pi = self.actor.get_action(obs)
        least = torch.min(*(critic(obs, pi) for critic in self.critics))
        actor_loss = (self.alpha * log_pi - least).mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward()
        self.actor_optimizer.step()
        alpha_loss = (-self.log_alpha.exp() * (log_pi.detach() + self.target_entropy)).mean()
        self.alpha_optimizer.zero_grad()
        alpha_loss.backward()
        self.alpha_optimizer.step()
        self.alpha = self.log_alpha.exp().item()


def sac() -> Job:
    learner, size = SAC(), 10_000

    def loop(step):
        obs, next_obs, actions = torch.randn(size, 11), torch.randn(size, 11), torch.rand(size, 3)
        replay = obs, 2 * actions - 1, torch.randn(size), next_obs, (torch.rand(size) < 0.02) * 1.0
        while True:
            rows = torch.from_numpy(np.random.randint(size, size=256))
            yield step(*(column[rows] for column in replay))

    return Job(learner.update, loop, [learner.actor, learner.critics, learner.targets])


def pinn(dtype: torch.dtype) -> Job:
    """Burgers' equation, with four hidden layers of 20 and fresh collocation points."""
    net = tanh_mlp(2, 20, 20, 20, 20, 1).to(dtype)
    optimizer = optim.Adam(net.parameters(), lr=1e-3)
    edge = torch.rand(100, 2, dtype=dtype)
    edge[:50, 0], edge[:50, 1], edge[50:, 0] = 2 * edge[:50, 0] - 1, 0, (edge[50:, 0] - 0.5).sign()
    known = -torch.sin(math.pi * edge[:, :1])

    def gradient(u, x):
        return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]

    def step(x, t):
        optimizer.zero_grad()
        x.requires_grad_(True)
        t.requires_grad_(True)
        u = net(torch.cat([x, t], dim=1))
        u_t, u_x = gradient(u, t), gradient(u, x)
        residual = u_t + u * u_x - 0.01 / math.pi * gradient(u_x, x)
        loss = torch.mean(residual**2) + F.mse_loss(net(edge), known)
        loss.backward()
        optimizer.step()
        return loss.item()

    def loop(step):
        while True:
            yield step(2 * torch.rand(256, 1, dtype=dtype) - 1, torch.rand(256, 1, dtype=dtype))

    return Job(step, loop, [net])


def wgan_gp() -> Job:
    """Five updates of the critic and one of the generator, on points in the plane."""

    def network(inputs, outputs):
        layers = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
        return nn.Sequential(*layers, nn.Linear(128, outputs))

    generator, critic = network(8, 2), network(2, 1)
    optimizer_g = optim.Adam(generator.parameters(), lr=1e-4, betas=(0.5, 0.9))
    optimizer_d = optim.Adam(critic.parameters(), lr=1e-4, betas=(0.5, 0.9))

    def gradient_penalty(real, fake):
        alpha = torch.rand(real.size(0), 1)
        mixed = (alpha * real + (1 - alpha) * fake).requires_grad_(True)
        scores = critic(mixed)
        (slopes,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
        return ((slopes.norm(2, dim=1) - 1) ** 2).mean()

    def step(reals):
        for real in reals:
            optimizer_d.zero_grad()
            fake = generator(torch.randn(real.size(0), 8)).detach()
            d_loss = critic(fake).mean() - critic(real).mean() + 10 * gradient_penalty(real, fake)
            d_loss.backward()
            optimizer_d.step()
        optimizer_g.zero_grad()
        g_loss = -critic(generator(torch.randn(64, 8))).mean()
        g_loss.backward()
        optimizer_g.step()
        return d_loss.item(), g_loss.item()

    def loop(step):
        angles = torch.randint(8, (6400,)) * math.pi / 4
        points = torch.stack([angles.cos(), angles.sin()], 1) + 0.02 * torch.randn(6400, 2)
        for (real,) in batches(5 * 64, points):
            yield step(real.split(64))

    return Job(step, loop, [generator, critic], calls=5)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.ln_1, self.ln_2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        linear = partial(nn.Linear, bias=False)
        self.qkv, self.projection = linear(width, 3 * width), linear(width, width)
        self.mlp = nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.size()
        parts = self.qkv(self.ln_1(x)).split(width, dim=2)
        q, k, v = (part.view(rows, length, self.heads, -1).transpose(1, 2) for part in parts)
        dropout = self.dropout.p if self.training else 0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.projection(y.transpose(1, 2).contiguous().view(x.shape)))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, 4, 0.0) for _ in range(depth))
        self.ln_f, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, False)
        self.wte.weight = self.head.weight
        for p in self.parameters():
            if p.dim() >= 2:
                nn.init.normal_(p, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.ln_f(x))
        flat = logits.view(-1, logits.size(-1))
        return logits, F.cross_entropy(flat, targets.view(-1), ignore_index=-1)


def gpt() -> Job:
    """A character model in nanoGPT's style: tied weights, two groups, warm-up and cosine decay."""
    length = 32
    model = GPT(65, length, width=64, depth=4)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))

    def get_lr(iteration):
        if iteration < 100:
            return 1e-3 * (iteration + 1) / 101
        return 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * min(1, (iteration - 100) / 5000)))

    def step(x, y):
        _, loss = model(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.item()

    def loop(step):
        text = torch.randint(4, (100_000,)).cumsum(0) % 65
        for iteration in itertools.count():
            for group in optimizer.param_groups:
                group["lr"] = get_lr(iteration)
            starts = torch.randint(len(text) - length - 1, (16,))
            x = torch.stack([text[i : i + length] for i in starts])
            yield step(x, torch.stack([text[i + 1 : i + 1 + length] for i in starts]))

    return Job(step, loop, [model], calls=6)


class Factorisation(nn.Module):
    def __init__(self, users: int, items: int, factors: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, factors), nn.Embedding(items, factors)
        self.user_bias, self.item_bias = nn.Embedding(users, 1), nn.Embedding(items, 1)
        for p in self.parameters():
            nn.init.normal_(p, std=0.05)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        dot = (self.users(user) * self.items(item)).sum(1)
        return 3.5 + dot + self.user_bias(user).squeeze() + self.item_bias(item).squeeze()


def recommender() -> Job:
    """Ratings of MovieLens 100K's size, with a short last batch."""
    model = Factorisation(943, 1682, 32)
    optimizer = optim.Adam(model.parameters(), lr=5e-3, weight_decay=1e-5)

    def step(user, item, rating):
        loss = F.mse_loss(model(user, item), rating)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def loop(step):
        users, items, stars = (torch.randint(count, (100_000,)) for count in (943, 1682, 5))
        return itertools.starmap(step, batches(256, users, items, stars + 1.0))

    return Job(step, loop, [model], calls=20)


def cnn_ema() -> Job:
    model, criterion = cnn(), nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))

    def step(images, labels):
        model.train()
        optimizer.zero_grad()
        outputs = model(images)
        loss = criterion(outputs, labels)
        loss.backward()
        optimizer.step()
        ema.update_parameters(model)
        return loss.item(), (outputs.argmax(1) == labels).sum().item()

    def loop(step):
        data = torch.randn(512, 3, 32, 32), torch.randint(10, (512,))
        return itertools.starmap(step, batches(32, *data))

    return Job(step, loop, [model, ema], calls=6)


def plain_step(model: nn.Module, optimizer: optim.Optimizer) -> Step:
    def step(x, labels):
        optimizer.zero_grad()
        loss = model(x, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def tiny() -> Job:
    """The smallest workload of train.py, with nothing between the calls."""
    workload = WORKLOADS["tiny"]
    model, (x, labels) = workload.model(), workload.batch()
    batch = x[: workload.micro_batch], labels[: workload.micro_batch]
    step = plain_step(model, workload.make_optimizer(model))
    return Job(step, lambda step: itertools.starmap(step, itertools.repeat(batch)), [model], 100)


def mixup() -> Job:
    """The tiny step with a draw from NumPy in it, which cannot be compiled."""
    job = tiny()

    def step(x, labels):
        share = np.random.beta(8, 1)
        return job.step(share * x + (1 - share) * x.flip(0), labels)

    return Job(step, job.loop, job.state, job.calls)


def ragged(repeats: int = 1) -> Job:
    """A bag of words whose batches keep taking new shapes, each `repeats` times in a row."""
    words, head = nn.Embedding(500, 8), nn.Linear(8, 4)
    optimizer = optim.SGD([*words.parameters(), *head.parameters()], 0.1)
    step = plain_step(lambda x, labels: F.cross_entropy(head(words(x).mean(1)), labels), optimizer)

    def loop(step):
        shapes = list(itertools.product(range(1, 129), range(1, 257)))
        random.shuffle(shapes)
        tokens, labels = torch.randint(500, (128 * 256,)), torch.randint(4, (128,))
        for rows, length in itertools.cycle(shapes):
            for _ in range(repeats):
                yield step(tokens[: rows * length].view(rows, length), labels[:rows])

    return Job(step, loop, [words, head], calls=100)


STEPS = {
    "ppo": ppo,
    "sac": sac,
    "acting": acting,
    "pinn": partial(pinn, torch.float32),
    "pinn-64": partial(pinn, torch.float64),
    "wgan-gp": wgan_gp,
    "gpt": gpt,
    "recommender": recommender,
    "cnn-ema": cnn_ema,
}
_OTHERS = {"tiny": tiny, "mixup": mixup, "ragged": ragged, "ragged-thrice": partial(ragged, 3)}


def make_job(name: str) -> Job:
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return (STEPS | _OTHERS)[name]()
