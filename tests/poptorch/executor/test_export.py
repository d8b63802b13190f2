"""`save`, `compileAndExport`, `load` and `loadExecutable`."""

import collections
import copy
import io
from pathlib import Path

import pytest
import torch
from reference import options_for
from regressor import Counter, Regressor, assert_equal, batch
from torch import nn

import poptorch
from abele.backends import auto
from abele.backends.native import toolchain
from abele.base import container

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my modèls" / "model.poptorch"


def backend_of(executor):
    return executor._executable.session.backend


def check_resuming(kind, path):
    model, data = Regressor(dropout=0.3, norm=True), batch(16)
    optimizer = kind(model.parameters(), 0.01)
    executor = poptorch.trainingModel(model, options_for(2, 1, 2), optimizer)
    executor(*data)
    # Neither of these changes the compiled model, so neither may change the loaded one.
    optimizer.param_groups[0]["lr"] = 5
    model.eval()
    executor.save(path)
    loaded = poptorch.load(path)
    for _ in range(2):
        assert_equal(loaded(*data), executor(*data))
    assert_equal(loaded.state_dict(), model.state_dict())


def test_a_loaded_trainer_goes_on_exactly(path, backend, caplog):
    check_resuming(poptorch.optim.AdamW, path)
    assert ["setOptimizer" in message for message in caplog.messages] == [True]


def test_so_does_one_with_torchs_optimizer(path):
    check_resuming(torch.optim.RMSprop, path)


def test_each_replicas_buffers_are_saved(path):
    options = options_for(replicas=2).broadcastBuffers(False)
    executor, x = poptorch.inferenceModel(Counter(), options), torch.tensor([1.0, 10.0])
    executor(x)
    executor.save(path)
    assert poptorch.load(path)(x).tolist() == [2, 20]


def test_an_offline_export_runs_with_edited_options(tmp_path):
    model, (x, _) = Regressor(), batch()
    poptorch.inferenceModel(model, options_for(2).useOfflineIpuTarget()).compileAndExport(
        tmp_path, x
    )
    loaded = poptorch.load(tmp_path / "model.poptorch", lambda options: options.useIpuId(3))
    assert loaded.isAttachedToDevice() and loaded.options.ipu_id == 3
    torch.testing.assert_close(loaded(x), model(x))
    assert x.numpy().tobytes() not in (tmp_path / "model.poptorch").read_bytes()


@pytest.fixture
def exported(path, monkeypatch, tmp_path):
    """A model exported with its native code, and then no compiler and an empty cache."""
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    model, (x, _) = Regressor(), batch()
    poptorch.inferenceModel(model).compileAndExport(path, x)
    monkeypatch.setenv("CXX", str(tmp_path / "no compiler"))
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "empty"))
    return model, x


def test_a_like_machine_needs_no_compiler(exported, path, tmp_path):
    model, x = exported
    other = Regressor()
    own = poptorch.inferenceModel(other)
    own.loadExecutable(path)
    own.save(tmp_path / "again")
    for executor, weights in (
        (poptorch.load(path), model),
        (poptorch.load(tmp_path / "again"), other),
    ):
        torch.testing.assert_close(executor(x), weights(x))
        assert backend_of(executor) == "native"


def test_an_unlike_machine_does_not_run_the_code(exported, path, monkeypatch):
    model, x = exported
    monkeypatch.setattr(toolchain, "host_fingerprint", lambda: "another processor")
    loaded = poptorch.load(path)
    torch.testing.assert_close(loaded(x), model(x))
    assert backend_of(loaded) == "replay"
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(poptorch.Error, match="compiler"):
        poptorch.load(path)


def test_another_model_does_not_run_the_code(exported, path, caplog):
    other, x = Regressor(width=5), exported[1]
    executor = poptorch.inferenceModel(other)
    executor.loadExecutable(path)
    torch.testing.assert_close(executor(x), other(x))
    assert "does not compile to the program" in caplog.text
    executor.save(path)
    assert "Saving without native code" in caplog.text


def test_a_seeded_run_changes_backend_at_the_same_update(path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    executor, (x, _) = (
        poptorch.inferenceModel(Regressor(), poptorch.Options().randomSeed(1)),
        batch(),
    )
    executor(x)
    monkeypatch.setattr(
        auto, "WORTH_WAITING", 2.5 * executor._executable.session.chooser.replay_seconds
    )
    executor.save(path)
    for each in (executor, poptorch.load(path)):
        assert [(each(x), backend_of(each))[1] for _ in range(3)] == ["replay", "replay", "native"]


class Picks(nn.Module):
    def forward(self, parts, *, gain=1):
        return parts[0]["x"] * gain


def test_load_executable_unpickles_nothing(path):
    arguments = ([{"x": torch.ones(2), 3: (None, "text")}],)
    poptorch.inferenceModel(Picks()).compileAndExport(path, *arguments, gain=2.5)
    file = container.read(path, "poptorch")
    container.write(path, file._replace(sections={"pickle": b"no pickle"}))
    executor = poptorch.inferenceModel(Picks())
    executor.loadExecutable(path)
    assert executor.isCompiled()
    assert executor(*arguments, gain=2.5).tolist() == [2.5, 2.5]
    with pytest.raises(poptorch.Error, match="Value mismatch for gain"):
        executor(*arguments, gain=3.5)


def test_arguments_of_other_types_wait_for_the_first_call(path, caplog):
    parts = [collections.OrderedDict(x=torch.ones(2))]
    poptorch.inferenceModel(Picks()).compileAndExport(path, parts, export_model=False)
    executor = poptorch.inferenceModel(Picks())
    executor.loadExecutable(path)
    assert executor(parts).tolist() == [1, 1]
    assert not caplog.records


def test_what_cannot_be_saved_or_loaded_is_explained(path):
    class Local(Regressor):
        pass

    executor = poptorch.trainingModel(Local())
    executor.compileAndExport(path, *batch(), export_model=False)
    good = path.read_bytes()
    with pytest.raises(poptorch.Error, match=r"cannot be pickled.*export_model=False"):
        executor.save(path)
    assert path.read_bytes() == good
    with pytest.raises(poptorch.Error, match="Shape mismatch"):
        executor.compileAndExport(path, *batch(2), export_model=False)
    pickled = io.BytesIO(poptorch.importPoptorchMetadataFromFile(path))
    assert repr(torch.load(pickled, weights_only=False)["options"]) == repr(executor.options)
    with pytest.raises(AssertionError, match="export_model=False"):
        poptorch.load(path)
    with pytest.raises(poptorch.Error, match=r"by a poptorch\.trainingModel"):
        poptorch.inferenceModel(Regressor()).loadExecutable(path)
    path.write_bytes(good[:-1])
    with pytest.raises(poptorch.Error, match="damaged"):
        poptorch.load(path)
    path.write_bytes(good[:8] + b"\xff" + good[9:])
    with pytest.raises(AssertionError, match="PopTorch version mismatch"):
        poptorch.load(path)


def test_a_file_of_the_first_version_still_opens():
    """It holds a Regressor after three updates by Adam at a rate of 0.01."""
    loaded, data = poptorch.load(FIXTURES / "version-1.poptorch"), batch()
    state, eager = loaded._optimizer.state_dict()["ipu_state"], copy.deepcopy(loaded.model)
    assert state["Step___head.bias"] == 3
    assert loaded.rng_state[0] == 7
    oracle = torch.optim.Adam(eager.parameters(), 0.01)
    names = {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}
    for name, weight in eager.named_parameters():
        oracle.state[weight] = {key: state[f"{prefix}___{name}"] for prefix, key in names.items()}
    eager(*data)[1].backward()
    oracle.step()
    loaded(*data)
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict())
    own = poptorch.trainingModel(Regressor())
    own.loadExecutable(FIXTURES / "version-1.poptorch")
    assert own.isCompiled()
