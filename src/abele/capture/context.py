"""What code that is being captured may know about the step that it is a part of."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from abele.capture.generator import Generator
from abele.ir.layout import Layout


@dataclass(frozen=True)
class Context:
    layout: Layout
    replica: Tensor
    """Which of the whole job's replicas is running, as an int64 scalar."""
    generator: Generator


_context: ContextVar[Context | None] = ContextVar("abele_context", default=None)


def step_context() -> Context | None:
    """The context of the step that this thread is capturing, if any."""
    return _context.get()


@contextmanager
def within(context: Context) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)
