"""`abele.explain` and `abele.check`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.base import settings
from abele.errors import CaptureError
from abele.jit import collectives, places
from abele.jit.function import Compiled
from abele.jit.plan import Plan
from abele.jit.tracing.capture import capture
from abele.jit.variant import Candidate, Stopped, Variant
from abele.jit.wrappers import CompiledMethod

_SHOWN = 8


@dataclass(frozen=True)
class VariantSummary:
    why: str
    """What made the earlier variants unfit."""
    arguments: tuple[str, ...]
    backend: str
    """"native", "replay", "not built" or "eager"."""
    calls: int
    eager_reason: str
    in_pytorch: dict[str, int]
    """The operators that native code leaves to PyTorch, each with its line and its count."""
    seconds: float | None
    eager_seconds: float | None
    """What one of its first calls took, compiled and eagerly."""
    profile: dict[str, float]
    """The seconds that its kernels took in one call, by name."""

    def __str__(self) -> str:
        lines = [f"{self.backend}, {self.calls} calls; made for: {self.why}"]
        lines += [", ".join(self.arguments)] * bool(self.arguments)
        lines += [self.eager_reason] * bool(self.eager_reason)
        if self.seconds is not None:
            eager = f", against {_time(self.eager_seconds)} eagerly" if self.eager_seconds else ""
            lines.append(f"a call takes {_time(self.seconds)}{eager}")
        lines += [f"in PyTorch: {name} ({count} a call)" for name, count in self.in_pytorch.items()]
        total = sum(self.profile.values())
        lines += [
            f"{seconds / total:4.0%}  {name}"
            for name, seconds in list(self.profile.items())[:_SHOWN]
        ]
        return "\n    ".join(lines)


@dataclass(frozen=True)
class Explanation:
    """What has become of a compiled function's calls. Print it."""

    name: str
    variants: list[VariantSummary]
    captures: int
    compiled_calls: int
    eager_calls: int
    eager_reasons: dict[str, int]
    inputs: list[str]
    """The Python numbers that have become inputs."""
    eager_seconds: float
    capture_seconds: float
    compile_seconds: float

    def __str__(self) -> str:
        lines = [
            f"{self.name}: {self.compiled_calls} compiled calls, "
            f"{self.eager_calls} eager calls ({_time(self.eager_seconds)}), "
            f"{self.captures} captures ({_time(self.capture_seconds)}), "
            f"{_time(self.compile_seconds)} lost to the compiler"
        ]
        lines += [f"  variant {number}: {each}" for number, each in enumerate(self.variants, 1)]
        lines += [
            f"  eager {count} times: {reason}" for reason, count in self.eager_reasons.items()
        ]
        lines += [f"  numbers that are inputs: {', '.join(self.inputs)}"] * bool(self.inputs)
        return "\n".join(lines)

    __repr__ = __str__


@dataclass(frozen=True)
class Comparison:
    """How a compiled call differed from an eager one. Print it."""

    differences: dict[str, float]
    """The largest absolute difference in each result and in all that it wrote, largest first."""

    @property
    def largest(self) -> float:
        return max(self.differences.values(), default=0.0)

    def __str__(self) -> str:
        rows = [f"  {x:9.2e}  {name}" for name, x in list(self.differences.items())[:_SHOWN]]
        return "\n".join(
            [f"Largest differences from eager, of {len(self.differences)} values:", *rows]
        )

    __repr__ = __str__


def _time(seconds: float) -> str:
    unit, name = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")
    return f"{seconds / unit:.3g} {name}"


def _compiled(step: Any) -> tuple[Compiled, tuple[Any, ...]]:
    """The compiled function behind `step`, and the arguments that are bound to it."""
    if isinstance(step, CompiledMethod):
        return step.__func__, (step.__self__,)
    step = getattr(step, "_abele_compiled", step)
    if not isinstance(step, Compiled):
        raise TypeError(f"{step!r} was not made by abele.compile.")
    return step, ()


def explain(step: Any) -> Explanation:
    """A compiled function's variants, why each was made, and what runs eagerly or in PyTorch."""
    function, _ = _compiled(step)
    paces = [shapes.pace for shapes in function.shapes.values()]
    return Explanation(
        function.name,
        list(map(_summary, function.candidates)),
        function.captures,
        function.retired_calls + sum(candidate.calls for candidate in function.candidates),
        function.eager_calls.total(),
        dict(function.eager_calls),
        sorted(function.history.varying),
        sum(pace.eager_seconds for pace in paces),
        sum(pace.capture_seconds for pace in paces),
        sum(pace.waited_seconds + pace.slowed_seconds for pace in paces),
    )


def _summary(candidate: Candidate) -> VariantSummary:
    backend, in_pytorch, profile = "eager", Counter[str](), dict[str, float]()
    reason = candidate.refusal.text if candidate.refusal else ""
    if isinstance(candidate, Variant) and not reason:
        backend = candidate.executor.backend
        backend, profile = (
            backend if candidate.ready else "not built",
            dict(sorted(candidate.profile.items(), key=lambda pair: -pair[1])),
        )
        for executor in candidate.executor, *candidate.backwards:
            in_pytorch.update(executor.left_to_pytorch())
        if candidate.repeated:
            reason = f"{candidate.repeated} backward passes ran it again eagerly"
    arguments = tuple(
        f"{label}: {str(like.dtype).removeprefix('torch.')}{list(like.shape)}"
        for label, like in candidate.matcher.shapes
        if label.startswith("argument") and "." not in label
    )
    trial = candidate.trial
    seconds = min(trial.compiled, default=None), trial.usual_eager
    return VariantSummary(
        candidate.why,
        arguments,
        backend,
        candidate.calls,
        reason,
        dict(in_pytorch),
        *seconds,
        profile,
    )


def check(step: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Run a compiled function eagerly and compiled from the same state, and put that state back."""
    function, bound = _compiled(step)
    args, inner = (*bound, *args), function.__wrapped__

    def captured() -> Any:
        while (plan := capture(inner, args, kwargs, function.history.copy())) is None:
            pass  # A signal came, and its handler has returned.
        return plan

    with function.workspace.lock:
        plan = collectives.as_one_call(captured)
        if not isinstance(plan, Plan):
            raise CaptureError(f"{function.name} cannot be compiled. {plan.reason.text}")
        variant = Variant(plan, "a check", function.workspace, settings.backend())
        variant.prepare(None)
        found = plan.match(inner, args, kwargs)
        before = variant.state(found)

        def outcome(run: Callable[[], Any]) -> dict[str, Any]:
            try:
                pairs = places.leaves(run(), "result", set())
                for label, place in zip(plan.place_labels, before.places, strict=False):
                    pairs += places.leaves(place.get(), label, set())
                return {
                    name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in pairs
                }
            finally:
                before.restore()

        eager = outcome(lambda: inner(*args, **kwargs))
        try:
            ours = outcome(lambda: function.run(variant, found, args, kwargs))
        except Stopped as error:
            raise CaptureError(f"The compiled call stopped at {error.subject}.") from None
    differences = {name: _difference(ours.get(name), eager.get(name)) for name in eager | ours}
    return Comparison(dict(sorted(differences.items(), key=lambda pair: -pair[1])))


def _difference(first: Any, second: Any) -> float:
    numeric = (Tensor, int, float, np.ndarray, np.number)
    if not (isinstance(first, numeric) and isinstance(second, numeric)):
        return (
            0.0
            if type(first) is type(second) and (not isinstance(first, str) or first == second)
            else float("inf")
        )
    x, y = (
        (item.to_dense() if isinstance(item, Tensor) else torch.as_tensor(np.array(item))).to(
            torch.complex128
        )
        for item in (first, second)
    )
    if x.shape != y.shape or x.device != y.device:
        return float("inf")
    gaps = (
        (x - y)
        .abs()
        .masked_fill((x == y) | (x.isnan() & y.isnan()), 0)
        .nan_to_num(torch.inf, torch.inf)
    )
    return float(gaps.max()) if gaps.numel() else 0.0
