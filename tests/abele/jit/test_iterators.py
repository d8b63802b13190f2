"""Lists from outside that reach C code through a generator, a callback or an iterable object."""

import bisect
import functools
import itertools
import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import abele


class Delegating:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Yielding(Delegating):
    def __iter__(self):
        yield from (self.rows[i] for i in range(2))


class Stepping(Delegating):
    place = -1

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        if self.place == len(self.rows):
            raise StopIteration
        return self.rows[self.place]


class Indexed:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, index):
        return self.rows[index]


def generated(rows):
    for row in rows:  # noqa: UP028
        yield row


def delegated(rows):
    yield from generated(rows)


SOURCES = {
    "generator": generated,
    "yield from": delegated,
    "map": lambda rows: map(lambda i: rows[i], range(2)),  # noqa: C417
    "map of a method": lambda rows: map(rows.__getitem__, range(2)),
    "starmap": lambda rows: itertools.starmap(lambda i: rows[i], [(0,), (1,)]),
    "islice": lambda rows: itertools.islice(generated(rows), 2),
    "chain": lambda rows: itertools.chain.from_iterable([rows]),
    "__iter__": Delegating,
    "__iter__ that yields": Yielding,
    "__next__": Stepping,
    "__getitem__": Indexed,
}
CONSUMERS = {
    "max": lambda items: max(items)[1],
    "sorted": lambda items: sorted(zip(items, range(2), strict=True))[0][1],
    "in": lambda items: [[9.0], 5.0] in items,
    "groupby": lambda items: len([None for _ in itertools.groupby(items)]),
}


def sort_in_place(key):
    order = [0, 1]
    order.sort(key=key)
    return order[0]


KEYED = {
    "max": lambda key: max(range(2), key=key),
    "sorted": lambda key: sorted(range(2), key=key)[0],
    "sort": sort_in_place,
    "bisect": lambda key: bisect.bisect_left(range(2), [[5.0]], key=key),
    "groupby": lambda key: len(list(itertools.groupby(range(2), key))),
    "sentinel": lambda key: len(list(itertools.islice(iter(lambda: key(0), [[9.0], 5.0]), 2))),
}


def check(read, state, changes):
    """`read(state)` is compiled and follows each change, at least one of which alters it."""
    step = abele.compile(lambda x: x * read(state), strict=True)
    seen = set()
    for change in (lambda: None), *changes:
        change()
        seen.add(expected := read(state))
        for _ in range(3):
            assert step(torch.ones(())).item() == expected
    assert len(seen) > 1
    assert abele.explain(step).compiled_calls >= 3


def check_rows(read):
    rows = [[[1.0], 5.0], [[2.0], 5.5]]

    def level():
        rows[1][0][0], rows[1][1] = 9.0, 5.0

    check(read, rows, [lambda: rows[0][0].__setitem__(0, 9.0), level])


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_change_deep_in_an_item_is_seen(source, consumer):
    check_rows(lambda rows: CONSUMERS[consumer](SOURCES[source](rows)))


@pytest.mark.parametrize("written_in", ["Python", "C"])
@pytest.mark.parametrize("name", KEYED)
def test_a_change_deep_in_a_key_is_seen(name, written_in):
    check_rows(
        lambda rows: KEYED[name](rows.__getitem__ if written_in == "C" else lambda i: rows[i])
    )


@pytest.mark.parametrize(
    "choose", [filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile]
)
def test_a_list_that_a_predicate_returns_is_tested_again(choose):
    rows = [[], []]
    check(
        lambda rows: sum(1 for _ in choose(rows.__getitem__, range(2))),
        rows,
        [lambda: rows[0].append(1)],
    )


def test_changing_texts_that_are_poured_into_a_set():
    state = SimpleNamespace(count=0)
    changes = [functools.partial(setattr, state, "count", n) for n in (1, 2, 3, 0)]
    check(lambda state: len({*(f"h{n}" for n in (state.count, 3))}), state, changes)


@pytest.mark.parametrize(
    "fetch",
    [
        lambda state: next(generated([state.rows])),
        lambda state: next(map(lambda each: each.rows, [state])),  # noqa: C417
        lambda state: functools.reduce(getattr, ["rows"], state),
        lambda state: dict(generated([("log", state.rows)]))["log"],
    ],
)
def test_a_long_list_that_is_only_handed_on_is_not_read(fetch):
    state = Indexed([1.0] * 20_000)
    check(lambda state: fetch(state)[0], state, [lambda: operator.setitem(state.rows, 0, 2.0)])


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_arrays_that_a_generator_yields_to_sum():
    arrays = [np.ones(2), np.ones(2)]
    step = abele.compile(lambda x: x * float(sum(array for array in arrays)[0]))
    for value in 1, 1, 1, 5, 5, 7:
        arrays[0][0] = value
        assert step(torch.ones(())).item() == value + 1
