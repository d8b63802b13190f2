"""Carries a step's inputs and anchors between NumPy and the engine."""
