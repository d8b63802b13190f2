"""What code that is being captured may know about the step that it is a part of."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from abele.capture.generator import Generator
from abele.capture.recorder import active, current
from abele.capture.traced import Traced
from abele.errors import CaptureError
from abele.ir.layout import Layout


class Deferred(NamedTuple):
    """A function that changes some of its arguments in place, to be run after the update."""

    label: str
    run: Callable[[Sequence[Tensor]], None]
    inputs: list[Traced]
    values: list[Tensor]
    """What the inputs held when it was put off."""
    changes: Sequence[int]


@dataclass(frozen=True)
class Context:
    layout: Layout
    replica: Tensor
    """Which of the whole job's replicas is running, as an int64 scalar."""
    generator: Generator
    deferred: list[Deferred] | None = None
    """What has been put off until the update, if one follows."""


_context: ContextVar[Context | None] = ContextVar("abele_context", default=None)


def step_context() -> Context | None:
    """The context of the step that this thread is capturing, if any."""
    return _context.get()


def updates_follow() -> bool:
    """Whether this thread is capturing a micro-batch of training."""
    context = step_context()
    return context is not None and context.deferred is not None and active() is not None


def defer(
    label: str,
    run: Callable[[Sequence[Tensor]], None],
    inputs: Sequence[Tensor],
    changes: Sequence[int],
) -> None:
    """Call `run` after each update, with the new variables and the last value of other inputs."""
    context, recorder = step_context(), current()
    assert context is not None and context.deferred is not None
    if len(recorder.tape.levels) > 1:
        raise CaptureError(
            f"{label} runs once per update, so it cannot be in a loop or branch. Move it outside."
        )
    traced = list(map(recorder.traced, inputs))
    values = [recorder.adopt(recorder.node(x)) for x in traced]
    context.deferred.append(Deferred(label, run, traced, values, changes))


@contextmanager
def within(context: Context) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)
