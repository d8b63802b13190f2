"""Real jobs of several processes, all on this machine's loopback interface."""

import os
import runpy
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
from popdist import poprun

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


@pytest.mark.parametrize(
    ("instances", "backend", "flags"),
    [(2, "native", ""), (4, "replay", ""), (2, "replay", "-x LOCAL_WORLD_SIZE=1")],
    ids=["2x2", "4x1", "2x2 as if on two machines"],
)
def test_any_split_of_the_replicas_reaches_the_same_weights(
    run, alone, tmp_path, instances, backend, flags
):
    job = ["--num-instances", instances, "--num-replicas=4", "--mpi-global-args", flags]
    done = run(*job, sys.executable, PROGRAM, "train", tmp_path, ABELE_BACKEND=backend)
    assert done.returncode == 0, done.stderr
    assert "different weights" not in done.stderr
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), alone, rtol=1e-4, atol=1e-5)


def test_a_killed_instance_ends_the_job(run):
    done = run("--num-instances=2", sys.executable, PROGRAM, "die")
    assert done.returncode == 137
    assert "instance 1" in done.stderr.splitlines()[-1]
    assert "SIGKILL" in done.stderr
    assert "The instances start from different weights" in done.stderr


@pytest.mark.parametrize("local_size", ["1", "2"], ids=["gloo", "shared memory"])
def test_running_out_of_batches_fails_every_instance_without_a_launcher(tmp_path, local_size):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": local_size, "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"ABELE_JOB_STORE": str(tmp_path / "store"), "OMP_NUM_THREADS": "1"}
    instances = [
        subprocess.Popen(
            [sys.executable, PROGRAM, "stop"],
            env=os.environ | job | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    errors = [instance.communicate()[1] for instance in instances]
    assert [instance.returncode for instance in instances] == [1, 1], errors
    assert "Instance 1 is ending while instance 0 is summing tensors" in errors[0]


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
