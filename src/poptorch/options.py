"""`Options`: how a model is compiled and run, and how a `DataLoader` sizes its batches."""

import operator
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from poptorch._config import option_files
from poptorch._config.option_groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from poptorch._config.option_store import OptionStore, member, whole_number
from poptorch._config.strategies import (
    ExecutionStrategy,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from poptorch._errors import ConfigFileError
from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]

_FilePath = str | os.PathLike[str]


class _Anchor(NamedTuple):
    """A value of `Options.anchored_tensors`. With no mode of its own it takes the executor's."""

    long_name: str
    output_mode: OutputMode | None
    output_return_period: int


class Options(OptionStore):
    """The settings of a model and its loader. Setters chain, and values read as attributes.

    Giving options to a model or a `DataLoader` freezes them; `clone()` makes a copy to change.
    """

    def __init__(self) -> None:
        super().__init__(
            anchored_tensors={},
            auto_round_num_ipus=False,
            available_memory_proportion={},
            broadcast_buffers=True,
            connection_type=ConnectionType.Always.value,
            device_iterations=1,
            input_cgt=CommGroupType.Consecutive,
            input_group_size=1,
            log_cycle_count=False,
            log_dir=".",
            max_repeat_logs=4,
            module_namescope_enabled=True,
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            relax_optimizer_checks=False,
            replication_factor=1,
            show_compilation_progress_bar=True,
            source_location_excludes=[],
            sync_pattern=SyncPattern.Full.value,
        )
        self._popart = _PopartOptions()
        self._training = _TrainingOptions(self._popart)
        self._precision = _PrecisionOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._jit = _JitOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._apply_environment()

    def _apply_environment(self) -> None:
        if folder := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(folder)
        if text := os.environ.get("POPTORCH_DEFAULT_OPTIONS", "").strip():
            try:
                self.from_json(text)
            except Exception as error:
                error.add_note(f"While applying POPTORCH_DEFAULT_OPTIONS={text}")
                raise

    @property
    def Training(self) -> _TrainingOptions:
        """How gradients become updates."""
        return self._training

    @property
    def Precision(self) -> _PrecisionOptions:
        """Floating-point behaviour."""
        return self._precision

    @property
    def Distributed(self) -> _DistributedOptions:
        """This process's place in a job of several."""
        return self._distributed

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        """An IPU's memory layout. Stored; it has no effect here."""
        return self._tensor_locations

    @property
    def Jit(self) -> _JitOptions:
        """Deprecated."""
        return self._jit

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    def deviceIterations(self, device_iterations: int) -> Self:
        """Run this many iterations in each call. In training, each is one update."""
        return self._store(device_iterations=whole_number("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        """Run this many copies of the model in this process, each on its own micro-batches."""
        return self._store(replication_factor=whole_number("replicationFactor", replication_factor))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Give the same input to each group of this many replicas."""
        kind = member("input_group_type", input_group_type, CommGroupType)
        if kind is CommGroupType.All:
            raise ValueError(
                "input_group_type cannot be CommGroupType.All. Use CommGroupType.Consecutive "
                "with the replication factor as the group size."
            )
        size = 1
        if kind is not CommGroupType.NoGrouping:
            size = whole_number("input_group_size", input_group_size)
        if self.replication_factor % size:
            raise ValueError(
                f"input_group_size ({size}) must divide the replication factor "
                f"({self.replication_factor}). Call replicationFactor() first."
            )
        return self._store(input_group_size=size, input_cgt=kind)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """With False, let each replica change its own copy of the model's buffers."""
        return self._store(broadcast_buffers=bool(broadcast_buffers))

    def updatableNamedBuffers(self, buffers: Iterable[str]) -> Self:
        """Name the buffers that `copyNamedBuffersToDevice()` copies."""
        names = [buffers] if isinstance(buffers, str) else list(buffers)
        return self._store_popart(updatableNamedBuffers=names)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Choose the micro-batches whose outputs are returned. EveryN needs the period."""
        period = _period_for(output_mode, output_return_period)
        return self._store(output_mode=output_mode.value, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        """Whether the output mode is still left to the kind of model."""
        return bool(self.output_mode == OutputMode.Default)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Self:
        """Make the tensor `long_name` readable after a call, as `getAnchoredTensor(short_name)`."""
        if output_mode is OutputMode.Default:
            output_mode = None
        period = 1 if output_mode is None else _period_for(output_mode, output_return_period)
        anchor = _Anchor(long_name, output_mode, period)
        return self._store(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the model's random numbers, and also call `torch.manual_seed`."""
        self._store(random_seed=operator.index(random_seed))
        torch.manual_seed(random_seed)
        return self

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        """Say how the model's blocks are gathered into stages or phases."""
        self.checkIsFrozen("execution strategy")
        if not isinstance(strategy, ExecutionStrategy):
            raise AssertionError(
                f"Expected a strategy such as poptorch.ShardedExecution(), but got {strategy!r}."
            )
        self._execution_strategy = strategy
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Accept a model whose device count is not a power of two."""
        return self._store(auto_round_num_ipus=bool(auto_round_num_ipus))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """Choose when the executor takes its devices."""
        kind = member("connection_type", connection_type, ConnectionType)
        return self._store(connection_type=kind.value)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Only compile, and never take a device."""
        version = whole_number("ipu_version", ipu_version)
        return self._store(connection_type=ConnectionType.Never.value, ipu_version=version)

    def useIpuId(self, ipu_id: int) -> Self:
        """Take this device of the pool, and the ones after it if the model needs several."""
        return self._store(ipu_id=whole_number("ipu_id", ipu_id, least=0))

    def useIpuModel(self, use_model: bool) -> Self:
        """With True, run on the host without taking a device. This beats the environment."""
        return self._store(use_model=bool(use_model))

    def enableExecutableCaching(self, path: _FilePath | None) -> Self:
        """Keep compiled programs in the folder `path`. `None` turns that off."""
        if path is None:
            return self._store_popart(enableEngineCaching=False)
        return self._store_popart(cachePath=os.fspath(path), enableEngineCaching=True)

    @property
    def cache_path(self) -> str | None:
        """The folder given to `enableExecutableCaching`, if caching is on."""
        stored = self._popart.options
        return stored.get("cachePath") if stored.get("enableEngineCaching") else None

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Run on noise instead of the inputs, to time a model alone. Outputs mean nothing."""
        return self._store_popart(syntheticDataMode=2 if enabled else 0)

    @property
    def synthetic_data(self) -> bool:
        """Whether inputs are replaced by synthetic data."""
        return bool(int(self._popart.options.get("syntheticDataMode", 0)))

    def enableProfiling(self, profile_dir: _FilePath | None = None) -> Self:
        """Write a profile under `profile_dir`, or under the current folder."""
        return self._store(profile_dir=os.fspath(profile_dir or "."))

    def modelName(self, name: str) -> Self:
        """Name the model in its profile."""
        return self._store(model_name=str(name))

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Time each call, for `cycleCount()`."""
        return self._store(log_cycle_count=bool(log_cycle_count))

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Show progress on a terminal while a call waits for the compiler."""
        return self._store(show_compilation_progress_bar=bool(show))

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Report an optimizer's unexpected attributes at DEBUG instead of warning."""
        return self._store(relax_optimizer_checks=bool(relax))

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        """Stored, with "IPU0" as 0 and so on; it has no effect here."""
        proportions = {}
        for key, proportion in available_memory_proportion.items():
            named = re.fullmatch(r"IPU(\d+)", str(key))
            if not named:
                raise AssertionError(f'Keys must be "IPU0", "IPU1" and so on, not {key!r}.')
            proportions[int(named[1])] = proportion
        return self._store(available_memory_proportion=proportions)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """Stored; it has no effect here."""
        return self._store(sync_pattern=member("sync_pattern", sync_pattern, SyncPattern).value)

    def enableStableNorm(self, enabled: bool) -> Self:
        """Stored; it has no effect here."""
        return self._store_popart(enableStableNorm=bool(enabled))

    def logDir(self, log_dir: _FilePath) -> Self:
        """Stored; it has no effect here."""
        return self._store(log_dir=os.fspath(log_dir))

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """Stored; it has no effect here."""
        count = 2**64 - 1 if max_lines is None else whole_number("max_lines", max_lines, least=0)
        return self._store(max_repeat_logs=count)

    def disableModuleNamescope(self) -> Self:
        """Stored; it has no effect here."""
        return self._store(module_namescope_enabled=False)

    def sourceLocationExcludes(self, excludes: Iterable[str]) -> Self:
        """Stored; it has no effect here."""
        return self._store(source_location_excludes=list(excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Stored; it has no effect here."""
        return self.sourceLocationExcludes([*self.source_location_excludes, *excludes])

    def loadFromFile(self, filepath: _FilePath) -> Self:
        """Apply a file with one setter call on each line, such as `deviceIterations(4)`."""
        option_files.apply_file(self, Path(filepath))
        return self

    def from_json(self, string: str) -> Self:
        """Apply a JSON object such as `{"Training.gradientAccumulation": 4}`."""
        option_files.apply_json(self, string)
        return self

    def toDict(self) -> dict[str, Any]:
        """Every setting in one flat dict, the groups' included. The output mode must be chosen."""
        if self.defaultOutputMode():
            raise AssertionError("Choose an output mode with outputMode() before calling toDict().")
        return {
            **self._values,
            **self.Training.toDict(),
            **self.Distributed.toDict(),
            **self.TensorLocations.toDict(),
            **self._popart.options,
            "execution_mode": self._execution_strategy._execution_mode,
        }

    def _store_popart(self, **values: Any) -> Self:
        for key, value in values.items():
            self._popart.set(key, value)
        return self

    def _shown(self) -> dict[str, Any]:
        return {
            **self._values,
            "Training": self.Training,
            "Distributed": self.Distributed,
            "TensorLocations": self.TensorLocations,
            "_Popart": self._popart,
            "execution_strategy": self._execution_strategy,
        }


def _period_for(mode: OutputMode, period: int | None) -> int:
    every_n = member("output_mode", mode, OutputMode) is OutputMode.EveryN
    if every_n and (period is None or period <= 0):
        raise AssertionError(f"EveryN needs a positive output_return_period, but it is {period}.")
    return 1 if period is None else whole_number("output_return_period", period, least=0)
