"""PopART's Python API: build, train and run ONNX models, here on ordinary CPUs and GPUs."""

# ruff: noqa: F401

from collections.abc import Callable
from typing import TYPE_CHECKING

import abele
from popart import _moved, reserved
from popart._config.dataflow import AnchorReturnType, DataFlow, InputSettings
from popart._config.devices import (
    DeviceInfo,
    DeviceManager,
    syncPatternFromString,
    syncPatternToString,
)
from popart._config.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
    OptimizerValueMap,
)
from popart._config.options import AutomaticLossScalingSettings, SessionOptions
from popart._config.patterns import Patterns
from popart._config.tuning import (
    AccumulateOuterFragmentSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)
from popart._io.stepio import IStepIO, PyStepIO, PyStepIOCallback, PyWeightsIO
from popart._model.builder import DEFAULT_OPSET, Builder
from popart._model.graphcore import AiGraphcore
from popart._model.graphcore import AiGraphcore as AiGraphcoreOpset1
from popart._model.numerics import NumericsReport
from popart._model.opsets import (
    AiOnnxOpset6,
    AiOnnxOpset7,
    AiOnnxOpset8,
    AiOnnxOpset9,
    AiOnnxOpset10,
    AiOnnxOpset11,
)
from popart._model.supported import (
    OpDefinition,
    OperatorIdentifier,
    getSupportedOperations,
    getSupportedOperationsDefinition,
    getUnsupportedOperations,
)
from popart._model.transformer import GraphTransformer
from popart._session.session import InferenceSession, Session, TrainingSession
from popart.debug import DebugContext, DebugInfo, closePoplarDebugInfo, initializePoplarDebugInfo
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
from popart.groups import CommGroup, VariableSettings
from popart.log import Logger, getLogger
from popart.tensorinfo import InputShapeInfo, TensorInfo, getTensorInfo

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
