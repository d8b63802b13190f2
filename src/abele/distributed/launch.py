"""Starts the processes of a job on this machine with torchrun's launcher, and watches them."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    Std,
    start_processes,
)
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from abele.base import system
from abele.distributed.job import STORE_VARIABLE
from abele.errors import JobError

_GRACE = 20
"""The seconds that a process has to end by itself after a signal."""


@dataclass(frozen=True)
class Console:
    """What becomes of the processes' output."""

    only: frozenset[int] | None = None
    """The ranks whose output is shown, if not all."""
    tagged: bool = False
    folder: Path | None = None
    """Where to keep a copy."""


def launch(command: Sequence[str], variables: Sequence[Mapping[str, str]], console: Console) -> int:
    """Run `command` once for each set of variables, and return the job's exit status.

    When one process fails the others are stopped, and the first failure is named.
    """
    if system.NAME == "windows":
        raise JobError(
            "poprun does not run on Windows. Use WSL, or run the program by itself: one process "
            "can run all the replicas."
        )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    ranks = range(len(variables))
    with tempfile.TemporaryDirectory(prefix="abele-job-") as folder:
        logs = DefaultLogsSpecs(
            str(console.folder or folder),
            tee=Std.ALL if console.tagged or console.folder else Std.NONE,
            local_ranks_filter=None if console.only is None else set(console.only),
        )
        try:
            job = start_processes(
                "instance",
                command[0],
                dict.fromkeys(ranks, tuple(command[1:])),
                {
                    rank: {**_variables(rank, len(ranks), folder), **variables[rank]}
                    for rank in ranks
                },
                logs,
                {rank: f"[{rank}] " if console.tagged else "" for rank in ranks},
            )
        except OSError as error:
            raise JobError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        try:
            result = job.wait(period=0.02)
        except SignalException as stop:
            job.close(stop.sigval, _GRACE)
            return 128 + stop.sigval
    return _report(list(result.failures.values())) if result and result.failures else 0


def _variables(rank: int, size: int, folder: str) -> dict[str, str]:
    threads = max(1, system.cores() // size)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        STORE_VARIABLE: os.path.join(folder, "store"),
        "GLOO_SOCKET_IFNAME": "lo" if system.NAME == "linux" else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"),
    }


def _report(failures: list[ProcessFailure]) -> int:
    # They are in the order in which they were seen, with those that the launcher stopped last.
    # A crash goes before all, since its peers may have failed too by the time that it was seen.
    first = min(failures, key=lambda each: each.exitcode > 0 or each.exitcode == -signal.SIGTERM)
    killed = first.exitcode < 0
    how = (
        f"was killed by {signal.Signals(-first.exitcode).name}"
        if killed
        else f"ended with status {first.exitcode}"
    )
    print(
        f"The job failed: instance {first.local_rank} (pid {first.pid}) {how} first.",
        file=sys.stderr,
    )
    return 128 - first.exitcode if killed else first.exitcode
