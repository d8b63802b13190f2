"""Waiting for other processes, without fixed sleeps."""

import subprocess
import time


def eventually(condition, seconds=60):
    """Return once `condition()` is true. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never became true."
        time.sleep(0.02)


def is_running(pid):
    """Whether the process exists and is not a zombie."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state.strip()) and not state.strip().startswith(b"Z")
