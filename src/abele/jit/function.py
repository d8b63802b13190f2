"""A compiled function: runs each call on a variant that fits, or eagerly, and decides what to capture."""

import functools
import pkgutil
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from abele.base import settings
from abele.capture.traced import active_reader
from abele.errors import CaptureError, CompilerError, EagerWarning
from abele.jit import looping
from abele.jit.executor import Workspace
from abele.jit.gradients import Forward
from abele.jit.plan import Plan
from abele.jit.tracing.attempt import History
from abele.jit.tracing.capture import capture
from abele.jit.variant import Found, Stopped, Variant
from abele.jit.wrappers import CompiledMethod, call_inside

MOST_VARIANTS = 16
CAPTURE_SHARE, BUILD_SHARE = 0.2, 0.2
"""What `auto` may spend on each, as a share of the time that such calls have taken eagerly."""
_MISS_SHARE = 0.03
"""What it may spend on looking for a variant, while none is found."""
_MOST_SHAPES, _TIMED_CALLS, _STALE = 1024, 8, 1000

Args, Kwargs = tuple[Any, ...], dict[str, Any]
_NOT_RUN: Any = object()


@dataclass
class _Shapes:
    """The calls whose arguments have the same shapes."""

    variants: list[Variant]
    calls: int = 0
    eager_seconds: float = 0.0
    quickest: float = float("inf")
    capture_seconds: float = 0.0


class Compiled:
    """What `abele.compile` makes of a function."""

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.strict = function, strict
        self.variants: list[Variant] = []
        self.history, self.workspace = History(), Workspace()
        self.captures = self.eager_calls = self.retired_calls = 0
        self.eager_seconds = self.capture_seconds = 0.0
        self.eager_reasons: Counter[str] = Counter()
        self.latest: Variant | None = None
        """The variant that ran the last call, if it is past its trial."""
        self._lock = self.workspace.lock
        self._shapes: dict[Any, _Shapes] = {}
        self._running_eagerly: list[int] = []
        self._warned: set[str] = set()
        self._misses, self._resting, self._last_capture = 0, 0.0, 0.0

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
                        stopped = variant, error.with_traceback(None)
                    else:
                        return variant.plan.finish(found[2], outputs)
        return self._choose(args, kwargs, stopped)

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        binds = owner is not None and hasattr(self.__wrapped__, "__get__")
        return CompiledMethod(self, owner) if binds else self

    def __reduce__(self) -> Any:
        """A decorated function is saved by its name. Anything else starts afresh."""
        name = vars(self).get("__qualname__", "<")
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return Compiled, (self.__wrapped__, self.strict)

    def scan(self, /, *stacks: Any, **kwargs: Any) -> Any:
        """Make a call for each row of the tensors' first axis, and stack the results."""
        return looping.scan(self, (), stacks, kwargs)

    def scan_after(self, first: Args, stacks: Args, kwargs: Kwargs) -> Any:
        return looping.scan(self, first, stacks, kwargs)

    def repeat(self, count: int, /, *args: Any, **kwargs: Any) -> Any:
        """Make `count` calls on the same arguments, and stack the results."""
        return looping.repeat(self, count, args, kwargs)

    def run(self, variant: Variant, found: Found, args: Args, kwargs: Kwargs) -> Any:
        if variant.backward is None:
            return variant.run(found)
        call = self.__wrapped__, args, kwargs
        return Forward(variant, found, call, self.workspace, self.history).run()

    def _choose(self, args: Args, kwargs: Kwargs, stopped: tuple[Variant, Stopped] | None) -> Any:
        shapes = waiting = made = None
        with self._lock:
            start, reason, failed = perf_counter(), "no variant has fitted lately", False
            if self._resting <= 0:
                shapes = self._shapes_of(args, kwargs)
                result, waiting, reason = self._try_variants(shapes, args, kwargs, stopped)
                if result is not _NOT_RUN:
                    self._misses = 0
                    return result
                self.latest, self._misses = (
                    None,
                    self._misses + (waiting is None or bool(waiting.refusal)),
                )
                full = len(self.variants) >= MOST_VARIANTS
                if (
                    self._misses > 2
                    and (full or self._is_frugal())
                    and not self.strict
                    and not (waiting and not waiting.refusal)
                ):
                    self._resting = (perf_counter() - start) / _MISS_SHARE
                if reason.startswith("changed") or reason == "new":
                    made, failed, reason = self._consider_capture(shapes, args, kwargs, reason)
                waiting = made or waiting
                if waiting is not None and waiting.refusal and not failed:
                    reason = waiting.refusal[0]
                    self._report(*waiting.refusal)
            self._running_eagerly.append(threading.get_ident())
        start = perf_counter()
        try:
            result = self.__wrapped__(*args, **kwargs)
        except BaseException:
            if made is not None:
                self._retire(made)
            raise
        finally:
            self._running_eagerly.remove(threading.get_ident())
            self._note_eager(perf_counter() - start, shapes, waiting, reason)
        if failed and made is not None and made.refusal:
            self._report(*made.refusal)
        return result

    def _note_eager(
        self, seconds: float, shapes: _Shapes | None, variant: Variant | None, reason: str
    ) -> None:
        self.eager_calls += 1
        self.eager_seconds += seconds
        self.eager_reasons[reason if len(self.eager_reasons) < 100 else "other"] += 1
        self._resting -= seconds
        if shapes is not None:
            shapes.calls += 1
            shapes.quickest = min(shapes.quickest, seconds)
            shapes.eager_seconds += seconds if self.eager_calls > 1 else 0
        if variant is not None:
            executor = variant.unprepared
            usual = variant.eager_times and sum(variant.eager_times) / len(variant.eager_times)
            if executor and executor.building and usual:
                variant.preparing_seconds += seconds - usual  # The compiler has slowed it.
                seconds = usual
            elif len(variant.eager_times) < 100:
                variant.eager_times.append(seconds)
            variant.eager_seconds += seconds

    def _shapes_of(self, args: Args, kwargs: Kwargs) -> _Shapes:
        key = _shape_key((*args, *kwargs.values()), 2)
        if key not in self._shapes:
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes = {k: x for k, x in self._shapes.items() if x.variants}
            self._shapes[key] = _Shapes([])
        return self._shapes[key]

    def _try_variants(
        self, shapes: _Shapes, args: Args, kwargs: Kwargs, stopped: tuple[Variant, Stopped] | None
    ) -> tuple[Any, Variant | None, str]:
        """The result if a variant ran. If not, any variant that fits but cannot run, and why."""
        waiting, reason, furthest = None, "new", -1
        for variant in list(shapes.variants):
            if variant.retired:
                self._retire(variant)
                reason = "changed: which results are differentiated"
                continue
            found = variant.match(self.__wrapped__, args, kwargs)
            if type(found) is int:
                if found > furthest:
                    reason, furthest = f"changed: {variant.plan.labels[found]}", found
                continue
            variant.matches += 1
            variant.last_used = self.eager_calls
            if variant.refusal or not self._is_ready(variant):
                waiting = variant if waiting is None or waiting.refusal else waiting
                continue
            try:
                if stopped and stopped[0] is variant:
                    raise stopped[1]
                return self._run_chosen(shapes, variant, found, args, kwargs), None, ""
            except Stopped as error:
                error.__traceback__ = None
                if not error.another_path:
                    return _NOT_RUN, None, f"the program stopped: {error}"
                reason, furthest = f"changed: {error}", 1 << 60
        if waiting is None:
            return _NOT_RUN, None, reason
        # The path that data took to a refusal may be a rare one, so others get a few chances.
        doubtful = (
            waiting.refusal and waiting.plan.assumptions and waiting.matches in (1, 4, 16, 64)
        )
        return _NOT_RUN, waiting, "changed: a branch" if doubtful else "waiting for native code"

    def _run_chosen(
        self, shapes: _Shapes, variant: Variant, found: Found, args: Args, kwargs: Kwargs
    ) -> Any:
        start = perf_counter()
        profiles = len(variant.times) == 1 and variant.executor and variant.executor.native
        with variant.executor.profiled(variant.profile) if profiles else nullcontext():  # type: ignore[union-attr]
            result = self.run(variant, found, args, kwargs)
        on_trial = self._is_frugal() and len(variant.times) < _TIMED_CALLS
        if len(variant.times) < _TIMED_CALLS:
            variant.times.append(perf_counter() - start)
        if (
            on_trial
            and len(variant.times) == _TIMED_CALLS
            and variant.eager_times
            and not variant.backward
        ):
            typical = sorted(variant.eager_times)[len(variant.eager_times) // 2]
            if min(variant.times) > 1.1 * typical:
                variant.refusal = (
                    "Native code is slower than PyTorch here. Remove the decorator.",
                    None,
                )
        if shapes.variants[0] is not variant and variant in shapes.variants:
            shapes.variants.insert(0, shapes.variants.pop(shapes.variants.index(variant)))
        self.latest = (
            None
            if on_trial or variant.backward or (variant.executor.native and len(variant.times) < 2)
            else variant
        )
        return result

    def _is_frugal(self) -> bool:
        """Whether the time spent on compiling is kept to a share of what eager has taken."""
        return settings.backend() == "auto" and not self.strict

    def _is_ready(self, variant: Variant) -> bool:
        while (executor := variant.unprepared) is not None:
            start, seconds = perf_counter(), None
            if settings.backend() == "auto":
                seconds = BUILD_SHARE * variant.eager_seconds - variant.preparing_seconds
            try:
                executor.prepare(seconds)
            except Exception as error:
                if self.strict:
                    raise
                cause = error if isinstance(error, CompilerError) else repr(error)
                variant.refusal = f"It has no native code. {cause}", None
                return False
            finally:
                variant.preparing_seconds += perf_counter() - start
            if not executor.ready:
                return False
        return True

    def _consider_capture(
        self, shapes: _Shapes, args: Args, kwargs: Kwargs, why: str
    ) -> tuple[Variant | None, bool, str]:
        """The new variant if one is made, whether an exception spoiled it, and the reason for eager."""
        if not shapes.calls:
            return None, False, "the first call with these shapes"
        if self._is_frugal():
            estimate = self._last_capture or min(150 * shapes.quickest, 1 + 3 * shapes.quickest)
            unused = sum(not variant.matches for variant in self.variants)
            allowed = CAPTURE_SHARE * shapes.eager_seconds / 2 ** max(unused - 1, 0)
            if shapes.capture_seconds + estimate > allowed:
                return None, False, "too little time spent yet to repay a capture"
        if len(self.variants) >= MOST_VARIANTS and not self._make_room():
            text = f"It already has {MOST_VARIANTS} variants, and needs another ({why})."
            self._report(
                f"{text} Keep that fixed: pad to a few shapes, or use a tensor and torch.where.",
                None,
                "full",
            )
            return None, False, f"more than {MOST_VARIANTS} variants"
        if not self._is_alone():
            return None, False, "another call was running"
        start = perf_counter()
        if (captured := capture(self.__wrapped__, args, kwargs, self.history)) is None:
            return None, False, "a signal came during its capture"
        plan, failed = captured
        # A path that the data has just opened may be one on which eager raises an error.
        failed |= bool(plan.refusal) and why.removeprefix("changed: ") in plan.assumptions
        self.captures += 1
        if plan.refusal and any(
            x.refusal == plan.refusal
            and x.plan.assumptions
            and type(x.match(self.__wrapped__, args, kwargs)) is tuple
            for x in shapes.variants
        ):
            return None, False, plan.refusal[0]
        variant = self.variant_for(
            plan, why if why != "new" else "new shapes" if self.variants else "the first"
        )
        variant.eager_seconds, variant.last_used = shapes.eager_seconds, self.eager_calls
        variant.preparing_seconds = sum(x.preparing_seconds for x in shapes.variants)
        self.variants.append(variant)
        shapes.variants.insert(0, variant)
        self._last_capture = perf_counter() - start
        shapes.capture_seconds += self._last_capture
        self.capture_seconds += self._last_capture
        settings.debug(settings.TIMINGS, f"capture took {self._last_capture:.3f} s ({variant.why})")
        return variant, failed, "captured"

    def variant_for(self, plan: Plan, why: str) -> Variant:
        return Variant(plan, why, self.workspace, settings.backend())

    def _make_room(self) -> bool:
        """Drop a variant that has not fitted for long, and for longer each time."""
        oldest = min(self.variants, key=lambda variant: variant.last_used)
        wait = _STALE * 2 ** max(self.captures - MOST_VARIANTS, 0)
        if stale := self.eager_calls - oldest.last_used > wait:
            self._retire(oldest)
        return stale

    def _retire(self, variant: Variant) -> None:
        with self._lock:
            for variants in self.variants, *(shapes.variants for shapes in self._shapes.values()):
                if variant in variants:
                    variants.remove(variant)
            self.retired_calls += variant.calls
            self.latest = None if self.latest is variant else self.latest

    def _is_alone(self) -> bool:
        """Wait a little for other threads' eager calls, which must not see a capture's stand-ins."""
        deadline = perf_counter() + 0.1
        while (
            self._running_eagerly
            and threading.get_ident() not in self._running_eagerly
            and perf_counter() < deadline
        ):
            time.sleep(0.001)
        return not self._running_eagerly

    def _report(self, text: str, line: tuple[str, int] | None, subject: str = "") -> None:
        name = getattr(self, "__qualname__", type(self.__wrapped__).__name__)
        if self.strict:
            raise CaptureError(f"{name} cannot be compiled. {text}")
        if (subject or text) not in self._warned:
            self._warned.add(subject or text)
            code = getattr(self.__wrapped__, "__code__", None)
            file, number = line or ((code.co_filename, code.co_firstlineno) if code else (name, 0))
            warnings.warn_explicit(f"{name} runs eagerly. {text}", EagerWarning, file, number)


def _shape_key(items: Any, depth: int) -> tuple[Any, ...]:
    key: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            key.append(None if item.is_nested else item.shape)
        elif depth and isinstance(item, tuple | list | dict) and len(item) <= 64:
            key.append(_shape_key(dict.values(item) if isinstance(item, dict) else item, depth - 1))
    return tuple(key)
