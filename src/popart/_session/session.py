"""Sessions: a model compiled for a data flow, with its weights, on a device."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from abele.onnx import onnx_dtype, read_tensor
from abele.report import requested_folder
from popart._compile import placement, randomness
from popart._compile.plan import Plan
from popart._compile.runner import Runner
from popart._config.dataflow import DataFlow
from popart._config.devices import DeviceInfo
from popart._config.optimizers import Optimizer
from popart._config.options import SessionOptions
from popart._config.patterns import Patterns
from popart._io.stepio import IStepIO, PyWeightsIO
from popart._model import files
from popart._session import checkpoint, executable
from popart.enums import (
    DeviceType,
    Instrumentation,
    SyntheticDataMode,
)
from popart.errors import (
    OutOfMemoryException,
    popart_runtime_error,
    poplar_exception,
    translated,
)
from popart.log import getLogger
from popart.tensorinfo import InputShapeInfo, TensorInfo, numpy_type

__all__ = ["InferenceSession", "OutOfMemoryException", "Session", "TrainingSession"]

FORWARD_ONLY = "implicitPipeliningFwdOnly"

_log = getLogger("session")
_method = translated(popart_runtime_error)


class Session:
    """What `InferenceSession` and `TrainingSession` share.

    Weights have two copies, on the host and on the device, and move only when asked to.
    """

    def __init__(self, plan: Plan, device: DeviceInfo, name: str) -> None:
        self._plan, self._device, self._name = plan, device, name
        self._options, self._engine, self._weights = plan.options, plan.engine, plan.weights
        self._prepared = self._has_code = False
        self._loaded_at: int | None = None
        """The device's count of detachments when the engine was last put on it."""
        self._is_synthetic = plan.options.syntheticDataMode != SyntheticDataMode.Off
        self._needs_weights = plan.is_training and bool(plan.variables)
        self._nanoseconds: int | None = None
        """How long the latest run took."""

    @property
    def dataFlow(self) -> DataFlow:
        """The session's copy of its `DataFlow`."""
        return self._plan.dataflow

    @property
    def replicationFactor(self) -> int:
        """The number of replicas in this process."""
        return self._plan.layout.replicas

    @property
    def accumulationFactor(self) -> int:
        """The number of micro-batches in an update, on each replica."""
        return self._plan.layout.accumulation

    def initAnchorArrays(self) -> dict[str, Any]:
        """An array for each anchor: [batches, micro-batches, replicas, ...], less leading ones."""
        return {
            each.id: np.zeros([*(n for n in each.leading if n > 1), *each.shape], each.dtype)
            for each in self._plan.main.transfers.anchors
        }

    def getInfo(self, id: str) -> TensorInfo:
        """The type and shape of a tensor on one replica."""
        known = self._plan.types.get(id)
        if known is None:
            raise popart_runtime_error(
                f"The session has no tensor '{id}': it is unknown or unused."
            )
        return TensorInfo(numpy_type(onnx_dtype(known.dtype)), map(int, known.shape or ()))

    def getAllTensorIds(self) -> set[str]:
        """The ids that `getInfo` knows."""
        return set(self._plan.types)

    @_method
    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile the model and, unless told not to, take the device."""
        placement.check_engine_options(self._options)
        if not self._options.compileEngine:
            _log.info("compileEngine is false, so the model was not compiled.")
            return
        if self._engine.profiler is None:
            self._engine.profile_into(requested_folder(self._name, self._options.engineOptions))
        if not self._prepared and not self._has_code:
            executable.prepare(self._plan, self._device)
        self._prepared = True
        if loadEngine and self._device.type != DeviceType.OfflineIpu:
            self.loadEngineAndConnectStreams()

    @_method
    def loadEngineAndConnectStreams(self) -> None:
        """Take the device, waiting for it if it is on demand."""
        if not self._prepared:
            raise popart_runtime_error("There is no compiled engine. Call prepareDevice first.")
        if self._device.type == DeviceType.OfflineIpu:
            raise popart_runtime_error("Offline IPU device is not configured for execution.")
        if not (self._device.isAttached or self._device.tryAttachUntilTimeout()):
            raise popart_runtime_error(
                "Failed to attach to device. `abele devices` shows who holds it, and "
                "DeviceManager().setOnDemandAttachTimeout makes a session wait for it."
            )
        self._engine.move_to(self._device.torch_devices[0])
        if self._loaded_at is None:
            _log.info("Engine loaded")
        self._loaded_at = self._device.detachments

    @_method
    def run(
        self,
        *args: Any,
        stepio: IStepIO | None = None,
        debugName: str = "",
        programHandle: str | None = None,
    ) -> None:
        """`run([programHandle,] stepio, debugName="")`: one step of `batchesPerStep` batches."""
        if args and isinstance(args[0], str):
            programHandle, args = args[0], args[1:]
        stepio = args[0] if args else stepio
        if not isinstance(stepio, IStepIO):
            raise TypeError(f"run() takes a PyStepIO or a PyStepIOCallback, not {stepio!r}.")
        if self._loaded_at != self._device.detachments:
            self._require_prepared("run")
            self.loadEngineAndConnectStreams()
        if self._needs_weights:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers."
            )
        runner = self._plan.main if programHandle is None else self._program(programHandle)
        start = time.perf_counter_ns()
        if self._is_synthetic:
            runner.engine.run([])
        else:
            stepio.drive(runner.transfers, runner.compute, first_run=self._nanoseconds is None)
        self._nanoseconds = time.perf_counter_ns() - start
        if runner is not self._plan.main:
            randomness.copy(runner.engine, self._engine)

    @_method
    def weightsFromHost(self) -> None:
        """Copy the host's weights and optimizer state to the device."""
        self._require_prepared("weightsFromHost")
        self._weights.to_device()
        self._needs_weights = False

    @_method
    def weightsToHost(self) -> None:
        """Copy the device's weights and optimizer state to the host."""
        self._require_prepared("weightsToHost")
        self._weights.from_device()

    @_method
    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fill arrays from the host's copy. Call `weightsToHost` first to see what training did."""
        self._weights.read(weightsIo.arrays)

    @_method
    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Set the host's copy from arrays. `weightsFromHost` then puts it to use."""
        self._require_changeable("writeWeights")
        self._weights.write(weightsIo.arrays)

    @_method
    def resetHostWeights(
        self,
        modelProtoOrFilename: files.Source,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Set the host's copy from a model. `weightsFromHost` then puts it to use."""
        self._require_changeable("resetHostWeights")
        model = files.read_model(modelProtoOrFilename)
        saved = {tensor.name: read_tensor(tensor) for tensor in model.graph.initializer}
        self._weights.restore(saved, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._needs_weights = self._plan.is_training

    @_method
    def modelToHost(self, fn: files.FileName, outputs: Sequence[str] | None = None) -> None:
        """Save the model with the device's weights and optimizer state, so that it can be resumed.

        Given `outputs` (an addition to PopART), save just what computes those tensors. That leaves
        out the loss and the optimizer's state, so any ONNX runtime can load the file.
        """
        self.weightsToHost()
        checkpoint.save(self._plan.network, self._weights.held, self._plan.computed, fn, outputs)

    def updateExternallySavedTensorLocations(
        self, fromLocation: files.FileName, toLocation: files.FileName
    ) -> None:
        """Copy a file of external tensors, and make `modelToHost` write to the copy from now on."""
        checkpoint.move_external_data(self._plan.network.model, fromLocation, toLocation)

    def setRandomSeed(self, seedValue: int) -> None:
        """Restart the random numbers, and make runs repeat bit for bit."""
        if self._uses_seed("setRandomSeed"):
            self._require_prepared("setRandomSeedFromHost(uint64_t)")
        randomness.set_seed(self._engine, seedValue)

    def getRandomSeed(self) -> int:
        """The seed from which `setRandomSeed` carries on where this session now is."""
        if not self._uses_seed("getRandomSeed"):
            return 0
        self._require_prepared("getRandomSeedToHost()")
        return randomness.seed(self._engine)

    def getRNGState(self) -> list[int]:
        """All of the random state, as 32-bit words."""
        return (
            randomness.words(self._engine) if self._moves_random_state("getRngStateToHost") else []
        )

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        """Restore what `getRNGState` gave."""
        if self._moves_random_state("setRngStateValue"):
            randomness.set_words(self._engine, rngValue)

    @_method
    def compileAndExport(self, filename: files.FileName) -> None:
        """Compile to native code, and save that as `filename`, or inside it if it is a folder."""
        placement.check_engine_options(self._options)
        executable.export(self._plan, filename)

    @_method
    def saveExecutable(
        self, path: files.FileName, savePopartMetadata: bool = True, saveVariables: bool = True
    ) -> None:
        """As `compileAndExport`, and with `saveVariables`, the weights too."""
        executable.export(self._plan, path, self._snapshot() if saveVariables else {})

    @_method
    def saveVariables(self, path: files.FileName) -> None:
        """Save the weights, in a file that `loadExecutable` reads."""
        executable.export(self._plan, path, self._snapshot(), with_code=False)

    @_method
    def loadExecutable(self, filename: files.FileName) -> None:
        """Take native code, and any weights, from a file that was saved by a session like this."""
        self._has_code |= executable.load(self._plan, filename)

    def getCycleCount(self, id: str = "") -> int:
        """The nanoseconds that the latest run took on the host. There are no IPU cycles."""
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be true to get a count."
            )
        if self._nanoseconds is None:
            raise popart_runtime_error("Must call run before getCycleCount.")
        kind = Instrumentation.Inner if id.startswith("inner_ipu_") else Instrumentation.Outer
        if kind not in self._options.hardwareInstrumentations or (
            id and kind == Instrumentation.Outer
        ):
            raise popart_runtime_error(
                f"There is no count named '{id}'. "
                "Make sure you have set SessionOption::hardwareInstrumentations correctly."
            )
        layout = self._plan.layout
        parts = layout.iterations * layout.accumulation if kind == Instrumentation.Inner else 1
        return self._nanoseconds // parts

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """The compiled program's backend, size and memory, as text."""
        self._require_report()
        return f"Session {self._name}\n{executable.summary(self._engine)}"

    def getSerializedGraph(self) -> bytes:
        """The operators of the compiled program, as text."""
        self._require_report()
        return "\n".join(str(each.graph) for each in self._engine.step.program.segments).encode()

    def getReport(self) -> None:
        """Not available: a PopVision report describes an IPU."""
        self._require_report()
        raise popart_runtime_error(
            "There is no PopVision report without an IPU. Use getSummaryReport."
        )

    def updateEngineCache(self) -> None:
        """Has no effect: the cache is read when it is needed."""

    @_method
    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every process of a distributed job the weights and optimizer state of one."""
        if self._plan.layout.processes > 1:
            self._weights.broadcast(rootRank)

    def checkInplacingAmbiguity(self) -> None:
        """Has no effect, as no op works in place."""

    def _program(self, handle: str) -> Runner:
        offers = self._options.createImplicitPipeliningFwdOnlyProgram and self._plan.is_training
        if not offers or handle != FORWARD_ONLY:
            raise popart_runtime_error(f"Program {handle} not found.")
        return self._plan.forward_only()

    def _snapshot(self) -> Mapping[str, torch.Tensor]:
        if self._prepared and not self._needs_weights:
            self._weights.from_device()
        return {id: held.value for id, held in self._weights.held.items() if held.slot}

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                f"Devicex::prepare() must be called before Devicex::{method} is called."
            )

    def _require_changeable(self, method: str) -> None:
        if self._options.constantWeights and not self._plan.is_training:
            raise popart_runtime_error(
                f"Cannot call {method} when constantWeights is set. Set `constantWeights` to False "
                "in the `SessionOption`s when initialising the session to enable this behaviour."
            )

    def _require_report(self) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                "Session must have been prepared before a report can be fetched"
            )
        if self._device.type == DeviceType.Cpu:
            raise poplar_exception("Profiling is disabled for current device type.")

    def _uses_seed(self, method: str) -> bool:
        is_random = randomness.is_random(self._engine)
        if not is_random:
            _log.warn(f"{method} was called, but the model draws no random numbers.")
        return is_random

    def _moves_random_state(self, method: str) -> bool:
        if not self._options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error("Set enableLoadAndOffloadRNGState to use the random state.")
        self._require_prepared(method)
        return not self._is_synthetic


class InferenceSession(Session):
    """Runs a model forwards. `fnModel` is a serialised ONNX model or the name of a file."""

    def __init__(
        self,
        fnModel: files.Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        plan = Plan(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions)
        super().__init__(plan, deviceInfo, name)


class TrainingSession(Session):
    """Trains a model's float initializers to lower the tensor `loss`, which has one element."""

    def __init__(
        self,
        fnModel: files.Source,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str) or not isinstance(optimizer, Optimizer):
            raise TypeError("TrainingSession takes the id of the loss, then a popart optimizer.")
        plan = Plan(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, loss, optimizer
        )
        super().__init__(plan, deviceInfo, name)

    def getTensorIds(self) -> set[str]:
        """The same as `getAllTensorIds`."""
        return self.getAllTensorIds()

    @_method
    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Use new hyper-parameters from the next update on. The optimizer's state is kept."""
        self._plan.replace_optimizer(optimizer)
