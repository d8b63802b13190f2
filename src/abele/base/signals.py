"""Keeps Python's signal handlers out of work that must be all or nothing."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

from abele.base import system

_CHANGE_TORCH_STATE = {"torch", "abele", "poptorch", "popart", "popdist", "contextlib"}

_thread = threading.local()


def signals_at_safe_points() -> AbstractContextManager[Any]:
    """During the block, run handlers only in the user's own code and in `safe_point`.

    An exception anywhere else could leave one of torch's modes or flags switched on for good.
    """
    return nullcontext() if getattr(_thread, "release", None) else signals_deferred(until_safe=True)


def safe_point() -> None:
    """Run the handlers that `signals_at_safe_points` has kept waiting."""
    if release := getattr(_thread, "release", None):
        release()


@contextmanager
def signals_deferred(until_safe: bool = False) -> Iterator[list[Any]]:
    """Run the handlers of any signals that arrive during the block after it. It sees the list."""
    arrived: list[tuple[int, Any]] = []
    handlers: dict[int, Any] = {}
    holding, outer = True, getattr(_thread, "release", None)

    def hold(number: int, frame: Any) -> None:
        # This stays installed if another signal's handler raises while they are being put back.
        if holding and not (until_safe and _is_in_users_code(frame)):
            arrived.append((number, frame))
        else:
            handlers[number](number, frame)

    def release() -> None:
        if arrived:
            with ExitStack() as pending:
                while arrived:
                    number, frame = arrived.pop()
                    pending.callback(handlers[number], number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    system.set_python_handler(number, hold)
        _thread.release = release if until_safe else None
        yield arrived
    finally:
        _thread.release, holding = outer, False
        for code, handler in handlers.items():
            system.set_python_handler(code, handler)
        release()


def _is_in_users_code(frame: FrameType | None) -> bool:
    """Whether `frame` is the user's, or a part of the standard library that the user called."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _CHANGE_TORCH_STATE:
            return False
        # What a dataclass or a named tuple generates has no file, and says nothing of its caller.
        if package not in sys.stdlib_module_names and frame.f_code.co_filename != "<string>":
            return True
        frame = frame.f_back
    return False
