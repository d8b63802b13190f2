"""A step as the runtime and the backends see it: slots, segments, cuts and phases.

A segment's graph is functional and has value semantics: no node changes another, and strides mean
nothing, so a backend may lay any value out as it likes. Its nodes are placeholders, operator
overloads (`aten`, `abele.ops`, custom ops), `operator.getitem` and the output. Each has
`meta["val"]`, which gives the shape and dtype of its result, and may have `meta["scope"]` (the
layer's path) and `meta["source"]` (the user's line). A node that `graph.has_effect` must run,
in order, even when nothing uses its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import fx

from abele.ir.frame import Frame
from abele.ir.slots import Place, Slot


@dataclass(frozen=True)
class Segment:
    """Work that one replica does without outside help.

    Placeholder i is the slot `reads[i]`, and output i is stored in the slot `writes[i]`. The graph
    sees the old contents of every slot. If an `atomic` one fails, the slots that it both reads and
    writes are as they were.
    """

    graph: fx.Graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    atomic: bool = True


Steps = tuple["int | Cut", ...]
"""Work to do in order: segments, by their index in the program, and cuts."""


class NativeCut(Protocol):
    """A cut that native code makes by itself."""

    address: int
    """Where the structure that describes it is."""

    def raise_any_error(self) -> None: ...


@dataclass(frozen=True)
class Cut:
    """Work that the runtime does between segments, for all the places in lockstep at once.

    `run` takes the frame, those places, and a function that runs nested steps at some places.
    """

    name: str
    run: Callable[[Frame, Sequence[Place], Callable[[Steps, Sequence[Place]], None]], None]
    natively: Callable[[Frame], NativeCut | None] = lambda _: None
    """How native code can do the same on a frame, if it now can."""


@dataclass(frozen=True)
class Phase:
    """A part of an iteration: for each micro-batch, each step runs for each replica in turn."""

    steps: Steps
    micro_batches: int = 1
    replicas: int = 1

    @cached_property
    def has_cuts(self) -> bool:
        return any(isinstance(step, Cut) for step in self.steps)


@dataclass(frozen=True)
class Program:
    """One iteration, which is its phases in order."""

    slots: tuple[Slot, ...]
    segments: tuple[Segment, ...]
    phases: tuple[Phase, ...]

    @cached_property
    def has_cuts(self) -> bool:
        return any(phase.has_cuts for phase in self.phases)

    def pieces(self, index: int, iterations: int) -> int:
        """How many pieces of a slot that many iterations use."""
        micro_batches = max(phase.micro_batches for phase in self.phases)
        last = iterations - 1, micro_batches - 1, max(phase.replicas for phase in self.phases) - 1
        return 1 + sum(step * at for step, at in zip(self.slots[index].steps, last, strict=True))
