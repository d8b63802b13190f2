"""Which IPU each block of a model asks for, and whether the options allow that layout.

Placement never changes a result. It decides how many devices an executor leases, and where a
pipeline's stages begin.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor, fx

from abele.capture import current, enter_stage
from abele.capture.origin import Origin
from abele.ir.graph import ancestors
from poptorch._config.strategies import is_pipelined
from poptorch._device.attachment import uses_ipu_model
from poptorch._errors import Error
from poptorch._logging import logger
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
        self._pipelined = is_pipelined(self._strategy)
        self._auto_ids = itertools.count()
        self._automatic_stages: dict[str, int] = {}
        self._ipus = [0]  # Each IPU in turn that the model moves to.
        self._block_id = ""
        self._last_in_block: fx.Node | None = None  # Set between the end of a block and the next.
        self._outside: dict[fx.Node, str] = {}  # Ops in no block, with the block before each.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the blocks opened inside, while a capture is going on."""
        token = _current.set(self)
        self._enter_stage()
        try:
            yield
            self._note_ops_outside_blocks()
        finally:
            _current.reset(token)

    def restart_auto_ids(self) -> None:
        """Call the next unnamed block "0"."""
        self._auto_ids = itertools.count()

    def open(self, user_id: object, ipu_id: int | None) -> None:
        """Start a block, which ends the one before."""
        self._note_ops_outside_blocks()
        self._block_id = str(next(self._auto_ids) if user_id is None else user_id)
        ipu = self._ipu_of(self._block_id, ipu_id)
        if ipu != self._ipus[-1]:
            self._ipus.append(ipu)
            self._enter_stage()

    def close(self) -> None:
        """End the current block, so that no op may run until the next one starts."""
        tape = current().tape
        # A block inside the body of a loop or branch lasts until the body's own op is recorded.
        if self._last_in_block is None and len(tape.levels) == 1:
            self._last_in_block = next(iter(reversed(tape.graph.nodes)), None)

    def check(self, results: Sequence[Tensor]) -> int:
        """The number of devices that all local replicas need, if the options allow the layout."""
        self._refuse_ops_outside_blocks(results)
        per_replica = max(self._ipus) + 1
        count: int = per_replica * self._options.replication_factor
        if count > _MOST_IPUS:
            raise Error(
                f"Too many IPUs requested ({count}). Experiments that need more than "
                f"{_MOST_IPUS} IPUs require distributed execution."
            )
        self._check_power_of_two(per_replica)
        if self._pipelined:
            self._check_pipeline_fills(len(self._ipus))
        return count

    def _enter_stage(self) -> None:
        if self._pipelined:
            enter_stage(len(self._ipus) - 1)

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

    def _note_ops_outside_blocks(self) -> None:
        last, self._last_in_block = self._last_in_block, None
        if last is not None:
            since = itertools.takewhile(lambda node: node is not last, reversed(last.graph.nodes))
            self._outside |= dict.fromkeys(reversed(list(since)), self._block_id)

    def _refuse_ops_outside_blocks(self, results: Sequence[Tensor]) -> None:
        if not self._outside:
            return
        recorder = current()
        needed = ancestors([recorder.node(tensor) for tensor in results])
        for node, block_id in self._outside.items():
            if node in needed and not recorder.tape.is_static(node):
                origin = Origin.of(node)
                raise Error(
                    f"No active Block: an op{origin} comes after the end of block {block_id!r}. "
                    "Move it into a block, or open the block with Block.start()."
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
