"""What programs written for the release `796bd29` import, and what they stored with it.

That release wrote the fixtures, and they are never made again. Each export was saved part of the
way through a run, and `continuations.pt` has the batch and the losses with which it went on.
"""

import pkgutil
from pathlib import Path

import pytest
import torch

import popart
import poptorch
from abele.runtime.portable import program_digest
from abele.runtime.session import Session

FIXTURES = Path(__file__).parent / "fixtures"
CONTINUATIONS = torch.load(FIXTURES / "continuations.pt")
NAMES = [line.split() for line in (FIXTURES / "names.txt").read_text().splitlines()]


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line[0])
def test_public_names_are_where_they_were(line):
    path, *names = line
    owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
    assert [name for name in names if not hasattr(owner, name)] == []


def test_popart_has_its_modules_as_attributes():
    assert popart.builder.Builder is popart.Builder
    assert popart.session.TrainingSession is popart.TrainingSession


@pytest.mark.parametrize("name", CONTINUATIONS)
def test_an_export_goes_on_as_it_did(name):
    trainer = poptorch.load(str(FIXTURES / f"{name}.poptorch"))
    losses = [trainer(*CONTINUATIONS[name]["batch"])[1].sum().item() for _ in range(3)]
    assert losses == pytest.approx(CONTINUATIONS[name]["losses"], rel=1e-5)


@pytest.mark.parametrize("name", CONTINUATIONS)
def test_an_export_is_not_taken_for_a_changed_model(name, caplog):
    poptorch.load(str(FIXTURES / f"{name}.poptorch"))
    assert "does not compile to the program" not in caplog.text


def test_pickled_objects_open():
    saved = torch.load(FIXTURES / "objects.pt", weights_only=False)
    module, executor = saved.pop("module"), saved.pop("executor")
    assert "BeginBlock(user_id=1, ipu_id=1)" in poptorch.module_repr(module)
    assert isinstance(module.multi, poptorch.MultiConv)
    x = torch.randn(4, 3)
    torch.testing.assert_close(executor(x), executor.model(x))
    assert {name: f"popart.{type(item).__name__}" for name, item in saved.items()} == {
        name: name for name in saved
    }
    assert isinstance(saved["popart.Adam"], popart.Adam)
    assert saved["popart.DataFlow"].batchesPerStep() == 2


class Repeated(torch.nn.Linear):
    def forward(self, x):
        (x,) = poptorch.for_loop(5, super().forward, [x])
        (x,) = poptorch.cond(x.sum() > 0, torch.sin, [x], torch.cos, [x])
        return x, poptorch.identity_loss(x, "sum")


def test_a_program_with_cuts_has_the_digest_that_exports_hold(monkeypatch):
    digests, run = [], Session.run

    def noting(session, *args, **kwargs):
        digests.append(program_digest(session.step))
        return run(session, *args, **kwargs)

    monkeypatch.setattr(Session, "run", noting)
    options = poptorch.Options().deviceIterations(2).randomSeed(1)
    poptorch.inferenceModel(Repeated(8, 8).eval(), options)(torch.randn(12, 8))
    assert digests == ["7448b62d1510bd25efc614b3f8f57084c59b98c29ccf7f44e1ae5c8ab088a3c2"]
