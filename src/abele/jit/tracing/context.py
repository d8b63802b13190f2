"""Context variables. A step may read one, and may set one if it also resets it."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from abele.jit.places import MISSING
from abele.jit.tracing.heap import Heap, Known


def call_method(heap: Heap, known: Known, name: str, args: tuple[Any, ...]) -> Any:
    """Make the call of `get`, `set` or `reset`."""
    attempt, variable = heap.attempt, known.item
    heap.checks.require(f"{known.name} is {heap.checks.constant(variable)}", known.label)
    own = [token for token in attempt.context_tokens if token.var is variable]
    if attempt.after_the_step:
        attempt.refuse(f"A hook or a custom backward uses the context variable {variable.name}")
    if name == "get":
        return variable.get(*args) if own else _from_outside(heap, variable, args)
    if name == "set":
        attempt.context_tokens.append(variable.set(*args))
        return attempt.context_tokens[-1]
    if not own or args[0] is not own[-1]:
        attempt.refuse(f"The context variable {variable.name} is reset to an earlier value")
    attempt.context_tokens[:] = [token for token in attempt.context_tokens if token is not own[-1]]
    return variable.reset(*args)


def _from_outside(heap: Heap, variable: ContextVar[Any], default: tuple[Any, ...]) -> Any:
    checks, label = heap.checks, f"the context variable {variable.name}"
    name, missing = checks.constant(variable), checks.constant(MISSING)
    value = heap.meet(variable.get(MISSING), checks.call(ContextVar.get, name, missing), label)
    if value is not MISSING:
        return value
    if default:
        return variable.get(*default)
    return heap.meet(variable.get(), checks.call(ContextVar.get, name), label)


def restore(heap: Heap) -> None:
    """Reset the variables that the step has left set."""
    for token in reversed(heap.attempt.context_tokens):
        with suppress(RuntimeError):  # A `with` statement has reset it.
            token.var.reset(token)
