"""What a capture leaves: the checks, the program, and the Python that follows the program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.capture.shapes import Geometry
from abele.ir.program import Program

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Line = tuple[str, int]


class Routine(NamedTuple):
    """A program whose first slots are given by address in each call, and whose next are numbers."""

    program: Program
    fixed: dict[int, Tensor]
    addressed: int
    numbers: int
    gpu: torch.device | None = None
    """Where it runs, unless that is the CPU."""
    devices: tuple[torch.device, ...] = ()
    """For one on a GPU, the device of each address."""


class Backward(NamedTuple):
    """How to differentiate, outside the call, some results that share a part of their history."""

    routine: Routine
    """It takes the kept tensors and then the gradients of `chosen`, and fills `grads`."""
    outputs: tuple[int, ...]
    chosen: tuple[int, ...]
    """Those of `outputs`, by position, whose gradients the routine takes."""
    leaves: tuple[int, ...]
    """The variables that hold the tensors from outside which they depend on."""
    parents: tuple[int, ...]
    """The other outputs that they are computed from. The routine stops at these."""
    kept: tuple[int, ...]
    """The addressed slots of the forward routine that it reads."""
    grads: tuple[Geometry | None, ...]
    """For the leaves, and then the parents."""


class Loop(NamedTuple):
    """How to make many calls without Python between them."""

    routine: Callable[[], Routine] | None
    """Makes one that fills only the outputs that are returned, unless the plan's own does."""
    outputs: tuple[Geometry, ...]
    leaves: tuple[int | None, ...]
    """For each leaf of the result, its output, or None if it is the same in every call."""


class Reason(NamedTuple):
    """Why some calls run eagerly."""

    text: str
    line: Line | None = None
    passing: bool = False
    """Whether it holds only for a call that sets something up, so that nobody need be told."""


@dataclass(frozen=True)
class Matcher:
    match: Callable[[Any, Args, Kwargs], Any]
    """Gives a call's (tensors, numbers, variables), or else the number of the failed check."""
    labels: list[str]
    """What each check is about."""
    assumptions: frozenset[str]
    """The messages of the faults which mean that the data took another path."""
    shapes: list[tuple[str, Geometry]]


@dataclass(frozen=True)
class Refused(Matcher):
    reason: Reason
    by_error: bool
    """Whether an exception ended the capture. It may be the step's own."""


@dataclass(frozen=True)
class Plan(Matcher):
    routine: Routine
    """Its addressed slots are the call's tensors, the draws and the outputs."""
    sizes: tuple[int, ...]
    """The bytes that each of the call's tensors stands for."""
    written: tuple[bool, ...]
    draws: tuple[Callable[[], Tensor], ...]
    generators: tuple[torch.Generator, ...]
    outputs: tuple[Geometry, ...]
    reusable: tuple[tuple[int, int], ...]
    """Outputs that become a gradient, each with the variable whose old one may hold it."""
    spent: tuple[tuple[int, str], ...]
    """Outputs whose history is used up, each with the error that a backward pass raises."""
    finish: Callable[..., Any]
    """Takes the variables and the outputs, makes the step's writes, and gives its result."""
    places: Callable[..., Any]
    """Takes the variables, and gives the places that a call writes: in Python, then tensors."""
    place_labels: tuple[str, ...]
    backwards: tuple[Backward, ...]
    """Each comes after those of its parents."""
    positions: dict[int, tuple[int, bool]]
    """For an output with a gradient: where it is among the tensors that are returned and stored,
    and whether what is there is only a view of it."""
    autocast: tuple[tuple[str, torch.dtype, bool], ...]
    """For each type of device in use, the arguments of `torch.autocast`."""
    loop: Loop | None
    slot_names: list[tuple[str, str]]
    """The name and the kind of each addressed slot, if a profile is wanted."""
