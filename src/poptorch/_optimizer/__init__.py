"""Reads a torch optimizer for the engine, and keeps its settings and state in step."""
