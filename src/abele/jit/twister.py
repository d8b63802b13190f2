"""Dropout's masks."""

from typing import Any

from torch import Tensor


def bernoulli_(mask: Tensor, *args: Any, **options: Any) -> Tensor:
    return mask.bernoulli_(*args, **options)
