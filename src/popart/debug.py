"""Debug contexts, which tie what a program builds to the line that built it."""

import inspect
import itertools
import json
import os
from pathlib import Path
from typing import Any

from popart.errors import popart_exception

_PACKAGE = str(Path(__file__).parent) + os.sep
_ids = itertools.count(1)


class DebugContext:
    """`DebugContext([parentInfo,] [name])`: a name, and where in the program it was given."""

    def __init__(self, parent: "DebugInfo | str | None" = None, name: str = "") -> None:
        self.name = parent if isinstance(parent, str) else name
        self.parent_id = parent.getId() if isinstance(parent, DebugInfo) else 0
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        self.file = frame.f_code.co_filename if frame else ""
        self.function = frame.f_code.co_name if frame else ""
        self.line = frame.f_lineno if frame else 0


Debug = DebugContext | str


def as_context(debug: Debug) -> DebugContext:
    return debug if isinstance(debug, DebugContext) else DebugContext(debug)


class _Log:
    """The debug infos that ended while a file was open for them."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.contexts: list[dict[str, Any]] = []
        self.strings: dict[str, int] = {}

    def number(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))


_log = _Log()


class DebugInfo:
    """Values attached to a context. It is written to the open debug file when it is destroyed."""

    def __init__(self, context: Debug, layer: str) -> None:
        self._context = as_context(context)
        self._values: dict[str, Any] = {"id": next(_ids), "layer": layer}

    def setValue(self, key: str, value: str) -> None:
        """Attach a value, to be written with the context."""
        self._values[key] = value

    def getId(self) -> int:
        """A number that is unique in this process, counted from 1."""
        return int(self._values["id"])

    def __del__(self, log: _Log = _log) -> None:
        if log.path is None:
            return
        context = self._context
        location = {
            "fileName": log.number(context.file),
            "functionName": log.number(context.function),
            "lineNumber": context.line,
        }
        origin = {"name": log.number(context.name), "parentId": context.parent_id}
        log.contexts.append(self._values | origin | {"location": location})


def initializePoplarDebugInfo(filename: str | os.PathLike[str], format: str = "json") -> None:
    """Collect debug infos until `closePoplarDebugInfo`, which writes them to `filename`."""
    if format != "json":
        raise popart_exception(f"Debug information cannot be written as {format!r}. Use 'json'.")
    _log.path, _log.contexts, _log.strings = Path(filename).absolute(), [], {}


def closePoplarDebugInfo() -> None:
    """Write the file that `initializePoplarDebugInfo` named."""
    path, _log.path = _log.path, None
    if path is not None:
        text = json.dumps({"contexts": _log.contexts, "stringTable": list(_log.strings)})
        path.write_text(text, encoding="utf-8")
