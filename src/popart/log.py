"""PopART's loggers, steered by `getLogger` and the POPART_LOG_* variables."""

import json
import logging
import os
from pathlib import Path

from abele.base.logs import STANDARD_STREAMS, StandardStream
from popart.errors import popart_exception

_LEVELS = {
    "TRACE": logging.DEBUG - 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}
_MODULES = (
    "popart",
    "session",
    "ir",
    "devicex",
    "transform",
    "pattern",
    "builder",
    "op",
    "opx",
    "ces",
    "python",
)
_root = logging.getLogger("popart")


class Logger:
    """The log of one module, or of all of them."""

    def __init__(self, name: str = "all") -> None:
        if name != "all" and name not in _MODULES:
            raise popart_exception(
                f"Unknown logging module {name!r}. Choose all, {', '.join(_MODULES)}."
            )
        self._modules = _MODULES if name == "all" else (name,)
        logger = _root.getChild("python" if name == "all" else name)
        self.debug, self.info, self.warn = logger.debug, logger.info, logger.warning
        self.error, self.critical = logger.error, logger.critical

    def setLevel(self, level: str) -> None:
        """Show messages of `level` and above: TRACE, DEBUG, INFO, WARN, ERR, CRITICAL or OFF."""
        number = _LEVELS.get(level.strip().upper())
        if number is None:
            raise popart_exception(f"Unknown log level {level!r}. Choose {', '.join(_LEVELS)}.")
        for module in self._modules:
            _root.getChild(module).setLevel(number)


def getLogger(name: str = "all") -> Logger:
    """The logger of the module `name`."""
    return Logger(name)


def _module_levels(path: str) -> dict[str, str]:
    try:
        levels = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        return {module: str(level) for module, level in levels.items()}
    except (OSError, ValueError, AttributeError) as error:
        raise popart_exception(
            f"POPART_LOG_CONFIG names {path!r}, which must be a JSON file that maps modules to "
            f"levels: {error}"
        ) from error


def configure() -> None:
    """Apply POPART_LOG_DEST, POPART_LOG_LEVEL and POPART_LOG_CONFIG."""
    destination = os.environ.get("POPART_LOG_DEST") or "stderr"
    handler = (
        StandardStream(destination)
        if destination in STANDARD_STREAMS
        else logging.FileHandler(destination, encoding="utf-8", delay=True)
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname).1s: %(message)s"))
    _root.handlers, _root.propagate = [handler], False
    Logger().setLevel(os.environ.get("POPART_LOG_LEVEL") or "WARN")
    if path := os.environ.get("POPART_LOG_CONFIG"):
        for module, level in _module_levels(path).items():
            Logger(module).setLevel(level)


configure()
