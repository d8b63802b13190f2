import numpy as np
import pytest

import popart
from abele import devices

ON_DEMAND = popart.DeviceConnectionType.OnDemand


@pytest.fixture
def manager(monkeypatch, tmp_path):
    monkeypatch.setenv("ABELE_DEVICES", "4")
    monkeypatch.setenv("ABELE_POOL_DIR", str(tmp_path / "pool"))
    return popart.DeviceManager()


def test_a_device_occupies_its_members_until_it_is_dropped(manager):
    with devices.acquire(1):
        pair = manager.acquireAvailableDevice(2)
        assert (pair.id, pair.driverIds) == (5, [2, 3])
        assert manager.tryAcquireDeviceById(3) is None
        with pytest.raises(popart.popart_exception, match="Failed to acquire device with 2 IPUs"):
            manager.acquireAvailableDevice(2)
    del pair
    with manager.acquireAvailableDevice(4) as whole:
        assert whole.isAttached
    assert not any(devices.holders())


def test_devices_are_listed_by_size(manager):
    assert [len(manager.enumerateDevices(numIpus=n)) for n in (1, 2, 3, 4, 8)] == [4, 2, 0, 1, 0]
    with pytest.raises(popart.poplar_exception, match="No such device set id: '7'"):
        manager.acquireDeviceById(7)


def test_a_session_attaches_an_on_demand_device(manager, linear):
    device = manager.acquireAvailableDevice(4, connectionType=ON_DEMAND)
    session = popart.InferenceSession(
        linear()[0].getModelProto(), popart.DataFlow(1, ["MatMul:0"]), device
    )
    with devices.acquire(1), pytest.raises(popart.popart_exception, match="Failed to attach"):
        session.prepareDevice()
    session.prepareDevice()
    with device:
        assert all(devices.holders())


def test_a_run_takes_a_detached_device_again(manager, linear):
    device = manager.acquireAvailableDevice(4)
    session = popart.InferenceSession(
        linear()[0].getModelProto(), popart.DataFlow(1, ["MatMul:0"]), device
    )
    session.prepareDevice()
    stepio = popart.PyStepIO({"x": np.zeros(6, np.float32)}, session.initAnchorArrays())
    session.run(stepio)
    device.detach()
    with devices.acquire(1), pytest.raises(popart.popart_exception, match="Failed to attach"):
        session.run(stepio)
    with device:
        session.run(stepio)
        assert device.isAttached


def test_an_offline_device_compiles_but_does_not_run(manager, linear):
    device = manager.createOfflineIPUDevice({"numIPUs": "2"})
    session = popart.InferenceSession(
        linear()[0].getModelProto(), popart.DataFlow(1, ["MatMul:0"]), device
    )
    session.prepareDevice()
    stepio = popart.PyStepIO({"x": np.zeros(6, np.float32)}, session.initAnchorArrays())
    with pytest.raises(popart.popart_exception, match="not configured for execution"):
        session.run(stepio)
