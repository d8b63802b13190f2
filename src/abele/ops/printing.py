"""Prints tensors, and their gradients, from inside a running step."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abele.ir.graph import declare_effect
from abele.ops import define
from abele.ops.gradients import with_gradient

NOTATIONS = ("auto", "fixed", "scientific", "none")

_GAP = "..."


class Style(NamedTuple):
    threshold: int = 1000
    """With more elements than this, only the edges of each dimension are shown. 0 shows all."""
    edge_items: int = 3
    line_width: int = 75
    """Longer rows are wrapped. 0 wraps none."""
    digits: int = 8
    notation: str = "auto"
    """One of `NOTATIONS`."""
    separator: str = " "
    opening: str = "["
    closing: str = "]"


def printed(x: Tensor, title: str, style: Style, gradient_title: str | None = None) -> Tensor:
    """A copy of `x`, which is printed to stderr each time that it is computed, even if unused.

    Its gradient is printed too if it has a title.
    """
    if style.notation not in NOTATIONS:
        raise ValueError(f"The float format must be one of {NOTATIONS}, not {style.notation!r}.")

    def show(x: Tensor, title: str | None) -> Tensor:
        if title is not None:
            _print(x, title, *style)
        return x.clone()

    return with_gradient(x, lambda x: show(x, title), lambda grad: show(grad, gradient_title))


@define(
    "print(Tensor x, str title, int threshold, int edge_items, int line_width, int digits, "
    "str notation, str separator, str opening, str closing) -> Tensor",
    lambda x, *_: x.new_empty((), dtype=torch.bool),
)
def _print(x: Tensor, title: str, *style: Any) -> Tensor:
    print(f"{title}: " * bool(title) + formatted(x, Style(*style)), file=sys.stderr, flush=True)
    return x.new_ones((), dtype=torch.bool)


declare_effect(_print)


def formatted(x: Tensor, style: Style) -> str:
    """`x` as text, with a line for each row."""
    values = (x.double() if x.is_floating_point() else x).numpy(force=True)
    edge = max(style.edge_items, 1)
    gaps = [0 < style.threshold < values.size and size > 2 * edge for size in values.shape]
    for axis in np.flatnonzero(gaps):
        values = values.take([*range(edge), *range(-edge, 0)], axis)
    spell = _speller(values, style)
    words = [spell(number) for number in values.ravel().tolist()]
    width = max(map(len, words), default=0)

    def block(part: Any, depth: int) -> str:
        if depth == values.ndim:
            return str(part).rjust(width)
        items = [block(item, depth + 1) for item in part]
        if gaps[depth]:
            items.insert(edge, _GAP)
        if depth == values.ndim - 1:
            return _row(items, depth, style)
        lines = "".join(f"\n{' ' * (depth + 1)}{item}" for item in items)
        return f"{style.opening}{lines}\n{' ' * depth}{style.closing}"

    return block(np.array(words).reshape(values.shape), 0)


def _speller(values: np.ndarray, style: Style) -> Callable[[Any], str]:
    """One notation for all of `values`, in which the largest has `style.digits` digits."""
    digits = max(style.digits, 1)
    if values.dtype.kind != "f":
        return str
    if style.notation == "none":
        return f"{{:.{digits}g}}".format
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    largest, smallest = sizes.max(initial=0), sizes.min(initial=math.inf)
    whole = len(str(int(largest)))
    loses_digits = whole > digits or smallest < 10.0 ** (whole - digits + min(digits - 1, 2))
    if style.notation == "scientific" or (style.notation == "auto" and loses_digits):
        return f"{{:.{digits - 1}e}}".format
    return f"{{:.{max(digits - whole, 0)}f}}".format


def _row(words: list[str], depth: int, style: Style) -> str:
    text, column = style.opening, depth + len(style.opening)
    for number, word in enumerate(words):
        if number and 0 < style.line_width <= column + len(style.separator + word):
            text += f"{style.separator.rstrip()}\n{' ' * (depth + 2)}"
            column = depth + 2
        elif number:
            word = style.separator + word
        text, column = text + word, column + len(word)
    return text + style.closing
