"""Whatever stops a model from becoming native code, `auto` goes on training it."""

import pytest
import torch
from reference import PlainLoop, assert_same_weights, options_for
from regressor import Regressor, batch

import poptorch
from abele.backends import auto, native
from abele.backends.native import toolchain


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(auto, "WORTH_COMPILING", 1e-9)
    monkeypatch.setattr(auto, "WORTH_WAITING", 1e-9)
    monkeypatch.setattr(auto, "_warned", set())


def train():
    model, data = Regressor(), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain = PlainLoop(model, optimizer, 4)
    poptorch.trainingModel(model, options_for(4).randomSeed(0), optimizer)(*data)
    plain(*data)
    assert_same_weights(model, plain.model)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("exit 3", "failed with status 3"),
        ("kill -KILL $$", "killed by signal 9"),
        ("sleep 600", "did not finish"),
        ('for last; do :; done; echo junk > "$last"', "could not be loaded"),
    ],
    ids=["fails", "killed", "hangs", "junk"],
)
def test_a_broken_compiler(script, reason, monkeypatch, tmp_path, caplog):
    (compiler := tmp_path / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    if "sleep" in script:
        monkeypatch.setattr(toolchain, "TIME_LIMIT", 0.1)
    train()
    assert [reason in record.getMessage() for record in caplog.records] == [True]
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(poptorch.Error, match=reason):
        train()


def test_no_memory_for_generating_code(monkeypatch, caplog):
    def generate(program):
        raise MemoryError

    monkeypatch.setattr(native, "generate", generate)
    train()
    assert ["MemoryError" in record.getMessage() for record in caplog.records] == [True]
