"""Rewrites of the graph: tables of rules applied during capture, and passes run after it."""
