"""PopART's enumerations."""

import enum
from enum import auto


class Enum(enum.Enum):
    """Members count from zero, convert with `int()` and never equal a plain number."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __int__(self) -> int:
        return int(self.value)

    __index__ = __int__


class DataType(Enum):
    """The element type of a tensor."""

    UINT8 = auto()
    INT8 = auto()
    UINT16 = auto()
    INT16 = auto()
    INT32 = auto()
    INT64 = auto()
    UINT32 = auto()
    UINT64 = auto()
    BOOL = auto()
    FLOAT = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    FLOAT8_143 = auto()
    FLOAT8_152 = auto()
    DOUBLE = auto()
    COMPLEX64 = auto()
    COMPLEX128 = auto()
    STRING = auto()
    UNDEFINED = auto()


class ReductionType(Enum):
    """How a loss, or the gradients of micro-batches and replicas, are combined."""

    Sum = auto()
    Mean = auto()
    NoReduction = auto()


class MeanReductionStrategy(Enum):
    """Whether an accumulator holds a running mean, or a sum that the update divides."""

    Running = auto()
    Post = auto()


class ScatterReduction(Enum):
    """How `scatterreduce` combines values that land in one place."""

    Sum = auto()
    Max = auto()
    Min = auto()
    Mul = auto()
    NoReduction = auto()


class CollectiveOperator(Enum):
    """How a collective combines the replicas' values."""

    Add = auto()
    Mean = auto()
    Mul = auto()
    Min = auto()
    Max = auto()
    LogicalAnd = auto()
    LogicalOr = auto()
    SquareAdd = auto()
    Local = auto()


class InitType(Enum):
    """What `aiGraphcore.init` fills its result with."""

    NoInit = auto()
    Zero = auto()


class AnchorReturnTypeId(Enum):
    """Which micro-batches of a run an anchor returns."""

    Final = auto()
    EveryN = auto()
    All = auto()
    Sum = auto()


class ReplicatedStreamMode(Enum):
    """Whether replicas get their own data for an input, or all get the same."""

    Replicate = auto()
    Broadcast = auto()


class CommGroupType(Enum):
    """How replicas are divided into groups."""

    All = auto()
    Consecutive = auto()
    Orthogonal = auto()
    Ungrouped = auto()


class VariableRetrievalMode(Enum):
    """Which copies of a grouped weight `readWeights` returns."""

    OnePerGroup = auto()
    AllReduceReplicas = auto()
    AllReplicas = auto()


class SyntheticDataMode(Enum):
    """What a session feeds its inputs with in place of the host's data."""

    Off = auto()
    Zeros = auto()
    RandomNormal = auto()
    RandomUniform = auto()


class VirtualGraphMode(Enum):
    """Who places ops on devices."""

    Off = auto()
    Manual = auto()
    Auto = auto()
    ExecutionPhases = auto()


class PatternsLevel(Enum):
    """A ready-made choice of patterns."""

    NoPatterns = auto()
    Minimal = auto()
    Default = auto()
    All = auto()


class SGDAccumulatorAndMomentum(Enum):
    """Whether SGD's velocity also serves as its gradient accumulator."""

    Combined = auto()
    Separate = auto()


class AdamMode(Enum):
    """The update rule of `Adam`."""

    Adam = auto()
    AdamNoBias = auto()
    AdaMax = auto()
    Lamb = auto()
    LambNoBias = auto()


class AdaptiveMode(Enum):
    """The update rule of `Adaptive`."""

    AdaGrad = auto()
    RMSProp = auto()
    CenteredRMSProp = auto()
    AdaDelta = auto()


class WeightDecayMode(Enum):
    """Whether weight decay acts on the weight or is added to the gradient."""

    Decay = auto()
    L2Regularization = auto()


class GradientTensorTrackingMethod(Enum):
    """Which gradients automatic loss scaling watches."""

    AllNonViewChangingGradientTensors = auto()
    ConvAndMatmulGradients = auto()
    GradientsOfUserSpecifiedTensors = auto()


class DeviceConnectionType(Enum):
    """When a device is attached."""

    Always = auto()
    OnDemand = auto()
    Never = auto()


class DeviceSelectionCriterion(Enum):
    """Which free device is preferred."""

    First = auto()
    Random = auto()


class SyncPattern(Enum):
    """How IPUs synchronise with the host."""

    Full = auto()
    SinglePipeline = auto()
    ReplicaAndLadder = auto()


class Instrumentation(Enum):
    """What `getCycleCount` can be asked about."""

    Outer = auto()
    Inner = auto()


class RecoveryAction(Enum):
    """What would mend an IPU after a recoverable error."""

    IPU_RESET = auto()
    LINK_RESET = auto()
    PARTITION_RESET = auto()
    FULL_RESET = auto()


class DeviceType(Enum):
    """The kind of a device. The host does the work for all of them."""

    IpuModel = auto()
    Cpu = auto()
    Ipu = auto()
    OfflineIpu = auto()
    Sim = auto()

    def __str__(self) -> str:
        return {"IpuModel": "ipu-model", "OfflineIpu": "offline-ipu"}.get(
            self.name, self.name.lower()
        )


class RecomputeType(Enum):
    """Whether the backward pass keeps a node's results or computes them again."""

    Undefined = auto()
    Checkpoint = auto()
    Recompute = auto()
    Recomputed = auto()


class RecomputationType(Enum):
    """Which results the backward pass computes again without being told to."""

    NoRecompute = auto()
    Standard = auto()
    NormOnly = auto()
    Pipeline = auto()
    RecomputeAll = auto()


# The rest only tune an IPU.


class MergeVarUpdateType(Enum):
    """How an IPU would join the updates of several weights."""

    Off = auto()
    All = auto()
    AutoLoose = auto()
    AutoTight = auto()


class SubgraphCopyingStrategy(Enum):
    """When an IPU would copy a subgraph's inputs and outputs."""

    OnEnterAndExit = auto()
    JustInTime = auto()


class TileSet(Enum):
    """The tiles of an IPU that compute, or those set aside for transfers."""

    Compute = auto()
    IO = auto()


class ExchangeStrategy(Enum):
    """How an IPU would overlap transfers with its work."""

    JustInTime = auto()
    OverlapInnerLoop = auto()
    OverlapLoops = auto()
    OverlapStep = auto()


class TensorStorage(Enum):
    """Which of an IPU's memories would hold a tensor."""

    OnChip = auto()
    OffChip = auto()


class ReplicatedTensorSharding(Enum):
    """Whether IPU replicas would each hold only a part of a tensor."""

    Off = auto()
    On = auto()


class TensorRemapType(Enum):
    """In which passes `tensorremap` would lay a tensor out afresh on an IPU."""

    FwdBwdReverse = auto()
    FwdBwd = auto()
    Fwd = auto()


class ExecutionPhaseIOSchedule(Enum):
    """When an IPU would load a phase's tensors."""

    Preload = auto()
    OnDemand = auto()


class ExecutionPhaseSchedule(Enum):
    """How an IPU would order a phase's work and transfers."""

    Interleaving = auto()
    Batch = auto()
    BatchClusteredIO = auto()


class BatchSerializationTransformContext(Enum):
    """Whether an IPU would split a batch before or after deriving gradients."""

    Fwd = auto()
    Bwd = auto()
    Forward = auto()
    Backward = auto()


class BatchSerializationMethod(Enum):
    """How an IPU would go through the parts of a batch."""

    UnrollDynamic = auto()
    UnrollStatic = auto()
    Loop = auto()


class BatchSerializationBatchSchedule(Enum):
    """How an IPU would order the work on the parts of a batch."""

    Scheduler = auto()
    Isomorphic = auto()
    OverlapOnIo = auto()
    OverlapOnCompute = auto()


class AccumulateOuterFragmentSchedule(Enum):
    """How an IPU would order the updates that follow accumulation."""

    Scheduler = auto()
    Serial = auto()
    OverlapCycleOptimized = auto()
    OverlapMemoryOptimized = auto()
