"""Which IPU each block of a model asks for, and whether the options allow that layout.

Placement never changes a result. It decides how many devices an executor leases.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from poptorch._attachment import uses_ipu_model
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch._strategies import PipelinedExecution, ShardedExecution
from poptorch.enums import AutoStage, ConnectionType
from poptorch.options import Options

_MOST_IPUS = 64

_current: ContextVar["Placement | None"] = ContextVar("placement", default=None)


def current_placement() -> "Placement | None":
    """The placement being recorded, while an executor runs a model's `forward`."""
    return _current.get()


class Placement:
    """The blocks that one run of `forward` opened."""

    def __init__(self, options: Options, training: bool):
        self._options = options
        self._strategy = options._execution_strategy
        self._training = training
        self._auto_ids = itertools.count()
        self._automatic_stages: dict[str, int] = {}
        self._ipus = [0]  # Each IPU in turn that the model moves to.
        self._op_count: Callable[[], int] = int
        self._block_id = ""
        self._ops_when_closed: int | None = None

    @contextlib.contextmanager
    def recording(self, op_count: Callable[[], int]) -> Iterator[None]:
        """Record the blocks opened inside. `op_count` tells how many ops have run so far."""
        self._op_count = op_count
        token = _current.set(self)
        try:
            yield
            self._refuse_ops_outside_blocks()
        finally:
            _current.reset(token)
            self._op_count = int

    def restart_auto_ids(self) -> None:
        """Call the next unnamed block "0"."""
        self._auto_ids = itertools.count()

    def open(self, user_id: object, ipu_id: int | None) -> None:
        """Start a block, which ends the one before."""
        self._refuse_ops_outside_blocks()
        self._ops_when_closed = None
        self._block_id = str(next(self._auto_ids) if user_id is None else user_id)
        ipu = self._ipu_of(self._block_id, ipu_id)
        if ipu != self._ipus[-1]:
            self._ipus.append(ipu)

    def close(self) -> None:
        """End the current block, so that no op may run until the next one starts."""
        if self._ops_when_closed is None:
            self._ops_when_closed = self._op_count()

    def check(self) -> int:
        """The number of devices that all local replicas need, if the options allow the layout."""
        per_replica = max(self._ipus) + 1
        count: int = per_replica * self._options.replication_factor
        if count > _MOST_IPUS:
            raise Error(
                f"Too many IPUs requested ({count}). Experiments that need more than "
                f"{_MOST_IPUS} IPUs require distributed execution."
            )
        self._check_power_of_two(per_replica)
        strategy = self._strategy
        if isinstance(strategy, PipelinedExecution) and not isinstance(strategy, ShardedExecution):
            self._check_pipeline_fills(len(self._ipus))
        return count

    def _ipu_of(self, block_id: str, ipu_id: int | None) -> int:
        if self._strategy._auto_stage is None:
            return self._strategy._ipu_of(block_id, ipu_id)
        stages = self._automatic_stages
        if self._strategy._auto_stage is AutoStage.AutoIncrement:
            stages.setdefault(block_id, len(stages) + 1)
        elif ipu_id is not None:
            stages.setdefault(block_id, ipu_id)
        elif block_id not in stages:
            raise AssertionError(
                f"AutoStage.SameAsIpu numbers stages by IPU, but no IPU was specified for block "
                f"{block_id!r}. Give it an ipu_id, or use AutoStage.AutoIncrement."
            )
        return stages[block_id] if ipu_id is None else ipu_id

    def _refuse_ops_outside_blocks(self) -> None:
        if self._ops_when_closed is not None and self._op_count() > self._ops_when_closed:
            raise Error(
                f"No active Block: the model computes something after block {self._block_id!r} "
                "has ended. Move that code into a block, or open the block with Block.start()."
            )

    def _check_power_of_two(self, used: int) -> None:
        reserved = 1 << (used - 1).bit_length()
        offline = self._options.connection_type == ConnectionType.Never
        if used == reserved or offline or uses_ipu_model(self._options):
            return
        if not self._options.auto_round_num_ipus:
            raise Error(
                f"The model specifies the use of {used} IPUs, however PopTorch must reserve a "
                f"minimum of {reserved} in order to allow the model to run, because PopTorch must "
                f"reserve a power of 2 or maximum of {_MOST_IPUS} IPUs per process. Please "
                "reconfigure your model to use a different number of IPUs or set "
                "poptorch.Options().autoRoundNumIPUs(True)."
            )
        logger.warning(
            "The model uses %d IPUs, which is not a power of 2. IPU hardware would reserve %d; "
            "here only the devices in use are taken.",
            used,
            reserved,
        )

    def _check_pipeline_fills(self, forward_stages: int) -> None:
        if not self._training:
            if self._options.device_iterations < forward_stages:
                raise Error(
                    "poptorch.Options().deviceIterations must be greater than or equal to the "
                    f"number of pipeline stages ({forward_stages}). Raise it, or use "
                    "poptorch.ShardedExecution."
                )
        elif self._options.Training.gradient_accumulation < 2 * forward_stages - 1:
            raise Error(
                "poptorch.Options().Training.gradientAccumulation must be greater than or equal "
                f"to the number of pipeline stages ({2 * forward_stages - 1}) when using "
                f"poptorch.PipelinedExecution. Please note that a model with {forward_stages} "
                f"pipeline stages in PopTorch will have an additional {forward_stages - 1} stages "
                "when training."
            )
