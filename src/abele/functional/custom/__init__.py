"""Runs the custom ops that a program supplies. `abele.custom_ops` is their public face."""
