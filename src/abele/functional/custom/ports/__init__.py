"""Ports of the Poplar ops that public programs bring with them, a file for each family."""

from abele.functional.custom.ports import addons, applications, detection, quantization
from abele.functional.custom.ports.table import PORTS

__all__ = ["PORTS", "addons", "applications", "detection", "quantization"]
