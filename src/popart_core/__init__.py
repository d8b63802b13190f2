"""The other name under which PopART programs import `popart`."""

from popart import *  # noqa: F403
