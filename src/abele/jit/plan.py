"""What a capture leaves: the checks, the program and the Python that follows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.capture.shapes import Geometry
from abele.ir.program import Program


class Routine(NamedTuple):
    """A program whose first slots are given by address in each call, and whose next are numbers."""

    program: Program
    fixed: dict[int, Tensor]
    addressed: int
    numbers: int = 0


class Backward(NamedTuple):
    """How to differentiate a call's results outside it."""

    routine: Routine
    """It takes the kept tensors and then the gradients of `chosen`, and fills `grads`."""
    live: tuple[int, ...]
    """The outputs that have a gradient."""
    chosen: tuple[int, ...]
    """Those of `live`, by position, whose gradients the routine takes."""
    leaves: tuple[int, ...]
    """The variables that hold the tensors which those outputs depend on."""
    kept: tuple[int, ...]
    """The addressed slots of the forward routine that it reads."""
    grads: tuple[Geometry | None, ...]
    inner: tuple[int, ...]
    """Those of `live` that others of them are computed from."""
    positions: tuple[int | None, ...]
    """Where each of `live` is among the tensors that the call returns and stores."""
    autocast: tuple[torch.dtype, bool]


@dataclass
class Plan:
    match: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    """Gives the call's (tensors, numbers, variables), or else the number of the failed check."""
    labels: list[str]
    assumptions: frozenset[str] = frozenset()
    """The messages of the faults which mean that the data took another path."""
    refusal: tuple[str, tuple[str, int] | None] | None = None
    """Why calls that match cannot be compiled, and where. The rest is then unused."""
    shapes: list[tuple[str, Geometry]] = field(default_factory=list)
    routine: Routine | None = None
    sizes: tuple[int, ...] = ()
    """The bytes that each of the call's tensors stands for."""
    written: tuple[bool, ...] = ()
    draws: tuple[Callable[[], Tensor], ...] = ()
    generators: tuple[torch.Generator, ...] = ()
    outputs: tuple[Geometry, ...] = ()
    reusable: tuple[tuple[int, int], ...] = ()
    """Outputs that become a gradient, each with the variable whose old one may hold it."""
    spent: tuple[tuple[int, str], ...] = ()
    """Outputs whose history is used up, each with the error that a backward pass raises."""
    finish: Callable[..., Any] = print
    """Takes the variables and the outputs, makes the step's writes, and gives its result."""
    places: Callable[..., Any] = print
    """Takes the variables, and gives every place that a call writes."""
    stores: int = 0
    """How many of those are in Python objects. The rest are tensors' elements."""
    place_labels: tuple[str, ...] = ()
    backward: Backward | None = None
    loop: "Loop | None" = None


class Loop(NamedTuple):
    """How to run many calls without Python between them."""

    routine: Callable[[], Routine] | None
    """Makes one that fills only the outputs that are returned, unless the plan's own does."""
    outputs: tuple[Geometry, ...]
    leaves: tuple[int | None, ...]
    """For each leaf of the result, its output, or None if it is the same in every call."""
