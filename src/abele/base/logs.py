"""Where a front end's log goes."""

import logging
import sys

STANDARD_STREAMS = ("stderr", "stdout")


class StandardStream(logging.Handler):
    """Writes to whatever `sys.stderr` or `sys.stdout` is at the time, so redirection works."""

    def __init__(self, stream: str) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record) + "\n", end="", file=getattr(sys, self._stream), flush=True)
        except Exception:
            self.handleError(record)
