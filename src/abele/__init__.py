"""The engine behind `poptorch` and `popart`: it compiles a whole training loop and runs it."""

__version__ = "0.1.0"
