"""Steps with collectives, in two Gloo processes on loopback."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

WORKER = Path(__file__).with_name("ddp_worker.py")
FEWEST_COMPILED = {"buffers": 9, "accumulation": 7, "uneven": 5, "by_hand": 9, "bad_label": 9}
ON_REPLAY_ONLY = {"mixed": 6, "nested": 15, "backward_outside": 0, "unused": 0, "unfrozen": 0}
WARNINGS = {
    "uneven": "getppid",
    "nested": "getppid",
    "backward_outside": "backward pass inside",
    "unused": "find_unused_parameters",
    "unfrozen": "unfrozen",
}
SHARES_MEMORY = (sys.platform, platform.machine()) == ("linux", "x86_64")


def variables(backend):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"ABELE_BACKEND": backend, "GLOO_SOCKET_IFNAME": loopback}


def job(folder, backend, *cases):
    """For each rank, its exit status, its outcomes and its errors."""
    env = variables(backend)
    command = [sys.executable, WORKER, (folder / "store").as_uri()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([*command, *cases], env=env | {"RANK": rank}, **pipes) for rank in "01"
    ]
    try:
        texts = [rank.communicate(timeout=200) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [
        (rank.returncode, [json.loads(line) for line in out.splitlines()], errors)
        for rank, (out, errors) in zip(ranks, texts, strict=True)
    ]


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_two_processes_match_eager_and_outlive_a_peer(tmp_path, backend):
    cases = FEWEST_COMPILED | (ON_REPLAY_ONLY if backend == "replay" else {})
    ranks = job(tmp_path, backend, *cases, "buffers_5_then_death")
    assert not any(status for status, _, _ in ranks), "\n".join(errors for *_, errors in ranks)
    for _, outcomes, _ in ranks:
        for (name, expected), found in zip(cases.items(), outcomes[: len(cases)], strict=True):
            assert found["gap"] < 1e-4, (name, found)
            assert found["compiled"] >= expected if expected else not found["compiled"], name
            assert len(found["said"]) == (name in WARNINGS), (name, found)
            assert all(WARNINGS[name] in text for text in found["said"]), (name, found)
    survivor = ranks[0][1][-1]
    assert survivor["compiled"] >= 2 and "gloo" in survivor["error"]
    assert "Timed out" not in survivor["error"]


def test_under_torchrun_a_peer_that_is_silent_or_dead_is_an_error():
    """The peer ends with status 0, so it is not torchrun that stops the other process."""
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    command = [*launcher, WORKER, "env://", "large", "silent_peer", "large_4_then_death"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables("native"), **pipes) as torchrun:
        try:
            out, errors = torchrun.communicate(timeout=200)
        finally:
            torchrun.terminate()
    assert torchrun.returncode == 0, errors
    outcomes = sorted(map(json.loads, out.splitlines()), key=lambda outcome: outcome["rank"])
    first, silence, death, second, _ = outcomes
    for found in first, second:
        assert found["gap"] < 1e-4 and found["compiled"] == 10 and not found["said"], found
    assert len(silence["errors"]) == 2 and death["compiled"] >= 1
    if SHARES_MEMORY:
        assert all("Instance 1 has not answered" in error for error in silence["errors"])
        assert "Instance 1 has ended" in death["error"]


def test_a_peer_that_dies_before_a_capture_is_an_error(tmp_path):
    (status, outcomes, errors), _ = job(tmp_path, "replay", "buffers_1_then_death")
    assert status == 0 and "EagerWarning" not in errors, errors
    assert "gloo" in outcomes[0]["error"] and "Timed out" not in outcomes[0]["error"]


def test_a_peer_without_the_decorator_is_an_error(tmp_path):
    for status, _, errors in job(tmp_path, "replay", "one_decorated"):
        assert status and "gloo" in errors and "Timed out" not in errors, errors
