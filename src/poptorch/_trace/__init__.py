"""Runs `forward` once, with the IPU's habits, to describe the model to the engine."""
