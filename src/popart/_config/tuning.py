"""Options that only tune an IPU. They are checked, stored and read back, and change nothing."""

import difflib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np

from popart import enums
from popart.groups import CommGroup
from popart.log import getLogger


def _converted(name: str, value: Any, old: Any) -> Any:
    """`value` as the type of the option's `old` value."""
    kind = type(old)
    accepted: dict[type, Any] = {bool: Integral | np.bool_, int: Integral, float: Real}
    if kind in accepted and isinstance(value, accepted[kind]):
        return kind(value)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind in (dict, list, set) and isinstance(value, Collection) and not isinstance(value, str):
        return kind(value)
    if old is None or isinstance(value, kind):
        return value
    example = f", such as {old}" if isinstance(old, Enum) else ""
    raise TypeError(f"Option {name} takes a {kind.__name__}{example}, not {value!r}.")


class Settings:
    """A dataclass that refuses unknown names and values of the wrong type."""

    def __setattr__(self, name: str, value: Any) -> None:
        names = getattr(self, "__dataclass_fields__", {})
        if name in names:
            value = _converted(name, value, getattr(self, name, None))
        elif not isinstance(getattr(type(self), name, None), property):
            close = difflib.get_close_matches(name, names, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise AttributeError(f"{type(self).__name__} has no option {name!r}.{hint}")
        super().__setattr__(name, value)


@dataclass(init=False)
class TensorLocation(Settings):
    """Where an IPU would keep a tensor. Positional arguments are told apart by their types."""

    storage: enums.TensorStorage = enums.TensorStorage.OnChip
    loadTileSet: enums.TileSet = enums.TileSet.Compute
    storageTileSet: enums.TileSet = enums.TileSet.Compute
    replicatedTensorSharding: enums.ReplicatedTensorSharding = enums.ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = field(default_factory=CommGroup)

    def __init__(self, *args: Any, **settings: Any) -> None:
        self.shardingDomain = CommGroup()
        names = iter(self.__dataclass_fields__)
        for value in args:
            name = next((name for name in names if type(getattr(self, name)) is type(value)), None)
            if name is None:
                raise TypeError(f"TensorLocation has no place for the argument {value!r}.")
            settings[name] = value
        for name, value in settings.items():
            setattr(self, name, value)


@dataclass
class TensorLocationSettings(Settings):
    """Where an IPU would keep one kind of tensor, and from what size."""

    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        if isinstance(self.location, enums.TensorStorage):
            vars(self)["location"] = TensorLocation(self.location)


@dataclass
class ExecutionPhaseSettings(Settings):
    """How an IPU would run a model in phases."""

    phases: int = 0
    stages: int = 2
    weightIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: enums.ExecutionPhaseIOSchedule = (
        enums.ExecutionPhaseIOSchedule.OnDemand
    )
    accumulatorIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


@dataclass
class BatchSerializationSettings(Settings):
    """How an IPU would split a micro-batch."""

    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = (
        enums.BatchSerializationTransformContext.Fwd
    )
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = (
        enums.BatchSerializationBatchSchedule.Isomorphic
    )


@dataclass
class AccumulateOuterFragmentSettings(Settings):
    """How an IPU would schedule the updates that follow accumulation."""

    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass
class ReplicatedCollectivesSettings(Settings):
    """Which collectives an IPU would merge."""

    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass
class ExperimentalSettings(Settings):
    """Further choices for an IPU's compiler."""

    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False


def _deprecated(old: str, new: str) -> property:
    def write(self: Settings, value: Any) -> None:
        getLogger("session").warn(f"{old} has been deprecated. Use {new}.")
        setattr(self, new, value)

    return property(lambda self: getattr(self, new), write, doc=f"The old name of `{new}`.")


@dataclass
class TuningOptions(Settings):
    """The part of `SessionOptions` that has no effect."""

    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    rearrangeAnchorsOnHost: bool = True
    enableVariablesCaching: bool = True
    enableFullyConnectedPass: bool = True
    delayVarUpdates: bool = True
    strictOpVersions: bool = True
    enableSupportedDataTypeCasting: bool = True
    enableMergeExchange: bool = True
    separateCallOpPdfs: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True
    enableConstantFoldingOfMultipleConsumers: bool = True
    dotOpNames: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    rearrangeStreamsOnHost: bool = False
    aliasZeroCopy: bool = False
    decomposeGradSum: bool = False
    groupHostSync: bool = False
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    useHostCopyOps: bool = False
    enableExplicitMainLoops: bool = False
    explicitRecomputation: bool = False
    enableEfficientOverlapIOTopoCons: bool = False
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    enableInplaceAmbiguityChecking: bool = False
    useLoopCandidateCreator: bool = False
    stashAllTensorsInferencePipeline: bool = False
    enableStableNorm: bool = False
    enableNonStableSoftmax: bool = False
    ensureFp32LossScaleTensor: bool = False
    disableGradAccumulationTensorStreams: bool = False
    _enableRngStateManagement: bool = False
    outlineThreshold: float = 1.0
    outlineSequenceBreakCost: float = 10000.0
    timeLimitScheduler: float = 1e9
    mergeVarUpdateMemThreshold: int = 1_000_000
    defaultBufferingDepth: int = 1
    firstDotOp: int = 0
    finalDotOp: int = 10_000
    swapLimitScheduler: int = 1_000_000_000
    transitiveClosureOptimizationThreshold: int = 100_000
    numIOTiles: int = 0
    kahnTieBreaker: str = "greedy"
    logDir: str = ""
    partialsTypeMatMuls: str = ""
    customCodeletCompileFlags: str = ""
    serializedPoprithmsShiftGraphsDir: str = ""
    serializedPoprithmsAnnealGraphsDir: str = ""
    dotChecks: set[str] = field(default_factory=set)
    customCodelets: list[str] = field(default_factory=list)
    updatableNamedBuffers: list[str] = field(default_factory=list)
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    engineOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)
    mergeVarUpdate: enums.MergeVarUpdateType = enums.MergeVarUpdateType.Off
    subgraphCopyingStrategy: enums.SubgraphCopyingStrategy = (
        enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )

    defaultPrefetchBufferingDepth = _deprecated(
        "defaultPrefetchBufferingDepth", "defaultBufferingDepth"
    )
    prefetchBufferingDepthMap = _deprecated("prefetchBufferingDepthMap", "bufferingDepthMap")

    def enableExplicitIR(self, enable: bool) -> None:
        """Set `useHostCopyOps`, `enableExplicitMainLoops` and `explicitRecomputation` together."""
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable
