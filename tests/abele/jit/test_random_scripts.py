"""Random scripts mix compiled calls with changes from outside, and equal eager after every event.

SCRIPT_SEEDS=0:5000 runs more of them.
"""

import contextlib
import io
import os

import pytest
import torch
from random_scripts import random_script
from twins import Twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::abele.errors.EagerWarning")


def seeds(usual):
    return range(*map(int, os.environ.get("SCRIPT_SEEDS", usual).split(":")))


def play(script):
    spaces = {}

    def build(world):
        spaces[id(world)] = script.start(world)
        return spaces[id(world)]["step"]

    def run(world):
        space = spaces[id(world)]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(event, space)
        return printed.getvalue(), {name: space.get(name) for name in ("result", "x", "y", "TOTAL")}

    twins = Twins(build, strict=False, tolerance=1e-3 if script.dtype == torch.float32 else 1e-7)
    for index, event in enumerate(script.events):
        try:
            if event.endswith("# Fails."):
                twins.fail(RuntimeError, run)
            else:
                twins.do(run)
        except Exception as error:
            error.add_note(f"At event {index}: {event}\n\n{script}\n\n{twins.report}")
            raise
    assert twins.report.compiled_calls > 0 or not script.compilable, f"{script}\n{twins.report}"
    return twins.report


@pytest.mark.parametrize("seed", seeds("0:40"))
def test_a_script_on_replay(seed):
    play(random_script(seed))


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds("0:4"))
def test_a_script_on_native(seed, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    play(random_script(seed))


def test_most_calls_run_compiled():
    scripts = [random_script(f"share {i}") for i in range(10)]
    reports = [play(script) for script in scripts if script.compilable]
    assert sum(r.compiled_calls for r in reports) > sum(r.eager_calls for r in reports)
