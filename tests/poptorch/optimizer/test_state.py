"""An optimizer's `state_dict()`, and what executors say about the optimizers that they read."""

import copy
import gc
import io
import logging
import weakref

import pytest
import torch
from reference import options_for
from regressor import Regressor, assert_equal, batch
from small_models import WithLoss

import poptorch
from poptorch import optim

OPTIMIZERS = {
    "descent": lambda p: optim.SGD(p, 0.1, weight_decay=0.1, loss_scaling=3.0),
    "separate": lambda p: optim.SGD(p, 0.1, 0.9, 0.1, 0.01, loss_scaling=8.0),
    "combined": lambda p: optim.SGD(
        p, 0.1, 0.9, 0, 0.1, use_combined_accum=True, velocity_scaling=4
    ),
    "adamw": lambda p: optim.AdamW(
        p, 0.01, (0.8, 0.999), second_order_momentum_accum_type=torch.half, eps=1e-3
    ),
    "lamb": lambda p: optim.LAMB(p, 0.01, max_weight_norm=0.5),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
}


def trainer(make=OPTIMIZERS["adamw"], model=None, options=None):
    model = model or Regressor()
    optimizer = make(model.parameters())
    return poptorch.trainingModel(model, options, optimizer), optimizer


def through_a_file(item):
    file = io.BytesIO()
    torch.save(item, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resuming(name, load_first):
    def start():
        model = Regressor(dropout=0.3, norm=True)
        optimizer = OPTIMIZERS[name](model.parameters())
        return model, optimizer, options_for(2, 2).randomSeed(5)

    model, optimizer, options = start()
    unbroken, data = poptorch.trainingModel(model, options, optimizer), batch(16)
    unbroken(*data)
    optimizer.param_groups[0]["lr"] *= 0.7
    unbroken.setOptimizer(optimizer)
    saved = through_a_file((model.state_dict(), optimizer.state_dict(), unbroken.rng_state))

    twin, fresh, options = start()
    if load_first:
        fresh.load_state_dict(saved[1])
    resumed = poptorch.trainingModel(twin, options, fresh)
    resumed.compile(*data)
    if not load_first:
        fresh.load_state_dict(saved[1])
    resumed.load_state_dict(saved[0])
    resumed.rng_state = saved[2]
    assert_equal(resumed(*data), unbroken(*data))
    assert_equal(twin.state_dict(), model.state_dict())
    for part in ("ipu_state", "ipu_param"):
        assert_equal(fresh.state_dict()[part], optimizer.state_dict()[part])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_is_exact_for_every_rule(name, caplog):
    check_resuming(name, load_first=len(name) % 2)
    assert not caplog.records


def test_resuming_is_exact_on_each_backend(backend):
    check_resuming("adamw", load_first=True)


def test_the_state_is_torchs_under_poparts_names():
    executor, optimizer = trainer(lambda p: optim.Adam(p, 0.01, loss_scaling=4.0))
    eager, data = copy.deepcopy(executor.model), batch()
    assert optimizer.state_dict()["ipu_state"] is None
    executor(*data)
    state = optimizer.state_dict()
    executor(*data)
    oracle = torch.optim.Adam(eager.parameters(), 0.01)
    eager(*data)[1].backward()
    oracle.step()
    names = {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}
    expected = {
        f"{prefix}___{name}": oracle.state[weight][key]
        for name, weight in eager.named_parameters()
        for prefix, key in names.items()
    }
    torch.testing.assert_close(state["ipu_state"], expected)
    settings = {key: float(x) for key, x in state["ipu_param"].items() if "body" not in key}
    assert settings == pytest.approx(
        {"lossScaling_FLOAT": 4}
        | {f"learningRate___specific___head.{name}": 0.01 for name in ("weight", "bias")}
        | {f"adamGradientScaling___specific___head.{name}": 0.25 for name in ("weight", "bias")}
    )


def renamed(state):
    parts = ("ipu_state", "ipu_param")
    return state | {p: {k.replace("head", "top"): v for k, v in state[p].items()} for p in parts}


@pytest.mark.parametrize(
    ("width", "edit", "text"),
    [
        (5, dict, "has the shape"),
        (4, renamed, "no parameter top"),
        (4, lambda state: state | {"ipu_state": {}}, "none of this optimizer's moments"),
    ],
)
def test_a_state_for_another_model_is_refused_until_it_is_replaced(width, edit, text):
    other, its_optimizer = trainer(model=Regressor(width))
    other(*batch())
    executor, optimizer = trainer()
    executor(*batch())
    own, weights = optimizer.state_dict(), copy.deepcopy(executor.state_dict())
    optimizer.load_state_dict(edit(its_optimizer.state_dict()))
    for _ in range(2):
        with pytest.raises(poptorch.Error, match=f"for another model.*{text}"):
            executor(*batch())
    assert_equal(executor.state_dict(), weights)
    fresh = OPTIMIZERS["adamw"](executor.parameters())
    executor.setOptimizer(fresh)
    assert_equal(fresh.state_dict()["ipu_state"], own["ipu_state"])


def test_a_missing_moment_keeps_its_value(caplog):
    executor, optimizer = trainer()
    executor(*batch())
    old = optimizer.state_dict()
    executor(*batch())
    del old["ipu_state"]["Step___head.bias"]
    optimizer.load_state_dict(old)
    executor(*batch())
    state = optimizer.state_dict()["ipu_state"]
    assert (state["Step___head.bias"], state["Step___head.weight"]) == (3, 2)
    assert "keep their values: Step___head.bias." in caplog.text


@pytest.mark.parametrize("name", ["descent", "separate", "adamw"])
def test_loaded_settings_are_used_until_set_optimizer(name, caplog):
    original, its_optimizer = trainer(OPTIMIZERS[name])
    data = batch()
    original(*data)
    its_optimizer.param_groups[0]["lr"] = 0.5
    resumed, optimizer = trainer(OPTIMIZERS[name], copy.deepcopy(original.model))
    optimizer.load_state_dict(its_optimizer.state_dict())
    for _ in range(2):
        resumed(*data), original(*data)
        torch.testing.assert_close(resumed.state_dict(), original.state_dict())
        resumed.setOptimizer(optimizer), original.setOptimizer(its_optimizer)
    assert "differ from the optimizer's param_groups" in caplog.text


def test_loading_restores_the_loss_scale():
    executor, optimizer = trainer(OPTIMIZERS["separate"])
    executor(*batch())
    fresh = optim.SGD(executor.parameters(), 0.1, 0.9)
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.loss_scaling == 8


def detached(executor, optimizer):
    executor.detachFromDevice()
    return executor


def destroyed(executor, optimizer):
    executor.destroy()
    return executor


def wrapped_again(executor, optimizer):
    executor.destroy()
    return poptorch.trainingModel(executor, optimizer=optimizer)


@pytest.mark.parametrize(
    ("kind", "pause"),
    [(torch.optim.Adam, detached), (torch.optim.Adam, destroyed), (optim.Adam, wrapped_again)],
)
def test_moments_outlast_a_pause(kind, pause):
    executor, optimizer = trainer(kind)
    unbroken, _ = trainer(kind, copy.deepcopy(executor.model))
    first, second = batch(), batch()
    executor(*first), unbroken(*first)
    executor = pause(executor, optimizer)
    executor(*second), unbroken(*second)
    assert_equal(executor.state_dict(), unbroken.state_dict())


def test_moments_outlast_a_dropped_executor():
    executor, optimizer = trainer()
    executor(*batch())
    model, session = executor.model, weakref.ref(executor._executable.session)
    del executor
    gc.collect()
    assert session() is None and model.head.bias is optimizer.param_groups[0]["params"][-1]
    assert optimizer.state_dict()["ipu_state"]["Step___head.bias"] == 1


def test_a_shallow_copy_does_not_wind_the_moments_back():
    executor, optimizer = trainer()
    executor(*batch())
    twin = copy.copy(optimizer)
    executor(*batch())
    executor.setOptimizer(twin)
    assert twin.state_dict()["ipu_state"]["Step___head.bias"] == 2


def test_a_constant_can_change_but_the_rule_cannot():
    executor, optimizer = trainer(lambda p: optim.SGD(p, 0.0))
    executor(*batch())
    before = executor.head.bias.clone()
    optimizer.param_groups[0].update(lr=1e-6, weight_decay=5e5)
    executor.setOptimizer(optimizer)
    executor(*batch())
    torch.testing.assert_close(executor.head.bias, before / 2)
    for other in (optim.SGD(executor.parameters(), 0.1, 0.9), optim.Adam(executor.parameters())):
        with pytest.raises(poptorch.Error, match="not a valid replacement"):
            executor.setOptimizer(other)


def test_ignored_things_are_named_once(caplog):
    class Mine(optim.SGD):
        pass

    executor, optimizer = trainer(lambda p: Mine(p, 0.1))
    optimizer.lr = optimizer.param_groups[0]["rate"] = optimizer.defaults["speed"] = 1
    executor.setOptimizer(optimizer), executor.setOptimizer(optimizer)
    assert caplog.messages == [
        "Poptorch does not run Python optimizer code directly, so Mine acts as SGD.",
        "Ignoring unexpected optimizer attribute in SGD optimizer: ['lr']",
        "Ignoring unexpected default group variable in SGD optimizer: ['speed']",
        "Ignoring unexpected group 0 attribute in SGD optimizer: ['rate']",
    ]


def test_a_schedulers_names_are_reported_when_no_scheduler_set_them(caplog):
    executor, optimizer = trainer(lambda p: optim.SGD(p, 0.1))
    optimizer.step = optimizer.param_groups[0]["initial_lr"] = 3
    executor.setOptimizer(optimizer)
    assert [message.rpartition(": ")[2] for message in caplog.messages[1:]] == [
        "['step']",
        "['initial_lr']",
    ]


def test_moments_from_the_host_are_not_dropped_in_silence(caplog):
    model = Regressor()
    optimizer = torch.optim.Adam(model.parameters())
    model(*batch())[1].backward()
    optimizer.step()
    poptorch.trainingModel(model, optimizer=optimizer)
    assert "moments from step() on the host" in caplog.text


def test_nor_are_those_that_are_loaded_after_wrapping(caplog):
    executor, optimizer = trainer(torch.optim.Adam)
    eager = Regressor()
    earlier = torch.optim.Adam(eager.parameters())
    eager(*batch())[1].backward()
    earlier.step()
    optimizer.load_state_dict(earlier.state_dict())
    executor(*batch())
    assert "moments from step() on the host" in caplog.text


@pytest.mark.filterwarnings("error")
def test_a_scheduler_knows_that_updates_have_been_made():
    executor, optimizer = trainer()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    executor(*batch())
    scheduler.step()
    executor.setOptimizer(optimizer)
    assert optimizer.state_dict()["ipu_param"]["learningRate___specific___head.bias"] == 0.005


def test_values_are_logged_when_they_change(caplog):
    caplog.set_level(logging.DEBUG, "abele")
    executor, optimizer = trainer(lambda p: torch.optim.Adam(p, 0.5, eps=0.25))
    executor(*batch())
    executor.setOptimizer(optimizer)
    optimizer.param_groups[0]["lr"] = 2
    executor.setOptimizer(optimizer)
    lines = [line.partition(", accumType")[0] for line in caplog.messages if "group 0" in line]
    assert lines == [
        "Updating group 0 optimizer with ADAM, beta1=0.9 (const), beta2=0.999 (const), eps=0.25, "
        f"learningRate={rate}, weightDecay=0 (const)"
        for rate in (0.5, 2)
    ]


def test_a_dropped_trainer_frees_its_optimizer_without_a_garbage_collection():
    model = WithLoss(torch.nn.Linear(2, 2))
    optimizer = poptorch.optim.AdamW(model.parameters())
    gc.disable()
    try:
        poptorch.trainingModel(model, optimizer=optimizer)(torch.ones(2))
        assert optimizer.state_dict()["ipu_state"]
        watched = weakref.ref(optimizer)
        del optimizer
        assert watched() is None
    finally:
        gc.enable()


def test_the_other_names_for_the_state():
    first, second = (WithLoss(torch.nn.Linear(2, 2)) for _ in range(2))
    used, fresh = (poptorch.optim.Adam(model.parameters()) for model in (first, second))
    executor = poptorch.trainingModel(first, optimizer=used)
    executor(torch.ones(1, 2))
    assert used.has_state() and not fresh.has_state()
    fresh.set_state_dict(used.get_state_dict())
    assert fresh.has_state()
    torch.testing.assert_close(fresh.state_dict()["ipu_state"], used.state_dict()["ipu_state"])
