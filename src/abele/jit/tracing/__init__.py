"""Runs a function once without effect, to learn what it reads, computes and writes."""
