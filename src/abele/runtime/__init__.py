"""Holds a program's state and runs its loop."""
