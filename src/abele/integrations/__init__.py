"""Brings `abele.compile` to `torch.compile` and to training frameworks."""
