"""PopDist's API: a process's place in a job that `poprun` or `torchrun` started.

Outside a launcher there is one instance with one replica. Under `torchrun` each instance has
POPDIST_NUM_LOCAL_REPLICAS replicas, or one.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any

from abele import distributed

__all__ = [
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "getDeviceId",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "synchronize",
]


def _seat() -> distributed.Seat:
    return distributed.seat() or distributed.Seat()


def _count(variable: str) -> int:
    text = os.environ.get(variable, "").strip() or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{variable} is {text!r}, but it must be a positive whole number.")
    return int(text)


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process."""
    return distributed.seat() is not None


def init() -> None:
    """Join the job, which waits for every instance. A repeat does nothing."""
    # A spawned worker, such as a loader's, runs the script's top level again as it starts.
    if not getattr(multiprocessing.current_process(), "_inheriting", False):
        distributed.current_job()


def isBackendInitialized() -> bool:
    """Whether this process has joined the job."""
    return distributed.joined()


def getInstanceIndex() -> int:
    """This process's number in the job, from 0."""
    return _seat().rank


def getLocalInstanceIndex() -> int:
    """This process's number on its machine, from 0."""
    return _seat().local_rank


def getNumInstances() -> int:
    """The number of processes in the job."""
    return _seat().size


def getNumLocalReplicas() -> int:
    """The number of replicas in each process."""
    return _count("POPDIST_NUM_LOCAL_REPLICAS")


def getNumTotalReplicas() -> int:
    """The number of replicas in the job."""
    return getNumLocalReplicas() * getNumInstances()


def getReplicaIndexOffset() -> int:
    """The number of replicas in the processes before this one."""
    return getNumLocalReplicas() * getInstanceIndex()


def getNumIpusPerReplica() -> int:
    """The launcher's --ipus-per-replica."""
    return _count("POPDIST_NUM_IPUS_PER_REPLICA")


def checkNumIpusPerReplica(expected: int) -> bool:
    """Whether the launcher's --ipus-per-replica is `expected`."""
    return getNumIpusPerReplica() == expected


def getDeviceId(ipus_per_replica: int | None = None) -> int:
    """The first device of this instance, if its machine's instances share the pool in order."""
    each = (ipus_per_replica or getNumIpusPerReplica()) * getNumLocalReplicas()
    return getLocalInstanceIndex() * each


def synchronize() -> None:
    """Wait until every instance has called this."""
    distributed.current_job().barrier()


def execute_on_instances(
    instances: Iterable[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call `function` on the listed instances. All must call this, and all wait for it."""
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    synchronize()
    return result
