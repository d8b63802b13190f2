"""The memory that a program reads and writes, and the places at which it runs."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch


class Role(Enum):
    """Who fills a slot, and how long its contents last. The numbers are a part of saved digests."""

    STATE = auto()  # Lasts from call to call: weights, moments, hyper-parameters, constants.
    INPUT = auto()  # Bound to the caller's tensor for one call.
    OUTPUT = auto()  # Bound to a fresh tensor for one call.
    SCRATCH = auto()  # Carries a value from one segment or cut to another.
    BORROWED = auto()  # The caller's own tensor for one call, which may be updated in place.


class Place(NamedTuple):
    """One micro-batch of one replica, within a call."""

    iteration: int
    micro_batch: int
    replica: int


@dataclass(frozen=True)
class Slot:
    """Memory outside any segment: a stack of contiguous pieces, each of `shape`.

    The piece that a place uses is `place . steps`, so with all steps zero every place shares one.
    No two slots that a program writes overlap.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    steps: tuple[int, int, int] = (0, 0, 0)
