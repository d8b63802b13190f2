"""The returns that stable-baselines3 reaches with `abele.compile`, beside eager's, by seed.

Rounding sends two runs from one seed down different paths, so compare them over all the seeds.
"""

import argparse
import statistics
from copy import deepcopy
from typing import Any, NamedTuple

import stable_baselines3
import torch
from arena import print_table
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import abele

EPISODES = 10


class Task(NamedTuple):
    environment: str
    steps: int
    options: dict[str, Any]


SMALL = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = {
    "PPO": Task("CartPole-v1", 8192, {"n_steps": 512, "learning_rate": 1e-3}),
    "SAC": Task("Pendulum-v1", 3500, SMALL | {"learning_rate": 3e-3, "gamma": 0.96, "tau": 0.02}),
    "DQN": Task(
        "CartPole-v1",
        10_240,
        SMALL
        | {"learning_rate": 2e-3, "train_freq": 256, "gradient_steps": 128}
        | {"target_update_interval": 256, "exploration_fraction": 0.3},
    ),
}


def built(name: str, seed: int) -> Any:
    task, algorithm = TASKS[name], getattr(stable_baselines3, name)
    options = deepcopy(task.options)  # An algorithm adds to its `policy_kwargs`.
    return algorithm("MlpPolicy", task.environment, seed=seed, device="cpu", **options)


def mean_return(name: str, model: Any) -> float:
    environment = make_vec_env(TASKS[name].environment, EPISODES, seed=1000)
    return float(evaluate_policy(model, environment, EPISODES)[0])


def measure(name: str, seeds: int) -> list[list[str]]:
    task = TASKS[name]
    returns: dict[str, list[float]] = {"Untrained": [], "Eager": [], "Abele": []}
    for seed in range(seeds):
        returns["Untrained"].append(mean_return(name, built(name, seed)))
        returns["Eager"].append(mean_return(name, built(name, seed).learn(task.steps)))
        ours = abele.compile(built(name, seed), strict=True).learn(task.steps)
        returns["Abele"].append(mean_return(name, ours))
        print(name, seed, *(f"{way} {x[-1]:.0f}" for way, x in returns.items()), flush=True)
    return [
        [name, way, f"{statistics.mean(x):.0f}", *(f"{each:.0f}" for each in x)]
        for way, x in returns.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TASKS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(TASKS):
        parser.error(f"no such algorithm: {', '.join(sorted(unknown))}")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    torch.set_num_threads(1)
    rows = [["Algorithm", "Run", "Mean", *(f"Seed {seed}" for seed in range(options.seeds))]]
    for name in options.names or TASKS:
        rows += measure(name, options.seeds)
    print_table(f"The return of the greedy policy, as a mean of {EPISODES} episodes", rows)


if __name__ == "__main__":
    main()
