"""The engine's random state as PopART's seed, and as its list of words."""

import operator
from collections.abc import Sequence

from abele.runtime.session import Session
from abele.step import names
from popart.errors import popart_runtime_error

_WORD = 1 << 32
_SLOTS = (names.SEED, names.DRAWS, names.ROUNDINGS)


def is_random(engine: Session) -> bool:
    """Whether the program draws any random numbers."""
    counters = {engine.step.index.get(name) for name in _SLOTS[1:]}
    return any(counters.intersection(each.writes) for each in engine.step.program.segments)


def set_seed(engine: Session, value: int) -> None:
    """The low half of a seed chooses the stream, and the high half is how far along it a run is."""
    draws, stream = divmod(operator.index(value) % _WORD**2, _WORD)
    engine.random_state = [stream, draws, 0]


def seed(engine: Session) -> int:
    stream, draws, _ = engine.random_state
    return stream % _WORD + draws % _WORD * _WORD


def words(engine: Session) -> list[int]:
    numbers = [n for n, name in zip(engine.random_state, _SLOTS, strict=True) if engine.holds(name)]
    return [word % _WORD for number in numbers for word in (number, number // _WORD)]


def set_words(engine: Session, values: Sequence[int]) -> None:
    if len(values) != len(words(engine)):
        raise popart_runtime_error(
            f"Devicex::setRngStateValue received rngState of size {len(values)}, "
            f"but getRNGState gives {len(words(engine))}."
        )
    pairs = zip(values[::2], values[1::2], strict=True)
    engine.random_state = [int(low) + int(high) * _WORD for low, high in pairs]


def copy(source: Session, target: Session) -> None:
    """Make `target` draw the numbers that `source` would."""
    for name in _SLOTS[:2]:
        target.write(name, source.read(name))
