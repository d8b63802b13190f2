"""The table of ports."""

from abele.functional.custom.op import Functions

GRAPHCORE = "ai.graphcore"
PORTS = Functions()
