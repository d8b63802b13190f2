"""Runs a function under the watcher and the recorder, and then undoes all that it did."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import format_exception, walk_tb
from typing import Any

import torch

from abele.base import settings, torch_private
from abele.base.collector import without_collection
from abele.base.signals import signals_deferred
from abele.ir.graph import value
from abele.jit.plan import Args, Kwargs, Plan, Reason, Refused
from abele.jit.tracing import context, memory, naming, stack
from abele.jit.tracing.attempt import Attempt, History, Refusal, is_users
from abele.jit.tracing.attributes import Attributes
from abele.jit.tracing.backward import differentiate
from abele.jit.tracing.calls import Calls
from abele.jit.tracing.distributed import BACKWARD_INSIDE
from abele.jit.tracing.heap import Heap
from abele.jit.tracing.numbers import Numbers
from abele.jit.tracing.placement import GPU_TYPES, PORTABLE
from abele.jit.tracing.planning import MODES, Planner, refused
from abele.jit.tracing.recorder import StepRecorder
from abele.jit.tracing.rules import VALUE_RULES
from abele.jit.tracing.watcher import Watcher
from abele.jit.wrappers import call_watched
from abele.rules.bags import BAGS
from abele.rules.bfloat16 import BFLOAT16
from abele.rules.guards import GUARDS
from abele.rules.half import HALF
from abele.rules.optimizers import FOREACH

_RULES = (PORTABLE, FOREACH, VALUE_RULES, BAGS, GUARDS, BFLOAT16, HALF)
_MOST_ATTEMPTS = 8


def capture(
    function: Callable[..., Any], args: Args, kwargs: Kwargs, history: History
) -> Plan | Refused | None:
    """What to do about calls like this one. There is no answer if a signal comes first."""
    with without_collection():  # A finalizer must not be taken for a part of the step.
        try:
            gc.collect(0)
            return _capture(function, args, kwargs, history)
        finally:
            gc.collect(0)  # The capture's cycles hold the user's tensors.


def _capture(function: Any, args: Args, kwargs: Kwargs, history: History) -> Plan | Refused | None:
    """An attempt may learn what it needed to know from the start. Another then follows."""
    shared: list[tuple[int, int]] = []
    for left in reversed(range(_MOST_ATTEMPTS)):
        attempt = Attempt(history)
        heap = Heap(Numbers(StepRecorder(attempt, list(shared), *_RULES)))
        with signals_deferred() as attempt.signals:
            try:
                with _undone(heap):
                    return _plan(heap, function, args, kwargs, shared)
            except BaseException as error:
                if attempt.signals:
                    break
                if not (attempt.retry and left):
                    refusal = attempt.refusal or _refusal_for(error)
                    reason = Reason(str(refusal), refusal.line, attempt.sets_up)
                    return refused(heap, reason, not attempt.refusal)
    return None


@contextmanager
def _undone(heap: Heap) -> Iterator[None]:
    torch.clear_autocast_cache()
    with ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for device_type in ("cpu", *GPU_TYPES):
            undo.enter_context(torch_private.autocast_kept(device_type))
        undo.enter_context(torch_private.compiled_functions_uncompiled())
        undo.callback(heap.recorder.restore)
        undo.callback(heap.saved.restore)
        undo.callback(context.restore, heap)
        undo.callback(heap.learn_changing_numbers)
        yield


def _plan(
    heap: Heap, function: Any, args: Args, kwargs: Kwargs, shared: list[tuple[int, int]]
) -> Plan:
    attempt, checks, recorder = heap.attempt, heap.checks, heap.recorder
    if torch_private.has_modes():
        cause = "A mode, a transform or anomaly detection is on around the function"
        attempt.refuse(cause, "Call it outside that.")
    if not stack.SUPPORTED:
        attempt.refuse("This Python is not supported", "Use a 64-bit CPython 3.11 to 3.14.")
    checks.require(checks.call(torch_private.settings_check()), MODES)
    names = f"tuple(kwargs) == {checks.constant(tuple(kwargs))}" if kwargs else "not kwargs"
    checks.require(f"len(args) == {len(args)} and {names}", "which arguments are given")
    function = heap.meet(function, "function", "function")
    args = tuple(heap.meet(item, f"args[{n}]", f"argument {n}") for n, item in enumerate(args))
    kwargs = {
        name: heap.meet(item, f"kwargs[{checks.constant(name)}]", f"argument {name}")
        for name, item in kwargs.items()
    }
    recording, attempt.outermost = torch.is_grad_enabled(), sys._getframe()
    if settings.profile_dir():
        recorder.origins.layer_at = partial(naming.layer_at, heap)
    watcher = Watcher(Calls(Attributes(heap)))
    with (
        recorder.recording(),
        torch.set_grad_enabled(recording),
        # Autograd would run a GPU's backward pass on another thread, where nothing watches it.
        torch.autograd.set_multithreading_enabled(False),
        watcher.watching(),
    ):
        unchanged = torch_private.settings_check()
        with watcher.calls.distributed.following():
            result = call_watched(function, *args, **kwargs)
        with attempt.aside():
            if not unchanged():
                attempt.refuse("One of torch's settings is left changed")
            for token in attempt.context_tokens:
                attempt.refuse(f"The context variable {token.var.name} is left set")
            _settle(heap, shared)
            planner = Planner(heap, result)
        groups, spent = differentiate(heap, planner.differentiable)
    if groups and watcher.calls.distributed.count:  # That backward pass may repeat the call.
        attempt.refuse("A collective is made, and a result has a gradient", BACKWARD_INSIDE)
    recorder.placement.require_followed()
    _settle(heap, shared)
    return planner.plan(groups, spent)


def _settle(heap: Heap, shared: list[tuple[int, int]]) -> None:
    """Start again if numbers have turned out to change, or tensors to overlap."""
    attempt = heap.attempt
    heap.learn_changing_numbers()
    clashes = memory.clashes(
        (region.begin, region.begin + value(region.placeholder).nbytes, bool(region.root.changes))
        for region in heap.recorder.regions.values()
    )
    shared[:0] = clashes
    attempt.retry |= bool(clashes)
    if attempt.retry or attempt.refusal:
        attempt.refuse("The function's state does not settle", "")


def _refusal_for(error: BaseException) -> Refusal:
    settings.debug(settings.TIMINGS, "".join(format_exception(error)))
    lines = [(x.f_code.co_filename, n) for x, n in walk_tb(error.__traceback__) if is_users(x)]
    text = str(error).strip().partition("\n")[0]
    cause = f"Capture fails with {type(error).__name__} ({text})"
    cure = "Move that out of the function."
    if "leaf Variable that requires grad" in text:  # Had it been a leaf, eager would fail too.
        cause = "A tensor from outside that has a history of gradients is changed in place"
        cure = "Write to a new tensor, as with inplace=False."
    return Refusal(cause, cure, lines[-1] if lines else None)
