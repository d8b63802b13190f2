"""Joining and cutting batches that are already collated."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from poptorch._errors import Error
from poptorch._structures import (
    FieldParser,
    dict_like,
    parser_for,
    registerGeometricCustomArgParsers,
    sequence_like,
    tensors_in,
)


@dataclass(frozen=True)
class Regrouping:
    """Makes batches of `size` rows, or with `whole_batches`, of `size` batches each."""

    size: int
    drop_last: bool
    whole_batches: bool = False

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        registerGeometricCustomArgParsers()
        return self._by_batches(batches) if self.whole_batches else self._by_rows(batches)

    def count(self, total: int) -> int:
        """How many batches `total` rows, or whole batches, make."""
        return total // self.size if self.drop_last else -(-total // self.size)

    def _by_batches(self, batches: Iterable[Any]) -> Iterator[Any]:
        remaining = (batch for batch in batches)  # Calling iter() again would rewind some loaders.
        while group := list(itertools.islice(remaining, self.size)):
            if len(group) == self.size or not self.drop_last:
                yield joined(group)

    def _by_rows(self, batches: Iterable[Any]) -> Iterator[Any]:
        pieces: list[Any] = []
        filled = 0
        for batch in batches:
            rows, start = _rows(batch), 0
            while start < rows:
                stop = min(rows, start + self.size - filled)
                pieces.append(batch if stop - start == rows else _cut(batch, rows, start, stop))
                filled, start = filled + stop - start, stop
                if filled == self.size:
                    yield joined(pieces)
                    pieces, filled = [], 0
        if pieces and not self.drop_last:
            yield joined(pieces)


@dataclass(frozen=True)
class Regrouped:
    """`source` with a regrouping applied to each pass over it."""

    source: Iterable[Any]
    regrouping: Regrouping

    def __iter__(self) -> Iterator[Any]:
        return self.regrouping(self.source)


def _rows(batch: Any) -> int:
    tensors = tensors_in(batch)
    if not tensors or tensors[0].dim() == 0:
        raise Error(
            f"A batch ({type(batch).__name__}) cannot be rebatched, because it holds no tensor "
            "with a batch dimension. Register a parser for its type, or use DataLoaderMode.Sync."
        )
    return len(tensors[0])


def joined(batches: list[Any]) -> Any:
    """One batch that holds the rows of several."""

    def join(columns: Sequence[Any]) -> Any:
        if isinstance(columns[0], Tensor):
            return torch.cat([torch.atleast_1d(column) for column in columns])
        return [row for column in columns for row in column]

    return batches[0] if len(batches) == 1 else _map_columns(join, batches)


def _cut(batch: Any, rows: int, start: int, stop: int) -> Any:
    def cut(columns: Sequence[Any]) -> Any:
        (column,) = columns
        shape = column.shape if isinstance(column, Tensor) else (len(column),)
        if shape[:1] != (rows,):
            raise Error(
                f"A batch of {rows} rows cannot be rebatched, because part of it has the shape "
                f"{list(shape)}. Give every part one row per sample, or use DataLoaderMode.Sync."
            )
        return column[start:stop]

    return _map_columns(cut, [batch])


def _map_columns(function: Callable[[Sequence[Any]], Any], batches: Sequence[Any]) -> Any:
    """One batch from several alike. A column is a tensor, or a list such as one of file names."""
    first = batches[0]
    parser = parser_for(first)
    if isinstance(parser, FieldParser) and len(batches) > 1:
        return parser.joined(batches)
    if parser:
        columns = zip(*map(parser.yieldTensors, batches), strict=True)
        return parser.reconstruct(first, map(function, columns))
    if isinstance(first, dict):
        items = {key: _map_columns(function, [batch[key] for batch in batches]) for key in first}
        return dict_like(first, items)
    if isinstance(first, list | tuple) and tensors_in(first):
        parts = zip(*batches, strict=True)
        return sequence_like(first, [_map_columns(function, part) for part in parts])
    if isinstance(first, Tensor | list | tuple):
        return function(batches)
    if not isinstance(first, str | int | float | None) or any(b != first for b in batches):
        raise Error(
            f"Batches cannot be regrouped, because they hold a {type(first).__name__} that is "
            "neither a tensor nor the same plain value in each. Make it a tensor, or register a "
            "parser with poptorch.registerCustomArgParser."
        )
    return first
