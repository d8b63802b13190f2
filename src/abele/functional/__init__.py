"""Torch functions for a captured model to call: loops, collectives, layers that need help."""
