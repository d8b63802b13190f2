"""PopTorch's log: `logger` for the front end, and `backend_logger` for what a device does."""

import logging
import os

from abele.base.logs import STANDARD_STREAMS, StandardStream

TRACE = 5

logger = logging.getLogger("poptorch::python")
backend_logger = logging.getLogger("abele")

_NUMBERS = {
    "TRACE": 0,
    "TRACE_ALL": 0,
    "DEBUG": 1,
    "DEBUG_IR": 1,
    "INFO": 2,
    "WARN": 3,
    "ERR": 4,
    "OFF": 6,
}
_PYTHON_LEVELS = {
    0: TRACE,
    1: logging.DEBUG,
    2: logging.INFO,
    3: logging.WARNING,
    4: logging.ERROR,
    6: logging.CRITICAL + 1,
}
_POPART_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL", "OFF")


def setLogLevel(level: str | int) -> None:
    """Choose how much is logged: TRACE (0), DEBUG (1), INFO (2), WARN (3), ERR (4) or OFF (6)."""
    if isinstance(level, int):
        if level not in _PYTHON_LEVELS:
            raise ValueError(f"Invalid log level integer: {level}. Use 0 to 4, or 6 for no log.")
    elif level in _NUMBERS:
        level = _NUMBERS[level]
    else:
        raise ValueError(
            f"Unknown log level: {level}. Valid values are DEBUG, ERR, INFO, OFF, TRACE and WARN"
        )
    logger.setLevel(_PYTHON_LEVELS[level])
    backend_logger.setLevel(_PYTHON_LEVELS[level])


def setPopartLogLevel(level: str) -> None:
    """Check `level`. There is no PopART layer under PopTorch here, so nothing more is logged."""
    if level not in _POPART_LEVELS:
        raise ValueError(f"Level must be one of {', '.join(_POPART_LEVELS)}, not {level!r}.")


class _Formatter(logging.Formatter):
    def __init__(self, source: str):
        super().__init__()
        self._source = source

    def formatMessage(self, record: logging.LogRecord) -> str:
        clock = f"{self.formatTime(record, '%H:%M:%S')}.{int(record.msecs):03d}"
        level = "trace" if record.levelno <= TRACE else record.levelname.lower()
        return f"[{clock}] [{self._source}] [{level}] {record.message}"


def _send(log: logging.Logger, source: str, destination: str) -> None:
    handler: logging.Handler
    if destination in STANDARD_STREAMS:
        handler = StandardStream(destination)
    else:
        try:
            handler = logging.FileHandler(os.path.expanduser(destination), encoding="utf-8")
        except OSError as error:
            raise ValueError(
                f"POPTORCH_LOG_DEST names a file that cannot be written ({error}). "
                "Set it to stderr, stdout or a file in a folder that exists."
            ) from None
    handler.setFormatter(_Formatter(source))
    log.addHandler(handler)


def _configure_from_environment() -> None:
    _send(logger, "poptorch::python", "stderr")
    _send(backend_logger, "poptorch:cpp", os.environ.get("POPTORCH_LOG_DEST") or "stderr")
    level = os.environ.get("POPTORCH_LOG_LEVEL", "").strip().upper() or "WARN"
    setLogLevel(int(level) if level.isdecimal() else level)


_configure_from_environment()
