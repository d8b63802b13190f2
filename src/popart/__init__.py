"""PopART's Python API: build, train and run ONNX models, here on ordinary CPUs and GPUs."""

# ruff: noqa: F401

from collections.abc import Callable
from typing import TYPE_CHECKING

import abele
from popart import reserved
from popart.builder import DEFAULT_OPSET, Builder
from popart.dataflow import AnchorReturnType, DataFlow, InputSettings
from popart.debug import DebugContext, DebugInfo, closePoplarDebugInfo, initializePoplarDebugInfo
from popart.devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from popart.enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AdaptiveMode,
    AnchorReturnTypeId,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    CollectiveOperator,
    CommGroupType,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    GradientTensorTrackingMethod,
    InitType,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    RecoveryAction,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    ScatterReduction,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorRemapType,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VirtualGraphMode,
    WeightDecayMode,
)
from popart.errors import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from popart.graphcore import AiGraphcore
from popart.graphcore import AiGraphcore as AiGraphcoreOpset1
from popart.groups import CommGroup, VariableSettings
from popart.log import Logger, getLogger
from popart.numerics import NumericsReport
from popart.opsets import (
    AiOnnxOpset6,
    AiOnnxOpset7,
    AiOnnxOpset8,
    AiOnnxOpset9,
    AiOnnxOpset10,
    AiOnnxOpset11,
)
from popart.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
    OptimizerValueMap,
)
from popart.options import AutomaticLossScalingSettings, SessionOptions
from popart.patterns import Patterns
from popart.session import InferenceSession, Session, TrainingSession
from popart.stepio import IStepIO, PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.supported import (
    OpDefinition,
    OperatorIdentifier,
    getSupportedOperations,
    getSupportedOperationsDefinition,
    getUnsupportedOperations,
)
from popart.tensorinfo import InputShapeInfo, TensorInfo, getTensorInfo
from popart.transformer import GraphTransformer
from popart.tuning import (
    AccumulateOuterFragmentSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)

__version__ = f"3.4.0+abele.{abele.__version__}"

defaultAiOnnxOpset = DEFAULT_OPSET
defaultAiOnnxMlOpset = defaultAiGraphcoreOpset = 1

globals().update(reserved.prefix_functions())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[[], str]:
        """The `reserved...Prefix` functions."""


def versionNumber() -> tuple[int, int, int]:
    """The release of PopART whose API this is."""
    return (3, 4, 0)


def versionString() -> str:
    """PopART's release, followed by Abele's."""
    return __version__


def packageHash() -> str:
    """What identifies this build: the name and version of the package."""
    return f"abele-{abele.__version__}"
