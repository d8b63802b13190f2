"""The pieces of a page: figures, charts and tables. Whatever is not `Html` is shown as text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple


class Html(str):
    """Text that is already markup."""


class Amount(NamedTuple):
    """A cell that shows `text` and sorts by `number`."""

    number: float
    text: str


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An element. In an attribute's name, a trailing `_` is dropped and any other is a hyphen."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(item))}"'
        for key, item in attributes.items()
    )
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{listed}>{inside}</{name}>")


def duration(seconds: float) -> Amount:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return Amount(seconds, f"{_figures(seconds / size)} {unit}")


def size(count: int) -> Amount:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    figures = _figures(count / 1024**power) if power else count
    return Amount(count, f"{figures} {('B', 'KiB', 'MiB', 'GiB')[power]}")


def share(part: float, whole: float) -> Amount:
    fraction = part / whole if whole else 0.0
    return Amount(fraction, f"{fraction:.1%}")


def count(number: float) -> Amount:
    return Amount(number, f"{number:,.10g}")


def _figures(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def figure(label: str, amount: str, detail: str) -> Html:
    """A headline number."""
    return tag("div", tag("dt", label), tag("dd", amount), tag("dd", detail, class_="note"))


def section(title: str, note: str, *content: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content)


def bars(rows: Sequence[tuple[str, Amount]], colour: str) -> Html:
    """A horizontal bar for each row, with its share of their sum."""
    numbers = [amount.number for _, amount in rows]
    cells: list[Html] = []
    for name, amount in rows:
        bar = tag("div", style=f"width:{share(amount.number, max(numbers)).text}")
        cells += [
            tag("span", tag("bdi", name), class_="label", title=name),
            tag("div", bar, class_="bar"),
            tag("span", amount.text, class_="number"),
            tag("span", share(amount.number, sum(numbers)).text, class_="number note"),
        ]
    return tag("div", *cells, class_=f"bars {colour}")


def columns(items: Sequence[tuple[str, Amount, str]], first: str, last: str) -> Html:
    """A column for each label, amount and colour. `first` and `last` mark the ends of the axis."""
    top = max((amount for _, amount, _ in items), key=lambda amount: amount.number)
    drawn = [
        tag(
            "div",
            class_=colour,
            style=f"height:{share(amount.number, top.number).text}",
            title=f"{label}: {amount.text}",
        )
        for label, amount, colour in items
    ]
    axis = tag("div", tag("span", first), tag("span", last), class_="axis note")
    return tag(
        "div", tag("div", top.text, class_="note"), tag("div", *drawn, class_="columns"), axis
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Amount]]) -> Html:
    """A table that a click on a heading sorts, with a box that filters its rows."""
    rows = list(rows)
    numeric = [isinstance(cell, Amount) for cell in rows[0]] if rows else [False] * len(headings)
    head = [
        tag("th", tag("button", heading), class_="number" if is_number else "text", scope="col")
        for heading, is_number in zip(headings, numeric, strict=True)
    ]
    body = tag("tbody", *(tag("tr", *map(_cell, row)) for row in rows))
    grid = tag("div", tag("table", tag("thead", tag("tr", *head)), body), class_="scroll")
    search = Html('<input type="search" placeholder="Filter" aria-label="Filter the rows">')
    return tag("div", search, grid, class_="table")


def _cell(cell: str | Amount) -> Html:
    if isinstance(cell, Amount):
        return tag("td", cell.text, class_="number", data_value=cell.number)
    return tag("td", cell)


def some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
