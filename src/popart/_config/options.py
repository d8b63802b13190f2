"""The options of a session."""

import os
from dataclasses import dataclass, field

from popart import enums
from popart._config.tuning import Settings, TuningOptions


@dataclass
class AutomaticLossScalingSettings(Settings):
    """Halve the loss scale when too many float16 gradients are large, and double it otherwise."""

    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    """A gradient is large from this share of the greatest float16."""
    thresholdUpperCountProportion: float = 1e-7
    """The share of large gradients that is too many."""
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


def _cache_dir() -> str:
    return os.environ.get("POPART_CACHE_DIR") or os.environ.get("POPXL_CACHE_DIR") or ""


@dataclass
class SessionOptions(TuningOptions):
    """A session's options. The session keeps a copy, so one object can be edited and used again."""

    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    accumulationAndReplicationReductionType: enums.ReductionType = enums.ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: enums.MeanReductionStrategy = (
        enums.MeanReductionStrategy.Post
    )
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    disableOptimizerStateTensorStreams: bool = False
    """Leave the optimizer's state out of host copies and checkpoints."""
    autoRecomputation: enums.RecomputationType = enums.RecomputationType.NoRecompute

    constantWeights: bool = True
    """Freeze the initializers of an inference session."""
    syntheticDataMode: enums.SyntheticDataMode = enums.SyntheticDataMode.Off
    enablePrefetchDatastreams: bool = True
    """Ask input callbacks for the next batch while the current one is computed."""
    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    enableLoadAndOffloadRNGState: bool = False
    groupNormStridedChannelGrouping: bool = False

    virtualGraphMode: enums.VirtualGraphMode = enums.VirtualGraphMode.Off
    enablePipelining: bool = False
    createImplicitPipeliningFwdOnlyProgram: bool = False

    compileEngine: bool = True
    enableEngineCaching: bool = field(default_factory=lambda: bool(_cache_dir()))
    cachePath: str = field(default_factory=lambda: _cache_dir() or "session_cache")
    instrumentWithHardwareCycleCounter: bool = False
    hardwareInstrumentations: set[enums.Instrumentation] = field(
        default_factory=lambda: {enums.Instrumentation.Outer}
    )

    def getGlobalReplicationFactor(self) -> int:
        """The number of replicas, over all processes."""
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    def getAccumulationFactor(self) -> int:
        """The number of micro-batches in an update."""
        return self.accumulationFactor if self.enableGradientAccumulation else 1
