"""PopTorch options for one instance of a job."""

from typing import Any, NoReturn

import popdist
import poptorch
from poptorch.options import _DistributedOptions


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"Cannot call `{name}` with popdist.poptorch.Options: the launcher decides it. "
        "Use poprun's --num-instances and --num-replicas."
    )


class _Launched(_DistributedOptions):
    def __init__(self) -> None:
        super().__init__()
        self._place(popdist.getInstanceIndex(), popdist.getNumInstances())

    def configureProcessId(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.configureProcessId")

    def setEnvVarNames(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.setEnvVarNames")

    def disable(self) -> NoReturn:
        _refuse("Distributed.disable")


class Options(poptorch.Options):
    """`poptorch.Options` with this instance's replicas and place in the job filled in."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self._distributed = _Launched()
        super().replicationFactor(popdist.getNumLocalReplicas())

    def replicationFactor(self, replication_factor: int) -> NoReturn:
        _refuse("replicationFactor")

    def useIpuId(self, ipu_id: int) -> NoReturn:
        _refuse("useIpuId")
