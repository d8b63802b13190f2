"""What `abele check` says about a line of a program, and how it is shown."""

import enum
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Verdict(enum.Enum):
    WORKS = "works"
    NO_EFFECT = "no effect"
    UNSURE = "unsure"
    PORT = "needs a port"


class Place(NamedTuple):
    file: Path
    line: int = 1
    cell: int = 0
    """In a notebook, the cell's number from 1. The line is then counted within the cell."""

    def __str__(self) -> str:
        return f"{self.file}{f':cell {self.cell}' * bool(self.cell)}:{self.line}"


class Finding(NamedTuple):
    place: Place
    verdict: Verdict
    text: str


def report(findings: Iterable[Finding], files: int, brief: bool = False) -> Iterator[str]:
    """A line for each finding, the most serious last, then the totals."""
    ordered = sorted(
        set(findings), key=lambda f: (f.place.file, f.place.cell, f.place.line, f.text)
    )
    totals = []
    for verdict in Verdict:
        chosen = [finding for finding in ordered if finding.verdict is verdict]
        if verdict is Verdict.WORKS:  # Only the first use in each file.
            firsts = {(each.place.file, each.text): each for each in reversed(chosen)}
            chosen = [each for each in chosen if firsts[each.place.file, each.text] is each]
        totals.append(f"{verdict.value}: {len(chosen)}")
        if chosen and not (brief and verdict in (Verdict.WORKS, Verdict.NO_EFFECT)):
            yield from (_printable(f"{f.place}: {verdict.value}: {f.text}") for f in chosen)
            yield ""
    yield f"Read {files} file{'s' * (files != 1)}. {', '.join(totals).capitalize()}."


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
