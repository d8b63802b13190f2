import numpy as np
import pytest

import popart
from abele.runtime import portable

Y, LOSS = "MatMul:0", "ReduceSumSquare:0"


@pytest.fixture
def session(linear, monkeypatch, capsys):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    popart.getLogger("session").setLevel("INFO")

    def make(batches=1, options=None):
        device = popart.DeviceManager().acquireAvailableDevice()
        model, flow = linear()[0].getModelProto(), popart.DataFlow(batches, [Y])
        return popart.TrainingSession(model, flow, LOSS, popart.SGD(), device, userOptions=options)

    yield make
    popart.getLogger("session").setLevel("WARN")


def result(session, x):
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": x}, anchors))
    return anchors[Y]


def test_a_saved_executable_brings_its_code_and_weights(session, normal, tmp_path, capsys):
    first, second, x = session(), session(), normal(2, 3)
    result(first, x)
    first.saveExecutable(tmp_path / "new" / "model")
    capsys.readouterr()
    second.loadExecutable(tmp_path / "new" / "model")
    first.weightsToHost()
    np.testing.assert_allclose(result(second, x), result(first, x), atol=1e-6)
    assert "Starting compilation" not in capsys.readouterr().err
    assert "Backend: native" in second.getSummaryReport()
    with pytest.raises(popart.popart_exception, match="compiled for another model"):
        session(batches=2).loadExecutable(tmp_path / "new" / "model")


def test_the_engine_cache_hits_and_survives_damage(session, tmp_path, capsys):
    options = popart.SessionOptions(enableEngineCaching=True, cachePath=str(tmp_path))

    def hits():
        session(options=options).prepareDevice()
        return "Loading serialized" in capsys.readouterr().err

    assert [hits(), hits()] == [False, True]
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [hits(), hits()] == [False, True]


def test_the_log_claims_no_native_code_that_was_not_built(session, capsys, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    session().prepareDevice()
    assert "No native code has been built" in capsys.readouterr().err


def test_a_trainer_saved_with_other_update_operators_loads(session, normal, tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    first, second, x = session(), session(), normal(2, 3)
    result(first, x)
    with monkeypatch.context() as older:
        older.setattr(portable, "program_metadata", lambda _: {"program": "0" * 64})
        first.saveExecutable(tmp_path / "model")
    second.loadExecutable(tmp_path / "model")
    first.weightsToHost()
    np.testing.assert_array_equal(result(second, x), result(first, x))
