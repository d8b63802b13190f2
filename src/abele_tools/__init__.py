"""The `abele` and `poprun` commands. Unlike the engine, they may use the front ends."""
