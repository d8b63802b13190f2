"""The enumerations that options and ops take."""

from enum import Enum, IntEnum

__all__ = [
    "AutoStage",
    "CommGroupType",
    "ConnectionType",
    "DataLoaderMode",
    "HalfFloatCastingBehavior",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "OutputMode",
    "OverlapMode",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "VariableRetrievalMode",
]


class OutputMode(IntEnum):
    """Which micro-batches' outputs a call returns. Default is Final in training, else All."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class ReductionType(IntEnum):
    """How the gradients of micro-batches and replicas are combined."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class MeanReductionStrategy(IntEnum):
    """Whether a mean gradient is kept as a running mean or divided at the end."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class ConnectionType(IntEnum):
    """When an executor takes its devices: while compiling, after compiling, or not at all."""

    Always = 0
    OnDemand = 1
    Never = 2


class SyncPattern(IntEnum):
    """How IPUs synchronise with each other. It has no effect here."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class DataLoaderMode(IntEnum):
    """Whether a `DataLoader` makes batches on request or ahead of time in another process."""

    Sync = 0
    Async = 1
    AsyncRebatched = 2


class SharingStrategy(IntEnum):
    """How a dataset reaches the process that loads it."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class CommGroupType(IntEnum):
    """How replicas are divided into groups: as one, by neighbours, by stride, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class VariableRetrievalMode(IntEnum):
    """Which replicas a grouped parameter is read back from."""

    OnePerGroup = 0
    AllReplicas = 2


class AutoStage(IntEnum):
    """How blocks are numbered when a pipeline lists no stages."""

    SameAsIpu = 0
    AutoIncrement = 1


class MultiConvPlanType(IntEnum):
    """How an IPU schedules the convolutions of a `MultiConv`. It has no effect here."""

    Parallel = 0
    Serial = 1


class Liveness(IntEnum):
    """When tensors leave an IPU's memory in phased execution. It has no effect here."""

    AlwaysLive = 0
    OffChipAfterFwd = 1
    OffChipAfterFwdNoOverlap = 2
    OffChipAfterEachPhase = 3


class HalfFloatCastingBehavior(IntEnum):
    """The argument of the deprecated `Precision.halfFloatCasting`."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class MatMulSerializationMode(Enum):
    """The dimension along which an IPU splits `serializedMatMul`. It has no effect here."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class OverlapMode(Enum):
    """The loop in which an IPU overlaps transfers with compute. It has no effect here."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"
