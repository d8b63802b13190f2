"""What a second core gives through replicas, through poprun and through a pipeline. Linux only."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from multiprocessing.connection import Client, Listener

import numpy as np
import torch
from arena import Call, Entry, Result, compete, describe_machine, print_table
from workloads import WORKLOADS

import popdist
import popdist.poptorch
import poptorch
from abele.backends.native import overlap

ACCUMULATION = 20
CHECKED_LOSSES = 10
ONE_CORE, IN_TURN, DEFAULT, POPRUN = "One core", "Two cores, in turn", "Two cores", "poprun"
APART = "Two separate runs"
"""Processes that exchange nothing: what this machine's second core has to give."""


def training(name: str, options: poptorch.Options, staged: bool = False) -> Call:
    """Every replica trains on the workload's batch, so all layouts see the same losses."""
    workload = WORKLOADS[name]
    model = workload.model()
    if staged:
        poptorch.BeginBlock(model.network.layers[1], ipu_id=1)
    options.deviceIterations(workload.iterations // options.Training.gradient_accumulation)
    options.outputMode(poptorch.OutputMode.All).showCompilationProgressBar(False)
    trainer = poptorch.trainingModel(model, options, workload.make_optimizer(model))
    replicas = options.replication_factor
    batch = [
        x.unflatten(0, (workload.iterations, -1)).repeat_interleave(replicas, 0).flatten(0, 1)
        for x in workload.batch()
    ]
    return lambda: trainer(*batch)[::replicas]


def in_process(name: str, threads: int, replicas: int, staged: bool, overlaps: bool) -> Call:
    torch.set_num_threads(threads)
    if not overlaps:
        overlap.LEAST_GAIN = math.inf
    options = poptorch.Options().replicationFactor(replicas)
    options.Training.gradientAccumulation(ACCUMULATION if staged else 1)
    return training(name, options, staged)


class Job:
    """Two instances under poprun, which make a call whenever they are asked."""

    def __init__(self, name: str, apart: bool) -> None:
        launcher = [sys.executable, "-c", "from abele_tools.poprun import main; main()"]
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
            instance = [sys.executable, __file__, name, "--serve", listener.address]
            instance += ["--apart"] * apart
            self._launcher = subprocess.Popen([*launcher, "--num-instances=2", *instance])
            self._pipes = [listener.accept() for _ in range(2)]

    def __call__(self) -> np.ndarray:
        for pipe in self._pipes:
            pipe.send(None)
        return np.mean([pipe.recv() for pipe in self._pipes], 0)

    def __del__(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._launcher.wait()


def serve(name: str, address: str, apart: bool) -> None:
    options = poptorch.Options() if apart else popdist.poptorch.Options()
    if apart:
        options.Distributed.disable()
    with Client(address) as pipe:
        call = training(name, options)
        try:
            while True:
                pipe.recv()
                pipe.send(call().numpy())
        except EOFError:
            popdist.synchronize()


def entries(name: str, staged: bool) -> dict[str, Entry]:
    replicas = 1 if staged else 2
    found: dict[str, Entry] = {
        ONE_CORE: partial(in_process, name, 1, 1, staged, False),
        IN_TURN: partial(in_process, name, 2, replicas, staged, False),
        DEFAULT: partial(in_process, name, 2, replicas, staged, True),
    }
    jobs = {POPRUN: partial(Job, name, False), APART: partial(Job, name, True)}
    return found if staged else found | jobs


def row(name: str, staged: bool, results: dict[str, Result]) -> list[str]:
    workload, alone = WORKLOADS[name], results[ONE_CORE]
    for contender, result in results.items():
        losses, expected = (each.first_value[:CHECKED_LOSSES] for each in (result, alone))
        if not np.allclose(losses, expected, rtol=5e-3, atol=0):
            sys.exit(f"{name}: {contender} gave the losses {losses}, and one core {expected}")
    cells = [f"{name}, 2 {'stages' if staged else 'replicas'}"]
    cells.append(f"{workload.micro_batch * workload.iterations / alone.seconds:,.0f}")
    for contender in (IN_TURN, DEFAULT, POPRUN, APART):
        found = results.get(contender)
        cells.append(gains(alone, found, 1 if staged else 2) if found else "")
    return cells


def gains(alone: Result, together: Result, work: int) -> str:
    """By the median rounds, then by the best, in which other tenants of the machine took least."""
    median, best = alone.seconds / together.seconds, min(alone.rounds) / min(together.rounds)
    return f"{work * median:.2f}x ({work * best:.2f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["cnn", "encoder-128"])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.serve:
        serve(arguments.names[0], arguments.serve, arguments.apart)
        return
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(2)
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ["ABELE_BACKEND"] = "native"
    print(describe_machine())
    cases = [(name, False) for name in arguments.names]
    cases += [("encoder-128", True)] * ("encoder-128" in arguments.names)
    rows = [["Workload", ONE_CORE, IN_TURN, DEFAULT, POPRUN, APART]]
    rows += [row(*case, compete(entries(*case), arguments.rounds, 0.2)) for case in cases]
    print_table("Samples per second on one core, and the gain over that: median (best)", rows)


if __name__ == "__main__":
    main()
