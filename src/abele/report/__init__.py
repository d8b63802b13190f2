"""Profiles: where a session's time and memory go, as a Perfetto trace and an HTML page."""

from abele.report.destination import requested_folder
from abele.report.profiler import Profiler

__all__ = ["Profiler", "requested_folder"]
