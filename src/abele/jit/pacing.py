"""Under `auto`, keeps the time spent on compiling to a share of what eager calls have taken."""

from dataclasses import dataclass, field
from statistics import median

CAPTURE_SHARE, BUILD_SHARE = 0.2, 0.2
WAIT_WHEN_SLOWED = 4.0
"""The wait for the compiler, as a multiple of what calls lose to it. Where they keep every core
busy, it slows them and yet gets little time, so waiting for it costs less."""
MISS_SHARE = 0.01
"""The share for looking for a variant, while none is found."""
TIMED_CALLS = 8
_LEAST_CAPTURE = 0.25
"""Seconds to expect of a first capture."""


@dataclass
class Pace:
    """The times of the calls whose arguments have the same shapes."""

    calls: int = 0
    eager_seconds: float = 0.0
    """Without the first, which is slow for reasons that compiling would not cure."""
    capture_seconds: float = 0.0
    waited_seconds: float = 0.0
    slowed_seconds: float = 0.0
    """What calls have lost to a compiler that ran beside them."""
    _quickest: float = float("inf")
    _last_capture: float = 0.0

    def ran_eagerly(self, seconds: float, usual: float | None) -> None:
        """`usual` is what the call would have taken, if the compiler was running beside it."""
        if usual is not None:
            self.slowed_seconds, seconds = self.slowed_seconds + seconds - usual, usual
        self.eager_seconds += seconds if self.calls else 0
        self.calls, self._quickest = self.calls + 1, min(self._quickest, seconds)

    def captured(self, seconds: float) -> None:
        self.capture_seconds, self._last_capture = self.capture_seconds + seconds, seconds

    def may_capture(self, fruitless: int) -> bool:
        """Each variant but one that no call has matched yet halves the share."""
        estimate = self._last_capture or self._first_capture()
        allowed = CAPTURE_SHARE * self.eager_seconds / 2 ** max(fruitless - 1, 0)
        return bool(self.capture_seconds + estimate <= allowed)

    def _first_capture(self) -> float:
        return max(min(150 * self._quickest, 1 + 3 * self._quickest), _LEAST_CAPTURE)

    @property
    def may_wait(self) -> float:
        """The seconds that may go to the compiler now."""
        earned = BUILD_SHARE * self.eager_seconds + WAIT_WHEN_SLOWED * max(self.slowed_seconds, 0)
        return earned - self.waited_seconds


@dataclass
class Trial:
    """The seconds that the first calls of a variant took."""

    eager: list[float] = field(default_factory=list)
    compiled: list[float] = field(default_factory=list)

    @property
    def usual_eager(self) -> float | None:
        return median(self.eager) if self.eager else None

    @property
    def is_lost(self) -> bool:
        """Whether it has been timed enough to say that it is slower than eager."""
        enough = len(self.compiled) >= TIMED_CALLS and len(self.eager) > 1
        return enough and min(self.compiled) > 1.1 * median(self.eager)
