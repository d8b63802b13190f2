import base64
import copy
import json
import zipfile

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common import envs

import abele

pytestmark = pytest.mark.long

OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100}
CASES = {
    "PPO": (PPO, "CartPole-v1", {"n_steps": 16, "batch_size": 8, "n_epochs": 3}),
    "SAC": (SAC, "Pendulum-v1", OFF_POLICY),
    "DQN": (DQN, "CartPole-v1", OFF_POLICY | {"train_freq": 1, "target_update_interval": 10}),
    "TD3": (TD3, "Pendulum-v1", OFF_POLICY),
    "A2C": (A2C, "CartPole-v1", {"n_steps": 4}),
}


def made(name, kind=None, **options):
    usual, task, settings = CASES[name]
    settings = settings | {"learning_rate": lambda left: 1e-3 * (1 + left)} | options
    return (kind or usual)(
        "MlpPolicy", task, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **settings
    )


def assert_alike(eager, ours):
    torch.testing.assert_close(
        *(model.policy.state_dict() for model in (ours, eager)), rtol=1e-3, atol=2e-5
    )
    logs = dict(eager.logger.name_to_value)
    assert "train/n_updates" in logs
    assert dict(ours.logger.name_to_value) == pytest.approx(logs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(ours._last_obs, eager._last_obs, rtol=1e-7, atol=1e-4)


def learn_both(name, steps=48, **options):
    eager = made(name, **options).learn(steps)
    state = torch.get_rng_state()
    ours = abele.compile(made(name, **options), strict=True).learn(steps)
    assert torch.equal(torch.get_rng_state(), state)
    assert_alike(eager, ours)
    return abele.explain(ours)


@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_learning_is_eagers(name, backend):
    steps = learn_both(name)
    for step in steps["train"], steps["policy.forward" if name == "PPO" else "policy._predict"]:
        assert step.compiled_calls >= 10 and step.eager_calls <= 6, steps


@pytest.mark.parametrize("name", ["TD3", "A2C"])
def test_other_algorithms(name):
    steps = learn_both(name)
    assert steps["train"].compiled_calls > steps["train"].eager_calls, steps


def test_ppo_stops_early_where_eager_does(capsys):
    options = {"target_kl": 2e-3, "learning_rate": 0.01, "n_epochs": 6, "verbose": 1}
    steps = learn_both("PPO", 96, **options)
    stops = [line for line in capsys.readouterr().out.splitlines() if "Early stopping" in line]
    assert stops and stops[: len(stops) // 2] == stops[len(stops) // 2 :]
    assert steps["train"].compiled_calls > steps["train"].eager_calls, steps


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_saved_model_holds_nothing_of_abele(name):
    model = abele.compile(made(name), strict=True).learn(32)
    model.save("model.zip")
    made(name).learn(32).save("eager.zip")
    ours, eager = (json.loads(zipfile.ZipFile(x).read("data")) for x in ("model.zip", "eager.zip"))
    assert ours.keys() == eager.keys()
    pickles = [x[":serialized:"] for x in ours.values() if type(x) is dict and ":serialized:" in x]
    assert not any(b"abele." in base64.b64decode(x) for x in pickles)
    loaded = type(model).load("model.zip")
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())


def test_a_loaded_model_goes_on_as_eager_would():
    made("DQN").learn(16).save("model.zip")
    eager, ours = (
        c(DQN.load("model.zip", env=made("DQN").get_env(), device="cpu")).learn(32)
        for c in (lambda x: x, abele.compile(strict=True))
    )
    assert_alike(eager, ours)
    assert abele.explain(ours)["train"].compiled_calls >= 20


def test_a_train_of_your_own_is_kept_and_reported():
    class Counting(DQN):
        updates = 0

        def train(self, *args, **kwargs):
            self.updates += 1
            super().train(*args, **kwargs)

    with pytest.raises(abele.CaptureError, match=r"Counting\.train cannot be compiled"):
        abele.compile(made("DQN", Counting), strict=True)
    with pytest.warns(abele.EagerWarning, match=r"Counting\.train runs eagerly"):
        model = abele.compile(made("DQN", Counting))
    assert model.learn(16).updates == 8

    model, calls = made("DQN"), []
    model.train = lambda **options: calls.append(options)
    with pytest.warns(abele.EagerWarning, match="has been replaced"):
        abele.compile(model).learn(16)
    assert len(calls) == 8


def test_compiling_twice_changes_nothing():
    model = abele.compile(made("DQN"), strict=True).learn(16)
    assert abele.explain(abele.compile(model))["train"].compiled_calls > 0


def test_a_copy_of_the_policy_acts_with_its_own_weights():
    policy = abele.compile(made("PPO"), strict=True).learn(16).policy
    x = torch.ones(1, 4)
    with torch.no_grad():
        policy(x)  # The distribution that it holds has no history now, so it can be copied.
        twin = copy.deepcopy(policy)
        twin.value_net.bias += 1
        for _ in range(4):
            torch.testing.assert_close(twin(x)[1], policy(x)[1] + 1)


@pytest.mark.parametrize(
    ("policy", "task"),
    [
        ("CnnPolicy", lambda: envs.FakeImageEnv(screen_height=36, screen_width=36)),
        ("MultiInputPolicy", lambda: envs.SimpleMultiObsEnv(random_start=False)),
        ("MlpPolicy", lambda: envs.IdentityEnvMultiDiscrete(3)),
    ],
    ids=["images", "dict", "multi_discrete"],
)
def test_other_spaces(policy, task):
    def learned(c):
        np.random.seed(0)
        (env := task()).observation_space.seed(0)
        return c(A2C(policy, env, n_steps=4, seed=0, device="cpu")).learn(20)

    eager, ours = learned(lambda x: x), learned(abele.compile(strict=True))
    assert_alike(eager, ours)
    assert all(step.compiled_calls >= 3 for step in abele.explain(ours).values())
