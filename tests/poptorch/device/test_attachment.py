import pytest
import torch
from torch import nn

import poptorch
from abele import devices
from poptorch import ConnectionType, Options


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_POOL_DIR", str(tmp_path))
    monkeypatch.setenv("ABELE_DEVICES", "4")


@pytest.fixture
def log(caplog):
    poptorch.setLogLevel("TRACE")
    yield caplog
    poptorch.setLogLevel("WARN")


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1))

    def forward(self, x):
        return poptorch.identity_loss(self.layers(x).square(), "mean")


X = torch.arange(18.0).view(6, 3) / 10


def busy():
    return [device for device, holder in enumerate(devices.holders()) if holder]


def compiled(options):
    executor = poptorch.inferenceModel(nn.ReLU(), options)
    executor.compile(X)
    return executor


@pytest.mark.parametrize("end", ["detachFromDevice", "destroy", "drop"])
def test_an_executor_holds_a_device_per_replica_until_it_lets_go(end):
    executor = compiled(Options().replicationFactor(3).useIpuId(1))
    assert busy() == [1, 2, 3] and executor.isAttachedToDevice()
    if end == "drop":
        del executor
    else:
        getattr(executor, end)()
    assert busy() == []


def test_a_dropped_trainer_does_not_block_the_next():
    for _ in range(3):
        assert poptorch.trainingModel(Regression(), Options().useIpuId(0))(X) > 0


@pytest.mark.parametrize("connection", [ConnectionType.Always, ConnectionType.OnDemand])
def test_a_busy_device_fails_cleanly_and_can_be_tried_again(connection):
    options = Options().useIpuId(0).replicationFactor(2).connectionType(connection)
    executor = poptorch.inferenceModel(nn.ReLU(), options)
    with devices.acquire(1, first_id=1):
        with pytest.raises(poptorch.Error, match=r"Failed to acquire 2 .* holds device 1"):
            executor(X)
        assert busy() == [1] and not executor.isAttachedToDevice()
    assert torch.equal(executor(X), X)


def test_waiting_for_an_own_executor_is_an_error(monkeypatch):
    monkeypatch.setenv("POPTORCH_WAIT_FOR_IPU", "1")
    first = compiled(Options().useIpuId(2))
    with pytest.raises(poptorch.Error, match="never end"):
        compiled(first.options)


def test_detaching_keeps_weights_moments_and_the_random_stream(backend):
    def losses(detach):
        options = Options().randomSeed(1)
        model = Regression()
        trainer = poptorch.trainingModel(model, options, torch.optim.Adam(model.parameters(), 0.1))
        for _ in range(4):
            yield trainer(X).item()
            if detach:
                trainer.detachFromDevice()

    assert list(losses(detach=True)) == list(losses(detach=False))


def test_attaching_or_detaching_twice_is_an_error():
    executor = compiled(Options())
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        executor.detachFromDevice()


@pytest.mark.parametrize(
    ("connection", "events"),
    [
        (ConnectionType.Always, ["Attached", "Finished"]),
        (ConnectionType.OnDemand, ["Finished", "Attached"]),
        (ConnectionType.Never, ["Finished"]),
    ],
)
def test_the_connection_type_decides_when_the_device_is_taken(connection, events, log):
    executor = compiled(Options().connectionType(connection))
    first_words = [message.split()[0] for message in log.messages]
    assert [word for word in first_words if word in ("Attached", "Finished")] == events
    assert executor.isAttachedToDevice() == bool(busy()) == ("Attached" in events)
    assert f"poptorch.Options set connection_type to value {connection.value}" in log.messages
    assert "sleeping" not in log.text


def test_an_offline_model_cannot_run_or_attach():
    executor = compiled(Options().useOfflineIpuTarget())
    for use in (lambda: executor(X), executor.attachToDevice):
        with pytest.raises(AssertionError, match="offline device"):
            use()


@pytest.mark.parametrize("variable", ["POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"])
def test_the_ipu_model_takes_no_device_unless_the_options_overrule_it(variable, monkeypatch):
    monkeypatch.setenv(variable, "0")
    assert poptorch.ipuHardwareIsAvailable(4) and not poptorch.ipuHardwareIsAvailable(5)
    assert poptorch.ipuHardwareVersion() == 2
    monkeypatch.setenv(variable, "1")
    with pytest.raises(AssertionError, match="No IPU hardware available"):
        poptorch.ipuHardwareVersion()
    executors = [compiled(Options().replicationFactor(6))]
    assert torch.equal(executors[0](X), X) and busy() == []
    executors.append(compiled(Options().useIpuModel(False)))
    assert busy() == [0]
    with pytest.raises(poptorch.Error, match="cannot be used with the IPU model"):
        compiled(Options().useOfflineIpuTarget())
