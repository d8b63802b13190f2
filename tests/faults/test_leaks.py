"""Wrapping, running and letting go leave nothing behind. CYCLES=1000 makes a long run."""

import gc
import os
import sys
from pathlib import Path

import pytest
from reference import options_for
from regressor import Regressor, batch

import poptorch

CYCLES = int(os.environ.get("CYCLES", "10"))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@pytest.fixture(autouse=True)
def only_new_objects():
    """Hide everything older from the garbage collector, which makes it quick."""
    gc.collect()
    gc.freeze()


def holdings():
    while gc.collect():
        pass
    own = Path("/proc/self")
    exact = {
        "descriptors": len(list((own / "fd").iterdir())),
        "threads": len(list((own / "task").iterdir())),
        "libraries": sum(" r-xp " in line for line in (own / "maps").read_text().splitlines()),
    }
    resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return exact, len(gc.get_objects()), resident


def assert_leaks_nothing(cycle):
    for number in range(4):
        cycle(number)
    before = holdings()
    for number in range(CYCLES):
        cycle(number)
    exact, objects, resident = holdings()
    print(
        before[0], exact, "more objects:", objects - before[1], "more bytes:", resident - before[2]
    )
    # A thread left by an earlier test may end meanwhile.
    assert all(exact[kind] <= count for kind, count in before[0].items())
    assert objects - before[1] < CYCLES
    assert resident - before[2] < 16 << 20


def test_poptorch(backend, monkeypatch):
    # With a single device, a lease that was not given back fails the next cycle.
    monkeypatch.setenv("ABELE_DEVICES", "1")
    model, data = Regressor(), batch()

    def cycle(number):
        optimizer = poptorch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        trainer = poptorch.trainingModel(model, options_for(2), optimizer)
        trainer(*data)
        if number % 2:
            trainer.destroy()
        else:
            del trainer
            model.destroy()

    assert_leaks_nothing(cycle)


def test_popart(backend, training, model_for):
    assert_leaks_nothing(lambda _: training(model_for()).run())
