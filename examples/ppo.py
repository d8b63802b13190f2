"""Balance CartPole with PPO, until the mean return of 100 episodes in a row reaches 475.

    pip install gymnasium
    python examples/ppo.py

Choosing actions and updating the networks are compiled. The environments stay in Python. Rounding
sends the two runs down different paths, so they may need different numbers of steps.
"""

import sys
from collections import deque
from statistics import fmean

import gymnasium as gym
import torch
from against_eager import Decorator, compare, make_parser, positive
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F

ENVIRONMENTS, HORIZON, EPOCHS, BATCH = 16, 32, 10, 256
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.8, 0.2
EPISODES, GOAL = 100, 475


def network(outputs: int) -> nn.Module:
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def train(decorate: Decorator, most_steps: int) -> bool:
    actor, critic = network(2), network(1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-3, eps=1e-5)

    @decorate
    @torch.no_grad()
    def act(states: Tensor) -> tuple[Tensor, Tensor]:
        policy = Categorical(logits=actor(states))
        actions = policy.sample()
        return actions, policy.log_prob(actions)

    @decorate
    def update(states: Tensor, actions: Tensor, old: Tensor, gains: Tensor, goals: Tensor) -> None:
        ratio = (Categorical(logits=actor(states)).log_prob(actions) - old).exp()
        gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        objective = torch.min(ratio * gains, ratio.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
        optimizer.zero_grad()
        (0.5 * F.mse_loss(critic(states)[:, 0], goals) - objective).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    envs = gym.make_vec("CartPole-v1", ENVIRONMENTS)
    state = torch.tensor(envs.reset(seed=torch.initial_seed())[0])
    # The step after an episode's end only resets its environment, so nothing is learnt from it.
    ended, scores = torch.zeros(ENVIRONMENTS, dtype=torch.bool), torch.zeros(ENVIRONMENTS)
    returns: deque[float] = deque([0.0] * EPISODES, EPISODES)
    steps = 0
    while fmean(returns) < GOAL and steps < most_steps:
        rollout = []
        for _ in range(HORIZON):
            action, log_prob = act(state)
            after, reward, fell, timed_out = map(torch.tensor, envs.step(action.numpy())[:4])
            rollout.append((state, action, log_prob, reward, fell, ~ended))
            state, ended, scores = after, fell | timed_out, scores + reward
            returns.extend(scores[ended].tolist())
            scores[ended] = 0
        steps += HORIZON * ENVIRONMENTS

        states, actions, old, rewards, fell, real = map(torch.stack, zip(*rollout, strict=True))
        with torch.no_grad():
            values = critic(torch.cat([states, state[None]]))[..., 0]
        gains = (rewards + DISCOUNT * values[1:] * ~fell - values[:-1]) * real
        for t in reversed(range(HORIZON - 1)):
            gains[t] += DISCOUNT * TRACE_DECAY * gains[t + 1] * real[t]
        columns = [column[real] for column in (states, actions, old, gains, gains + values[:-1])]
        for _ in range(EPOCHS):  # Batches of one size need only one program.
            rows = torch.randperm(len(columns[0]))[:BATCH]
            update(*(column[rows] for column in columns))
    envs.close()
    solved = fmean(returns) >= GOAL
    outcome = "Solved" if solved else "Not solved"
    print(f"  {outcome} after {steps} steps: mean return {fmean(returns):.0f}")
    return solved


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--most-steps", type=positive, default=500_000, help="when to give up")
    arguments = parser.parse_args()
    if not compare(lambda decorate: train(decorate, arguments.most_steps), arguments):
        sys.exit("CartPole was not solved. Raise --most-steps, or try another --seed.")


if __name__ == "__main__":
    main()
