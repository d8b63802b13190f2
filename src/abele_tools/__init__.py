"""The work of `abele run`, `check` and `doctor`. Unlike the engine, it may use the front ends."""
