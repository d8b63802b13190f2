"""PopART devices and options for one instance of a job."""

from typing import Any

import popart
import popdist


def getDevice(ipusPerReplica: int | None = None, *args: Any, **kwargs: Any) -> Any:
    """Free devices for this instance's replicas. Other arguments are `acquireAvailableDevice`'s."""
    each = ipusPerReplica or kwargs.pop("ipus_per_replica", None) or popdist.getNumIpusPerReplica()
    count = each * popdist.getNumLocalReplicas()
    return popart.DeviceManager().acquireAvailableDevice(count, *args, **kwargs)


def configureSessionOptions(opts: popart.SessionOptions) -> None:
    """Fill in the fields of `opts` that say how the model is replicated."""
    opts.replicatedGraphCount = popdist.getNumLocalReplicas()
    opts.enableReplicatedGraphs = opts.replicatedGraphCount > 1
    opts.enableDistributedReplicatedGraphs = popdist.getNumInstances() > 1
    opts.globalReplicationFactor = popdist.getNumTotalReplicas()
    opts.globalReplicaOffset = popdist.getReplicaIndexOffset()
