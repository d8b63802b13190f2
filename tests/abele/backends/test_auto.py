"""When `auto` compiles and switches, and what it does without a compiler."""

import io
import sys

import pytest
import torch
from torch import nn
from waiting import eventually

import poptorch
from abele.backends import auto, native
from abele.base import settings
from abele.errors import AbeleError


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(9, 17), nn.Tanh(), nn.Dropout(0.1), nn.Linear(17, 1))

    def forward(self, x):
        return poptorch.identity_loss((self.layers(x) - x[:, :1]).square(), "mean")


def trainer_for(seeded=False):
    torch.manual_seed(0)
    options = poptorch.Options().deviceIterations(4).outputMode(poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(Regression(), options.randomSeed(0) if seeded else options)
    trainer.compile(batch := torch.randn(20, 9))
    return trainer, trainer._executable.session, batch


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.delenv("ABELE_BACKEND")
    monkeypatch.setattr(auto, "_warned", set())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(auto, "WORTH_COMPILING", 1e-9)
    monkeypatch.setattr(auto, "WORTH_WAITING", 2e-3)


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))


def test_a_short_run_never_compiles():
    trainer, session, batch = trainer_for(seeded=True)
    trainer(batch)
    assert session.chooser.build is None


def test_a_long_run_moves_to_native_code_and_is_not_recompiled_for_a_new_rate(impatient):
    trainer, session, batch = trainer_for()
    trainer(batch)
    session.chooser.build.join()
    trainer(batch)
    executable = session.chooser.native
    assert session.backend == "native"
    trainer.setOptimizer(poptorch.optim.SGD(trainer.model.parameters(), lr=0.0))
    before = trainer.model.layers[0].weight.clone()
    trainer(batch)
    assert session.chooser.native is executable
    assert torch.equal(trainer.model.layers[0].weight, before)


def test_a_program_that_was_built_before_is_never_replayed(monkeypatch):
    native.build(native.generate(trainer_for()[1].step.program))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(auto, "WORTH_COMPILING", 1e9)
    monkeypatch.setattr(auto, "_CACHED_WAIT", 60)
    monkeypatch.setattr(auto, "Replay", None)
    trainer, session, batch = trainer_for()
    trainer(batch)
    assert session.backend == "native"


def test_a_seeded_run_switches_at_one_update_whatever_the_cache_holds(impatient, monkeypatch):
    def history():
        trainer, session, batch = trainer_for(seeded=True)
        calls = [(trainer(batch), session.backend) for _ in range(6)]
        return torch.cat([losses for losses, _ in calls]), [backend for _, backend in calls]

    (cold, backends), (warm, again) = history(), history()
    assert (backends[0], backends[-1]) == ("replay", "native")
    assert backends == again
    assert torch.equal(cold, warm)
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    torch.testing.assert_close(cold, history()[0])


def test_without_a_compiler_it_replays_and_says_so_once(impatient, no_compiler, caplog):
    for _ in range(2):
        trainer, session, batch = trainer_for(seeded=True)
        losses = torch.cat([trainer(batch) for _ in range(6)])
        assert session.backend == "replay"
        assert losses[-4:].mean() < losses[:4].mean()
    assert caplog.text.count("slower replay backend") == 1
    assert "absent" in caplog.text


def test_native_without_a_compiler_is_an_error(no_compiler, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(poptorch.Error, match="compiler"):
        trainer_for()


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_sees_progress(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    waits = iter(range(5))
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(auto.Build, "is_alive", lambda _: next(waits, None) is not None)
    build = auto.Build(trainer_for()[1].step.program)
    build.join()
    build.result(progress=True)
    assert ("Compiling the model" in screen.getvalue()) == terminal


def test_dropping_an_executor_stops_its_build(impatient, monkeypatch):
    monkeypatch.setattr(native, "cached", lambda source: None)
    monkeypatch.setattr(native, "build", lambda source, cancel: cancel.wait())
    trainer, session, batch = trainer_for()
    trainer(batch)
    build = session.chooser.build
    del trainer, session
    eventually(lambda: not build.is_alive())
    assert build.cancel.is_set()


@pytest.mark.parametrize(
    ("name", "read"),
    [("ABELE_BACKEND", settings.backend), ("ABELE_DEBUG", lambda: settings.debugging(1))],
)
def test_a_bad_variable_is_named(name, read, monkeypatch):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(AbeleError, match=f"{name} is 'fast'"):
        read()
