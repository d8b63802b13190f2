"""Keeps Python's signal handlers out of work that must be all or nothing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_DEFERRED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
"""Those that people, terminals and job schedulers send to stop a program or to make it save."""


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the handlers of any signals that arrive during the block after it."""
    arrived: list[tuple[int, Any]] = []
    handlers: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        # This stays installed if another signal's handler raises while they are being put back.
        if holding:
            arrived.append((number, frame))
        else:
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in _DEFERRED:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, hold)
        yield
    finally:
        holding = False
        for code, handler in handlers.items():
            signal.signal(code, handler)
        with ExitStack() as pending:
            for code, frame in reversed(arrived):
                pending.callback(handlers[code], code, frame)
