"""Random scripts mix compiled calls with changes from outside, and equal eager after every event.

SCRIPT_SEEDS=0:5000 runs more of them.
"""

import contextlib
import io
import os

import pytest
import torch
from random_scripts import SETTLE, START, random_script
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

    def runs_compiled(tries):
        for _ in range(tries):
            before = twins.report.compiled_calls
            twins.do(run)
            if twins.report.compiled_calls > before:
                return True
        return False

    twins = Twins(build, strict=False, tolerance=1e-3 if script.dtype == torch.float32 else 1e-7)
    for index, event in enumerate(script.events):
        try:
            if event.endswith("# Fails."):
                twins.fail(RuntimeError, run)
            elif event.endswith(START):
                assert runs_compiled(10 if script.compilable else 2) or not script.compilable
            elif event.endswith(SETTLE):
                runs_compiled(3)
            else:
                twins.do(run)
        except Exception as error:
            error.add_note(f"At event {index}: {event}\n\n{script}\n\n{twins.report}")
            raise
    return twins.report


@pytest.mark.parametrize("seed", seeds("0:40"))
def test_a_script_on_replay(seed):
    play(random_script(seed))


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds("0:4"))
def test_a_script_on_native(seed, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    play(random_script(seed))


def test_most_changes_are_followed_by_a_compiled_call():
    scripts = [random_script(seed) for seed in range(40, 48)]
    scripts = [script for script in scripts if script.compilable]
    waits = sum(event.endswith(SETTLE) for script in scripts for event in script.events)
    assert sum(play(script).compiled_calls - 1 for script in scripts) > waits * 0.75
