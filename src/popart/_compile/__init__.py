"""Turns a model and a session's settings into a step of the engine, and runs it."""
