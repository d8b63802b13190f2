"""Profiles: where a program's time and memory go, as a Perfetto trace and an HTML page."""

from abele.report.destination import folder_for, requested_folder
from abele.report.profile import Span, Subject
from abele.report.profiler import Profiler

__all__ = ["Profiler", "Span", "Subject", "folder_for", "requested_folder"]
