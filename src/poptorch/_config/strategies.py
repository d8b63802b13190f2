"""Execution strategies: how a model's blocks are gathered into stages and phases."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

from poptorch._config.option_store import member, whole_number
from poptorch._errors import Error
from poptorch.enums import AutoStage, Liveness


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str):
        if not all(isinstance(block_id, str) for block_id in block_ids):
            raise AssertionError(f"Block ids must be strings, but Stage was given {block_ids!r}.")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        """The ids of the blocks in this stage."""
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Run this stage on IPU number `ipu`, whatever its blocks ask for."""
        self._ipu = whole_number("ipu", ipu, least=0)
        return self

    def __repr__(self) -> str:
        placed = "" if self._ipu is None else f".ipu({self._ipu})"
        return f"Stage({_listed(self._blocks)}){placed}"


class Phase:
    """Stages that run at the same time. Block ids in place of stages make a single stage."""

    def __init__(self, *arg: Any):
        parts = [part for item in arg for part in _spread(item)]
        if all(isinstance(part, Stage) for part in parts):
            self.stages: list[Stage] = parts
        elif all(isinstance(part, str) for part in parts):
            self.stages = [Stage(*parts)]
        else:
            raise AssertionError(f"A Phase takes either Stages or block ids, but got {parts!r}.")

    def stage(self, idx: int) -> Stage:
        """The stage at position `idx`."""
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        """Give each stage its IPU."""
        if len(ipus) != len(self.stages):
            raise AssertionError(
                f"The phase has {len(self.stages)} stages, but {len(ipus)} IPUs were given."
            )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)

    def __repr__(self) -> str:
        return f"Phase({_listed(self.stages)})"


class ExecutionStrategy:
    """What every strategy has: stages that are found by the ids of their blocks."""

    _execution_mode: ClassVar[int]
    _auto_stage: AutoStage | None = None

    def __init__(self, stages: Sequence[Stage]):
        self._stages = list(stages)
        self._stage_of: dict[str, Stage] = {}
        for stage in stages:
            for block_id in stage.blocks:
                if self._stage_of.setdefault(block_id, stage) is not stage:
                    raise AssertionError(
                        f"Block {block_id!r} is associated with more than one stage."
                    )

    def stage(self, block_id: str) -> Stage:
        """The stage that holds the block."""
        if block_id not in self._stage_of:
            raise AssertionError(
                f"Unknown Block {block_id!r}: the execution strategy lists {list(self._stage_of)}."
            )
        return self._stage_of[block_id]

    def _ipu_of(self, block_id: str, ipu_id: int | None) -> int:
        """Where a listed block runs: its stage's choice comes before its own."""
        stage = self.stage(block_id)
        choices = (stage._ipu, ipu_id, self._default_ipu(stage))
        return next(ipu for ipu in choices if ipu is not None)

    def _default_ipu(self, stage: Stage) -> int:
        return self._stages.index(stage)


class PipelinedExecution(ExecutionStrategy):
    """Stages that work on different micro-batches at once. This is the default strategy.

    It takes nothing, one `AutoStage`, or for each stage a `Stage`, a block id or a list of ids.
    """

    _execution_mode = 0

    def __init__(self, *args: Any):
        if not args or (len(args) == 1 and isinstance(args[0], AutoStage)):
            self._auto_stage = args[0] if args else AutoStage.SameAsIpu
            args = ()
        super().__init__([arg if isinstance(arg, Stage) else Stage(*_spread(arg)) for arg in args])

    def __repr__(self) -> str:
        auto = self._auto_stage
        inside = _listed(self._stages) if auto is None else f"AutoStage.{auto.name}"
        return f"{type(self).__name__}({inside})"


class ShardedExecution(PipelinedExecution):
    """Stages that run one after another on each micro-batch."""

    _execution_mode = 1


class _PhasedExecution(ExecutionStrategy):
    _execution_mode = 2

    def __init__(self, *phases: Any):
        if not phases:
            raise AssertionError(f"{type(self).__name__} needs at least one phase.")
        self._phases = [phase if isinstance(phase, Phase) else Phase(phase) for phase in phases]
        self._separate_backward_phase = False
        self._liveness = Liveness.AlwaysLive
        super().__init__([stage for phase in self._phases for stage in phase.stages])

    def phase(self, phase: int) -> Phase:
        """The phase at position `phase`."""
        if phase not in range(len(self._phases)):
            raise AssertionError(f"There is no phase {phase!r} among {len(self._phases)}.")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """Stored; it has no effect here."""
        self._separate_backward_phase = bool(use)
        return self

    def _phase_number(self, stage: Stage) -> int:
        return next(number for number, phase in enumerate(self._phases) if stage in phase.stages)

    def _default_ipu(self, stage: Stage) -> int:
        return self._phases[self._phase_number(stage)].stages.index(stage)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({_listed(self._phases)}, liveness={self._liveness.name}, "
            f"separate_backward_phase={self._separate_backward_phase})"
        )


class SerialPhasedExecution(_PhasedExecution):
    """Phases that take turns on the same IPUs.

    Each argument is a `Phase`, a `Stage`, a block id, or a list of stages or of ids.
    """

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """Stored; it has no effect here."""
        self._liveness = member("liveness", liveness, Liveness)
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Phases that alternate between the even IPUs and the odd ones.

    Each argument is a `Phase`, a `Stage`, a block id, or a list of stages or of ids.
    """

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """Stored; it has no effect here."""
        self._liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def _default_ipu(self, stage: Stage) -> int:
        return 2 * super()._default_ipu(stage) + self._phase_number(stage) % 2

    def _ipu_of(self, block_id: str, ipu_id: int | None) -> int:
        ipu = super()._ipu_of(block_id, ipu_id)
        phase = self._phase_number(self.stage(block_id))
        if ipu % 2 != phase % 2:
            raise Error(
                f"Block {block_id!r} is in phase {phase} and on IPU {ipu}, but in parallel phased "
                "execution even phases must run on even IPUs and odd phases on odd IPUs."
            )
        return ipu


def is_pipelined(strategy: ExecutionStrategy) -> bool:
    """Whether its stages work on different micro-batches at once."""
    return isinstance(strategy, PipelinedExecution) and not isinstance(strategy, ShardedExecution)


def _spread(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(repr, items))
