"""A compiled function: runs each call on a variant that fits, or else eagerly, and captures."""

import functools
import pkgutil
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from abele.base import settings
from abele.capture.traced import active_reader
from abele.errors import CaptureError, CompilerError, EagerWarning
from abele.jit import collectives, looping
from abele.jit.executor import Workspace
from abele.jit.gradients import Forward
from abele.jit.pacing import MISS_SHARE, TIMED_CALLS, Pace
from abele.jit.plan import Args, Kwargs, Plan, Reason
from abele.jit.tracing.attempt import History
from abele.jit.tracing.capture import capture
from abele.jit.variant import Candidate, Found, Stopped, Variant
from abele.jit.wrappers import CompiledMethod, call_inside

MOST_VARIANTS = 16
_MOST_SHAPES = 1024
_STALE = 1000
"""The eager calls after which a variant that none has fitted may make room for another."""
_SECOND_CHANCES = (1, 4, 16, 64)
"""The matches at which a refusal is looked into again, if data led to it: that may be rare."""


@dataclass
class Shapes:
    """The calls whose arguments have the same shapes. Their latest variant comes first."""

    candidates: list[Candidate] = field(default_factory=list)
    pace: Pace = field(default_factory=Pace)


class _Eager(NamedTuple):
    """Why a call is to run eagerly."""

    reason: str
    candidate: Candidate | None = None
    """One that the call matches, and that cannot run."""
    change: str | None = None
    """What keeps it from every variant, if a capture may help."""
    doubtful: bool = False
    """Whether it has just been refused in a way that eager may show to be the step's own error."""


class Compiled:
    """What `abele.compile` makes of a function."""

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.strict = function, strict
        self.name: str = getattr(function, "__qualname__", type(function).__name__)
        self.candidates: list[Candidate] = []
        self.shapes: dict[Any, Shapes] = {}
        self.history, self.workspace = History(), Workspace()
        self.captures = self.retired_calls = 0
        self.eager_calls: Counter[str] = Counter()
        """By their reasons."""
        self.latest: Variant | None = None
        """The variant that is expected to run the next call, if it needs no more attention."""
        self._previous: Variant | None = None
        self._followers: dict[Variant | None, Variant] = {}
        """The variant that last came after each, so that those which alternate are foreseen."""
        self._lock = self.workspace.lock
        self._threads_in_eager: list[int] = []
        self._warned: set[Any] = set()
        self._misses, self._resting = 0, 0.0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or active_reader() is not None:
            return call_inside(self, args, kwargs)
        variant, stopped = self.latest, None
        if variant is not None:
            with self._lock:
                found = variant.match(self.__wrapped__, args, kwargs)
                if type(found) is tuple:
                    try:
                        outputs = variant.compute(found)[1]
                    except Stopped as error:
                        stopped = variant, error.args
                    else:
                        self._previous, self.latest = variant, self._followers.get(variant, variant)
                        return variant.plan.finish(found[2], outputs)
        if collectives.in_a_job():
            return collectives.as_one_call(self._choose, args, kwargs, stopped)
        return self._choose(args, kwargs, stopped)

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        binds = owner is not None and hasattr(self.__wrapped__, "__get__")
        return CompiledMethod(self, owner) if binds else self

    def __reduce__(self) -> Any:
        """A decorated function is saved by its name. Anything else starts afresh."""
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{self.name}") is self:
                return self.name
        return Compiled, (self.__wrapped__, self.strict)

    def scan(self, /, *stacks: Any, **kwargs: Any) -> Any:
        """Make a call for each row of the tensors' first axis, and stack the results."""
        return looping.scan(self, stacks, kwargs)

    def repeat(self, count: int, /, *args: Any, **kwargs: Any) -> Any:
        """Make `count` calls on the same arguments, and stack the results."""
        return looping.repeat(self, count, args, kwargs)

    def run(self, variant: Variant, found: Found, args: Args, kwargs: Kwargs) -> Any:
        if variant.backwards:
            return Forward(variant, found, (self.__wrapped__, args, kwargs), self.history).run()
        return variant.plan.finish(found[2], variant.compute(found)[1])

    def _choose(self, args: Args, kwargs: Kwargs, stopped: Any) -> Any:
        with self._lock:
            start, shapes, eager = perf_counter(), None, _Eager("no variant has fitted lately")
            if self._resting <= 0:
                shapes = self._shapes_of(args, kwargs)
                eager = self._try_variants(shapes, args, kwargs, stopped)
                if type(eager) is list:
                    self._misses = 0
                    return eager[0]
                self._note_miss(eager, perf_counter() - start)
                if eager.change is not None:
                    eager = self._consider_capture(shapes, args, kwargs, eager.change)
                if eager.candidate and eager.candidate.refusal and not eager.doubtful:
                    self._report(eager.candidate.refusal)
            self._threads_in_eager.append(threading.get_ident())
        return self._run_eagerly(args, kwargs, shapes, eager)

    def _run_eagerly(self, args: Args, kwargs: Kwargs, shapes: Shapes | None, eager: _Eager) -> Any:
        start, candidate = perf_counter(), eager.candidate
        try:
            if collectives.in_a_job():
                result = collectives.eagerly(self.__wrapped__, args, kwargs)
            else:
                result = self.__wrapped__(*args, **kwargs)
        except BaseException:
            if candidate is not None and not candidate.matches:
                self._retire(candidate)
            raise
        finally:
            seconds = perf_counter() - start
            self._threads_in_eager.remove(threading.get_ident())
            self._resting -= seconds
            refusal = candidate and candidate.refusal
            self.eager_calls[refusal.text if refusal else eager.reason] += 1
            if shapes is not None:
                shapes.pace.ran_eagerly(
                    seconds, candidate.ran_eagerly(seconds) if candidate else None
                )
        if eager.doubtful and refusal:
            self._report(refusal)
        return result

    def _note_miss(self, eager: _Eager, seconds: float) -> None:
        """While looking finds nothing that could ever run, look seldom."""
        self._previous = self.latest = None
        full = len(self.candidates) >= MOST_VARIANTS
        hopeless = full if eager.candidate is None else eager.candidate.refusal is not None
        self._misses = self._misses + 1 if hopeless else 0
        if self._misses > 2 and not self.strict and (full or self._is_paced()):
            self._resting = seconds / MISS_SHARE

    def _shapes_of(self, args: Args, kwargs: Kwargs) -> Shapes:
        key = _shape_key((*args, *kwargs.values()), 2)
        if key not in self.shapes:
            if len(self.shapes) >= _MOST_SHAPES:
                self.shapes = {key: each for key, each in self.shapes.items() if each.candidates}
            self.shapes[key] = Shapes()
        return self.shapes[key]

    def _try_variants(self, shapes: Shapes, args: Args, kwargs: Kwargs, stopped: Any) -> Any:
        """A list that holds the result if a variant ran, and otherwise an `_Eager`."""
        waiting, change, furthest = None, "new shapes" if self.captures else "the first calls", -1.0
        for candidate in list(shapes.candidates):
            found = candidate.match(self.__wrapped__, args, kwargs)
            if candidate.outdated:
                self._retire(candidate)
                change = "a change in which results are differentiated"
            elif type(found) is int:
                if found > furthest:
                    change, furthest = f"a change in {candidate.matcher.labels[found]}", found
            elif (variant := self._ready(candidate, shapes.pace)) is None:
                waiting = candidate if waiting is None or waiting.refusal else waiting
            else:
                try:
                    if stopped and stopped[0] is variant:
                        raise Stopped(*stopped[1])
                    return [self._run_chosen(shapes, variant, found, args, kwargs)]
                except Stopped as error:
                    if variant.refusal:
                        return _Eager("", variant)
                    if not error.another_path:
                        return _Eager("the data made the program stop")
                    change, furthest = f"a change in {error.subject}", float("inf")
        if waiting is None:
            return _Eager("", change=change)
        if waiting.refusal and waiting.matcher.assumptions and waiting.matches in _SECOND_CHANCES:
            return _Eager("", waiting, "another try")
        return _Eager("waiting for native code", waiting)

    def _ready(self, candidate: Candidate, pace: Pace) -> Variant | None:
        """The variant that a call has matched, if it can run."""
        candidate.matches += 1
        candidate.last_used = self.eager_calls.total()
        if candidate.refusal or not isinstance(candidate, Variant):
            return None
        if candidate.ready:
            return candidate
        start = perf_counter()
        try:
            candidate.prepare(pace.may_wait if self._is_paced() else None)
        except Exception as error:
            if self.strict:
                raise
            cause = error if isinstance(error, CompilerError) else repr(error)
            candidate.refusal = Reason(f"It has no native code. {cause}")
        pace.waited_seconds += perf_counter() - start
        return candidate if candidate.ready else None

    def _run_chosen(
        self, shapes: Shapes, variant: Variant, found: Found, args: Args, kwargs: Kwargs
    ) -> Any:
        times, native = variant.trial.compiled, variant.executor.native is not None
        if variant.plan.slot_names and (directory := settings.profile_dir()):
            variant.profile_into(directory, self.name)
        start = perf_counter()
        with (
            variant.executor.profiled(variant.profile)
            if native and len(times) == 1
            else nullcontext()
        ):
            result = self.run(variant, found, args, kwargs)
        if len(times) < TIMED_CALLS:
            times.append(perf_counter() - start)
            # With collectives, the times include waiting for peers.
            comparable = not (variant.backwards or variant.executor.has_collectives)
            if (
                self._is_paced()
                and comparable
                and not variant.executor.profiler
                and variant.trial.is_lost
            ):
                variant.refusal = Reason("It is slower compiled. Remove the decorator.")
        shapes.candidates.sort(key=lambda candidate: candidate is not variant)
        on_trial = native and len(times) < (TIMED_CALLS if self._is_paced() else 2)
        if on_trial or variant.backwards or variant.refusal or variant.executor.has_collectives:
            self._previous = self.latest = None
        else:
            self._followers[self._previous], self._previous = variant, variant
            self.latest = self._followers.get(variant, variant)
        return result

    def _is_paced(self) -> bool:
        return not self.strict and settings.backend() == "auto"

    def _consider_capture(self, shapes: Shapes, args: Args, kwargs: Kwargs, change: str) -> _Eager:
        if not shapes.pace.calls:
            return _Eager("the first call with its shapes")
        fruitless = sum(not candidate.matches for candidate in self.candidates)
        if self._is_paced() and not shapes.pace.may_capture(fruitless):
            return _Eager("too few calls yet to repay a capture")
        if len(self.candidates) >= MOST_VARIANTS and not self._make_room():
            cure = "Keep that fixed: pad to a few shapes, or use a tensor and torch.where."
            text = f"It has {MOST_VARIANTS} variants, and needs another for {change}. {cure}"
            self._report(Reason(text), MOST_VARIANTS)
            return _Eager(f"more than {MOST_VARIANTS} variants")
        if not self._is_alone():
            return _Eager("another call was running")
        start = perf_counter()
        made = capture(self.__wrapped__, args, kwargs, self.history)
        shapes.pace.captured(seconds := perf_counter() - start)
        settings.debug(settings.TIMINGS, f"capture took {seconds:.3f} s, for {change}")
        self.captures += 1
        if made is None:
            return _Eager("a signal came during its capture")
        if isinstance(made, Plan):
            candidate: Candidate = Variant(made, change, self.workspace, settings.backend())
        elif change == "another try":
            return _Eager(made.reason.text)
        else:
            candidate = Candidate(made, change, made.reason)
        candidate.last_used = self.eager_calls.total()
        candidate.captured = candidate.captured._replace(start=start, seconds=seconds)
        self.candidates.append(candidate)
        shapes.candidates.insert(0, candidate)
        # A path that the data has just opened may be one on which the step raises an error.
        opened = change.removeprefix("a change in ") in made.assumptions
        doubtful = not isinstance(made, Plan) and (made.by_error or opened)
        return _Eager("captured", candidate, doubtful=doubtful)

    def _make_room(self) -> bool:
        """Drop a variant that has not fitted for long, and for longer each time."""
        oldest = min(self.candidates, key=lambda candidate: candidate.last_used)
        wait = _STALE * 2 ** max(self.captures - MOST_VARIANTS, 0)
        if stale := bool(self.eager_calls.total() - oldest.last_used > wait):
            self._retire(oldest)
        return stale

    def _retire(self, candidate: Candidate) -> None:
        with self._lock:
            for each in self.candidates, *(shapes.candidates for shapes in self.shapes.values()):
                if candidate in each:
                    each.remove(candidate)
            self.retired_calls += candidate.calls
            self._followers.clear()
            self._previous = self.latest = None

    def _is_alone(self) -> bool:
        """Wait a little for other threads' eager calls, which must not meet a stand-in."""
        running, deadline = self._threads_in_eager, perf_counter() + 0.1
        while running and threading.get_ident() not in running and perf_counter() < deadline:
            time.sleep(0.001)
        return not running

    def _report(self, reason: Reason, subject: Any = None) -> None:
        """Warn, once for each subject or else for each reason."""
        if reason.passing:
            return
        if self.strict:
            raise CaptureError(f"{self.name} cannot be compiled. {reason.text}")
        if (subject or reason) not in self._warned:
            self._warned.add(subject or reason)
            code = getattr(self.__wrapped__, "__code__", None)
            line = reason.line or (
                (code.co_filename, code.co_firstlineno) if code else (self.name, 0)
            )
            warnings.warn_explicit(f"{self.name} runs eagerly. {reason.text}", EagerWarning, *line)


def _shape_key(items: Any, depth: int) -> tuple[Any, ...]:
    key: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            key.append(None if item.is_nested else item.shape)
        elif depth and isinstance(item, tuple | list | dict) and len(item) <= 64:
            key.append(_shape_key(dict.values(item) if isinstance(item, dict) else item, depth - 1))
    return tuple(key)
