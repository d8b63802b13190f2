"""The groups of `Options`: Training, Precision, Distributed, TensorLocations, Jit and _Popart."""

import difflib
import os
from typing import Any, Self

import torch

from poptorch._config.option_store import Freezable, OptionStore, member, whole_number
from poptorch._config.popart_keys import POPART_KEYS
from poptorch._logging import logger
from poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType


class _PopartOptions(Freezable):
    """PopART's session options by name. Any key is stored, and most have no effect here."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> Self:
        """Store one session option, with a warning if PopTorch has none of that name."""
        self.checkIsFrozen(key)
        if key not in POPART_KEYS and key not in self.options:
            close = difflib.get_close_matches(str(key), POPART_KEYS, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            logger.warning("_Popart has no option %r, so setting it has no effect.%s", key, hint)
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, Any]) -> Self:
        """Store Poplar's engine options."""
        return self.set("engineOptions", dict(engine_options))

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        """Store which of PopART's graph rewrites are on. They have no effect here."""
        return self.set("patterns_level", level).set("patterns", dict(patterns))

    def _merge(self, key: str, **entries: str) -> None:
        self.set(key, {**self.options.get(key, {}), **entries})

    def __repr__(self) -> str:
        return repr(dict(sorted(self.options.items())))


class _TrainingOptions(OptionStore):
    """`Options.Training`: how gradients become updates."""

    def __init__(self, popart: _PopartOptions):
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )
        self._popart = popart

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Combine the gradients of this many micro-batches per replica into each update."""
        count = whole_number("gradientAccumulation", gradient_accumulation)
        return self._store(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Take the Mean (the default) or the Sum of the gradients in an update."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "reduction_type must be poptorch.ReductionType.Mean or "
                f"poptorch.ReductionType.Sum, but it is {reduction_type!r}."
            )
        return self._store(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        """Divide after summing (Post), or keep a Running mean, which cannot overflow."""
        strategy = member("The strategy", mean_reduction_strategy, MeanReductionStrategy)
        return self._store(meanAccumulationAndReplicationReductionStrategy=strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        """Adjust the loss scale after each update to keep half gradients in range."""
        self._popart.set("automaticLossScalingSettings.enabled", bool(enabled))
        return self

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """Stored; it has no effect here."""
        self._popart._merge("convolutionOptions", enableConvDithering=str(bool(enabled)).lower())
        return self

    @property
    def automatic_loss_scaling(self) -> bool:
        """Whether automatic loss scaling is on."""
        return bool(self._popart.options.get("automaticLossScalingSettings.enabled"))


class _PrecisionOptions(OptionStore):
    """`Options.Precision`: floating-point behaviour."""

    def __init__(self, popart: _PopartOptions):
        super().__init__()
        self._popart = popart

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Make a call fail on division by zero, overflow or an invalid operation."""
        self._popart.set("enableFloatingPointChecks", bool(enabled))
        return self

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Round half weights up or down at random, so that small updates count on average."""
        self._popart.set("enableStochasticRounding", bool(enabled))
        return self

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """Stored; it has no effect here."""
        if dtype not in (torch.half, torch.float):
            raise ValueError(f"The partials type must be torch.half or torch.float, not {dtype!r}.")
        name = "half" if dtype == torch.half else "float"
        self._popart.set("partialsTypeMatMuls", name)
        self._popart._merge("convolutionOptions", partialsType=name)
        return self

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        """Deprecated: it only logs a warning."""
        _deprecated("Precision.halfFloatCasting")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        """Deprecated: it only logs a warning."""
        if not isinstance(value, bool):
            raise ValueError(f"runningStatisticsAlwaysFloat takes a bool, not {value!r}.")
        _deprecated("Precision.runningStatisticsAlwaysFloat")
        return self

    @property
    def floating_point_exceptions(self) -> bool:
        """Whether floating-point exceptions are on."""
        return bool(self._popart.options.get("enableFloatingPointChecks"))

    @property
    def stochastic_rounding(self) -> bool:
        """Whether stochastic rounding is on."""
        return bool(self._popart.options.get("enableStochasticRounding"))


class _JitOptions(OptionStore):
    """`Options.Jit`: deprecated."""

    def traceModel(self, trace_model: bool) -> Self:
        """Deprecated: False only logs a warning, and True is refused."""
        if trace_model:
            raise ValueError("Models are no longer traced with torch.jit: remove traceModel(True).")
        _deprecated("Jit.traceModel")
        return self


class _DistributedOptions(OptionStore):
    """`Options.Distributed`: this process's place in a job of several."""

    def __init__(self) -> None:
        super().__init__()
        self._read("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Make this process number `process_id` of `num_processes`."""
        return self._place(process_id, num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Read the process count and this process's number from two environment variables."""
        return self._read(var_num_processes, var_process_id)

    def disable(self) -> Self:
        """Run alone, whatever the environment says."""
        return self._place(0, 1)

    @property
    def processId(self) -> int:
        """This process's number, from 0."""
        return int(self.distributed_process_id)

    @property
    def numProcesses(self) -> int:
        """The number of processes in the job."""
        return int(self.num_distributed_processes)

    def _read(self, count_variable: str, id_variable: str) -> Self:
        return self._place(_number_from(id_variable, 0), _number_from(count_variable, 1))

    def _place(self, process_id: int, num_processes: int) -> Self:
        index = whole_number("process_id", process_id, least=0)
        count = whole_number("num_processes", num_processes)
        if index >= count:
            raise ValueError(f"The process id is {index}, but it must be below the count, {count}.")
        return self._store(distributed_process_id=index, num_distributed_processes=count)


class TensorLocationSettings(OptionStore):
    """Where an IPU keeps a kind of tensor. Stored; it has no effect here."""

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        """Keep the tensors in the IPU's own memory. `None` leaves the choice open."""
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._store(onChip=int(use))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        """Spread each tensor over the replicas."""
        return self._store(useReplicatedTensorSharding=int(use))

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """Load the tensors through the IO tiles."""
        return self._store(useIOTilesToLoad=int(use))

    def useIOTilesToStore(self, use: bool = True) -> Self:
        """Keep the tensors on the IO tiles."""
        return self._store(useIOTilesToStore=int(use))

    def minElementsForOffChip(self, min_elements: int) -> Self:
        """Keep smaller tensors in the IPU's own memory."""
        return self._store(minElementsForOffChip=whole_number("min_elements", min_elements, 0))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        """Keep smaller tensors whole."""
        count = whole_number("min_elements", min_elements, 0)
        return self._store(minElementsForReplicatedTensorSharding=count)


class _TensorLocationOptions(OptionStore):
    """`Options.TensorLocations`: an IPU's memory layout. Stored; it has no effect here."""

    def numIOTiles(self, num_tiles: int) -> Self:
        """Set aside this many tiles for transfers."""
        if num_tiles not in range(32, 193, 2):
            raise AssertionError("numIOTiles must be an even number between 32 and 192.")
        return self._store(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        """Say where activations are kept."""
        return self._store(location_activation=_settings_of(location))

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        """Say where weights are kept."""
        return self._store(location_weight=_settings_of(location))

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        """Say where optimizer state is kept."""
        return self._store(location_optimizer=_settings_of(location))

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        """Say where gradient accumulators are kept."""
        return self._store(location_accumulator=_settings_of(location))


def _settings_of(location: TensorLocationSettings) -> dict[str, Any]:
    if not isinstance(location, TensorLocationSettings):
        raise AssertionError(f"Expected a poptorch.TensorLocationSettings, but got {location!r}.")
    return location.toDict()


def _number_from(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{variable} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else default


def _deprecated(name: str) -> None:
    logger.warning("[Deprecated] Options.%s does nothing, and the call can be removed.", name)
