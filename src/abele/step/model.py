"""What a front end tells the engine about a model and how to run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Variable:
    """A weight or a buffer, as one replica sees it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    groups: tuple[tuple[int, ...], ...] | None = None
    """The replicas that share a value and sum their gradients, if not all of them."""


@dataclass(frozen=True)
class Input:
    """One micro-batch of an input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    broadcast: bool = False
    """Whether all replicas read the same micro-batch."""
    requires_grad: bool = False


class Gradient(NamedTuple):
    """One micro-batch's gradient of `tensor`, times the loss scale. It must require a gradient."""

    tensor: Tensor


class Updated(NamedTuple):
    """A weight, or one of its moments, after the iteration's update."""

    weight: str
    moment: str | None = None


class Accumulated(NamedTuple):
    """A replica's accumulated gradient of a weight, this micro-batch included."""

    weight: str


class Scaling(Enum):
    """What automatic loss scaling can report."""

    SCALE = auto()  # The loss scale that this micro-batch uses.
    COUNTS = auto()  # A replica's small and large gradient elements, so far in this update.


Source = Tensor | Gradient | Updated | Accumulated | Scaling


class Keep(Enum):
    """Which of a call's micro-batches an output reports."""

    ALL = auto()
    LAST = auto()
    SUM = auto()


class Output(NamedTuple):
    source: Source
    keep: Keep = Keep.ALL
    period: int = 1
    """With `Keep.ALL`, report only the last of each `period` micro-batches."""


class Forward(NamedTuple):
    outputs: Sequence[Output]
    loss: Tensor | None = None
    """A tensor of one element, if the model is being trained."""
    tracked: Sequence[Tensor] = ()
    """The tensors whose gradients steer an automatic loss scale, if not the weights."""


@dataclass(frozen=True)
class Model:
    """`forward(variables, inputs)` runs once, on tensors without data.

    Changes that it makes in place to the variables last from one micro-batch to the next.
    """

    forward: Callable[[Mapping[str, Tensor], Sequence[Tensor]], Forward]
    variables: Mapping[str, Variable]
    inputs: Sequence[Input]
