"""The names of a step's slots. Each has a kind, so no name of the user's can clash with one."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """What a slot is for. The values are part of the digests in stored files."""

    VARIABLE = "variable"
    COMMITTED = "committed"
    INPUT = "input"
    OUTPUT = "output"
    SEED = "seed"
    DRAWS = "draws"
    REPLICA = "replica"
    MOMENT = "moment"
    ACCUMULATOR = "accumulator"
    HYPER = "hyper"
    ROUNDINGS = "roundings"
    POSITION = "position"
    LOSS_SCALE = "loss scale"
    SCALE_COUNTS = "scale counts"
    SCALE_EXPONENT = "scale exponent"
    SCALE_AGE = "scale age"
    CARRIED = "carried"


class Name(NamedTuple):
    """Which slot is meant. Its text is the slot's label in the program."""

    kind: Kind
    parts: tuple[object, ...] = ()
    """What tells it from others of its kind."""

    def __str__(self) -> str:
        return "/".join(map(str, (self.kind, *self.parts)))


SEED = Name(Kind.SEED)
DRAWS = Name(Kind.DRAWS)
"""How many micro-batches have drawn random numbers."""
ROUNDINGS = Name(Kind.ROUNDINGS)
"""How many updates have been rounded stochastically."""
REPLICA = Name(Kind.REPLICA)
POSITION = Name(Kind.POSITION)
"""How many gradients an accumulator holds once this micro-batch's is added."""
LOSS_SCALE = Name(Kind.LOSS_SCALE)
SCALE_COUNTS = Name(Kind.SCALE_COUNTS)
"""How many tracked gradient elements of this update were small, and how many large."""
SCALE_STATE = SCALE_EXPONENT, SCALE_AGE = Name(Kind.SCALE_EXPONENT), Name(Kind.SCALE_AGE)
"""The power of two in an automatic loss scale, and the updates since it was due to change."""


def variable(name: str) -> Name:
    return Name(Kind.VARIABLE, (name,))


def moment(weight: str, which: str) -> Name:
    return Name(Kind.MOMENT, (which, weight))


def accumulator(weight: str) -> Name:
    return Name(Kind.ACCUMULATOR, (weight,))


def hyper(group: int) -> Name:
    return Name(Kind.HYPER, (group,))


def committed(slot: Name) -> Name:
    """The copy of a slot as the last finished update left it."""
    return Name(Kind.COMMITTED, (slot,))


def carried(index: int) -> Name:
    """A value that the latest micro-batch leaves for the update."""
    return Name(Kind.CARRIED, (index,))


def input_stream(index: int) -> Name:
    return Name(Kind.INPUT, (index,))


def output_stream(index: int) -> Name:
    return Name(Kind.OUTPUT, (index,))
