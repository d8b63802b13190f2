import copy
import pickle

import pytest
import torch

from poptorch import optim

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "LAMB"]


def weights():
    return [torch.nn.Parameter(torch.linspace(-1, 2, 6))]


def descend(optimizer, steps=4):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("name", NAMES[:4])
def test_on_the_host_an_optimizer_is_its_torch_twin(name):
    ours, theirs = (getattr(module, name) for module in (optim, torch.optim))
    assert ours.__bases__ == (optim.Optimizer, theirs)
    actual, expected = (descend(kind(weights(), 0.1, weight_decay=0.2)) for kind in (ours, theirs))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("largest", [0.5, 100.0])
def test_lamb_on_the_host_follows_the_formula(corrected, largest):
    w, m, v = weights()[0].detach(), 0, 0
    for t in range(1, 5):
        m, v = 0.9 * m + 0.1 * w.cos(), 0.999 * v + 0.001 * w.cos() ** 2
        c1, c2 = (1 - 0.9**t, 1 - 0.999**t) if corrected else (1, 1)
        u = m / c1 / ((v / c2).sqrt() + 1e-8) + 0.01 * w
        w = w - 0.1 * u * min(w.norm(), largest) / u.norm()
    lamb = optim.LAMB(weights(), 0.1, bias_correction=corrected, max_weight_norm=largest)
    torch.testing.assert_close(descend(lamb), w)


def test_given_arguments_are_variable_and_omitted_ones_constant():
    attrs = optim.Adam(weights(), eps=1e-8).variable_attrs
    assert not attrs.isConstant("eps") and attrs.isConstant("loss_scaling")
    attrs.markAsConstant("eps")
    attrs.markAsVariable("loss_scaling")
    assert attrs.isConstant("eps") and not attrs.isConstant("loss_scaling")
    with pytest.raises(AssertionError, match="Unknown attribute momentum"):
        attrs.markAsVariable("momentum")


def test_velocity_scaling_needs_combined_accumulation(caplog):
    combined = optim.SGD(weights(), 0.1, velocity_scaling=8.0, use_combined_accum=True)
    combined.add_param_group({"params": weights()})
    assert [group["velocity_scaling"] for group in combined.param_groups] == [8, 8]
    assert not caplog.text
    assert "velocity_scaling" not in optim.SGD(weights(), 0.1, velocity_scaling=8.0).defaults
    assert "velocity_scaling is ignored" in caplog.text


def test_accumulators_are_half_or_float():
    with pytest.raises(AssertionError, match="accum_type must be"):
        optim.LAMB(weights(), accum_type=torch.float64)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_extras_and_the_devices_state(name, duplicate):
    optimizer = getattr(optim, name)(weights(), 0.1, loss_scaling=4.0, accum_type=torch.half)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    moment = torch.ones(2)
    optimizer._device_state = lambda: ({"Accl1___w": moment}, {})
    twin = duplicate(optimizer)
    moment += 1
    assert (twin.loss_scaling, twin.accum_type, twin._device_state) == (4, torch.half, None)
    assert not twin.variable_attrs.isConstant("loss_scaling")
    assert twin.state_dict()["ipu_state"]["Accl1___w"].tolist() == [1, 1]


def test_loaded_state_is_echoed_until_a_device_takes_it():
    saved = optim.Adam(weights(), 0.25).state_dict()
    assert saved["ipu_state"] is saved["ipu_param"] is None
    optimizer = optim.Adam(weights())
    optimizer.load_state_dict(saved | {"ipu_state": {"Step___w": torch.tensor(3.0)}})
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert optimizer.state_dict()["ipu_state"] == {"Step___w": 3}
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(torch.optim.Adam(weights()).state_dict())
