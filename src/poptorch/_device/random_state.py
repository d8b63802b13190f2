"""An executor's random state, which is in its session while it is attached."""

import operator
from collections.abc import Sequence

from abele.runtime.session import Session
from poptorch._logging import backend_logger


class RandomState:
    """The words of the state are the seed and then, once the model has run, the engine's counts."""

    def __init__(self, session: Session, seed: int | None):
        self._session = session
        self._words = session.random_state[:1] if seed is None else [seed]
        self.chosen = seed is not None
        """Whether the user chose the state, and so expects the same bits in every run."""
        self.moved = False
        """Whether the session has run since it was last given a state."""

    def words(self) -> list[int]:
        if self.moved:
            backend_logger.debug("Reading random seed")
            backend_logger.debug("Reading RNG state")
            self._words = [self._words[0], *self._session.random_state[1:]]
            self.moved = False
        return list(self._words)

    def shown(self) -> list[int] | None:
        """The words, unless all there is to tell is a seed that nobody chose."""
        words = self.words()
        return words if self.chosen or len(words) > 1 else None

    def replace(self, words: Sequence[int], chosen: bool = True) -> None:
        """Take a state that `push` will put to use."""
        most = len(self._session.random_state)
        if not isinstance(words, Sequence) or not 1 <= len(words) <= most:
            raise ValueError(
                f"rng_state must be a list of a seed and at most {most - 1} more integers, as "
                "reading it gives. Of a state from an IPU, pass only the seed: state[:1]."
            )
        self._words, self.chosen, self.moved = list(map(operator.index, words)), chosen, False

    def push(self) -> None:
        words = self.words()
        backend_logger.debug("Setting random seed to %d", words[0])
        if len(words) > 1:
            backend_logger.debug("Setting RNG state")
        self._session.random_state = words
        self._session.chooser.reproducible = self.chosen
