"""Real jobs of several processes, all on this machine's loopback interface."""

import json
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import popdist
import popdist.poptorch
import poptorch
from abele_tools import poprun

PROGRAM = str(Path(__file__).with_name("program.py"))


@pytest.fixture
def run(monkeypatch, capfd):
    """Run poprun in a thread, where its launcher leaves this process's signal handlers alone."""

    def run(*arguments, **variables):
        for name, value in ({"OMP_NUM_THREADS": "1"} | variables).items():
            monkeypatch.setenv(name, value)
        with ThreadPoolExecutor() as pool:
            ending = pool.submit(poprun.main, list(map(str, arguments))).exception()
        return subprocess.CompletedProcess(arguments, ending.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The weights that 4 replicas reach in one process."""
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPDIST_NUM_LOCAL_REPLICAS", "4")
        runpy.run_path(PROGRAM)["train"](folder)
    return torch.load(folder / "weights.pt")


@pytest.fixture(scope="module")
def server():
    """A process that forks the instances of each job."""
    command, env = [sys.executable, PROGRAM, "--serve"], os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, process_group=0, **pipes) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run_forked(server):
    """Run a job with no launcher, and return its instances' exit statuses and errors."""

    def run_forked(task, folder, size, local_size, replicas=1, backend="replay"):
        job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": local_size, "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"ABELE_JOB_STORE": folder / "store", "POPDIST_NUM_LOCAL_REPLICAS": replicas}
        variables = {name: str(value) for name, value in job.items()} | {"ABELE_BACKEND": backend}
        request = [[task, str(folder)], variables, str(folder / "errors")]
        print(json.dumps(request), file=server.stdin, flush=True)
        return list(map(int, server.stdout.readline().split())), (folder / "errors").read_text()

    return run_forked


def assert_trained(folder, expected, errors):
    assert "different weights" not in errors
    torch.testing.assert_close(torch.load(folder / "weights.pt"), expected, rtol=1e-4, atol=1e-5)


def test_poprun_reaches_the_same_weights(run, alone, tmp_path):
    job = ["--num-instances=2", "--num-replicas=4", sys.executable, PROGRAM, "train", tmp_path]
    done = run(*job, ABELE_BACKEND="native")
    assert done.returncode == 0, done.stderr
    assert_trained(tmp_path, alone, done.stderr)


@pytest.mark.parametrize(
    ("size", "local_size"), [(4, 4), (2, 1)], ids=["4x1", "2x2 as if on two machines"]
)
def test_any_split_of_the_replicas_reaches_the_same_weights(
    run_forked, alone, tmp_path, size, local_size
):
    statuses, errors = run_forked("train", tmp_path, size, local_size, 4 // size)
    assert statuses == [0] * size, errors
    assert_trained(tmp_path, alone, errors)


def test_native_sums_agree_with_pythons_and_wait_for_a_late_instance(run_forked, tmp_path):
    weights = []
    for size in (1, 2, 4):
        (folder := tmp_path / str(size)).mkdir()
        statuses, errors = run_forked("uneven", folder, size, size, 4 // size)
        assert statuses == [0] * size, errors
        weights += [torch.load(folder / f"weights{rank}.pt") for rank in range(size)]
    torch.testing.assert_close(weights[1:], weights[:1] * 6)
    torch.testing.assert_close(weights[1], weights[2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "status", "text"),
    [("die", -9, "Instance 1 has ended"), ("stop", 1, "Instance 1 is ending while instance 0")],
)
def test_native_code_notices_a_lost_instance(run_forked, tmp_path, task, status, text):
    statuses, errors = run_forked(task, tmp_path, 2, 2, backend="native")
    assert statuses == [1, status], errors
    assert text in errors
    assert "native_sum.py" in errors  # The traceback shows who was waiting.


def test_a_killed_instance_ends_the_job(run):
    done = run("--num-instances=2", sys.executable, PROGRAM, "die")
    assert done.returncode == 137
    assert "instance 1" in done.stderr.splitlines()[-1]
    assert "SIGKILL" in done.stderr
    assert "The instances start from different weights" in done.stderr


@pytest.mark.parametrize("local_size", ["1", "2"], ids=["gloo", "shared memory"])
def test_running_out_of_batches_fails_every_instance_without_a_launcher(
    run_forked, tmp_path, local_size
):
    statuses, errors = run_forked("stop", tmp_path, 2, local_size)
    assert statuses == [1, 1], errors
    assert "Instance 1 is ending while instance 0 is summing tensors" in errors


@pytest.mark.parametrize("local_size", ["1", "2"], ids=["gloo", "shared memory"])
def test_a_program_may_destroy_the_process_group(run_forked, tmp_path, local_size):
    assert run_forked("close", tmp_path, 2, local_size) == ([0, 0], "")


def test_variables_and_output_flags(run):
    script = "import os; print(os.environ['POPDIST_REPLICA_INDEX_OFFSET'], os.environ['A'])"
    flags = ["-vv", "--num-instances", 2, "--num-replicas", 6, "--vipu-partition=p"]
    flags += ["--only-output-from-instance", 1, "--mpi-global-args", "--tag-output -x 'A=b c'"]
    done = run(*flags, sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (0, "[1] 3 b c\n"), done.stderr
    assert "Instance 1 runs replicas 3, 4, 5" in done.stderr


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--num-instances=2 --num-replicas=3", "must be a multiple"),
        ("--host=elsewhere", "torchrun"),
        ("--offline-mode=yes", "compileAndExport"),
        ("--only-output-from-instance=1", "from 0 to 0"),
        ("--mpi-local-args=-x", "needs a value"),
    ],
)
def test_poprun_refuses(flags, text):
    result = CliRunner().invoke(poprun.main, [*flags.split(), "true"])
    assert result.exit_code == 2
    assert text in result.output


def test_outside_a_launcher():
    assert not popdist.isPopdistEnvSet()
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (0, 1)
    options = popdist.poptorch.Options(ipus_per_replica=2).clone()
    with pytest.raises(RuntimeError, match="Cannot call `replicationFactor`"):
        options.replicationFactor(2)


def test_options_for_a_job_that_was_not_started():
    options = poptorch.Options()
    options.Distributed.configureProcessId(1, 2)
    trainer = poptorch.trainingModel(runpy.run_path(PROGRAM)["Small"](2, 2), options)
    with pytest.raises(poptorch.Error, match=r"process 1 of 2.*poprun or torchrun"):
        trainer(torch.ones(2))
