"""A change to a part of a tensor touches only that part, and gives what a copy would."""

import os
import random

import pytest
import torch
from native_support import assert_matches_eager, load, plan, run, with_gradients

from abele import ops
from abele.backends import native
from abele.backends.native.loops import Loop, count
from abele.backends.native.lowering import lower
from abele.errors import Fault
from abele.ir.slots import Place

ROWS, WIDTH = 32, 20
SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:6").split(":")))


def elements_written(function, *arguments, updates=False):
    program, _ = plan([(function, arguments)], updates)
    tasks = lower(program.segments[0], program.slots, (), False)
    return sum(count(task.axes) for task in tasks if isinstance(task, Loop))


def fill(x):
    out, h = torch.zeros_like(x), x[:, 0]
    for t in range(x.shape[1]):
        out[:, t] = h = torch.tanh(h + x[:, t] + out[:, t - 1])
    return out


def test_filling_rows_and_its_gradient_take_linear_work():
    short, long = (
        elements_written(with_gradients(fill), torch.zeros(4, steps, 8, requires_grad=True))
        for steps in (10, 40)
    )
    assert long < 4.2 * short


def test_steps_that_differ_by_an_offset_share_their_code():
    def functions(steps):
        x = torch.zeros(4, steps, 8, requires_grad=True)
        return len(native.generate(plan([(with_gradients(fill), [x])])[0]).functions)

    assert functions(120) <= functions(40) + 2


CHANGES = {
    "index_copy": lambda bank, rows, places: bank.index_copy(0, places, rows),
    "index_add": lambda bank, rows, places: bank.index_add(0, places, rows),
    "index_put": lambda bank, rows, places: bank.index_put((places,), rows),
    "slice": lambda bank, rows, _: bank.slice_scatter(rows + bank[:2], 0, 1, 3),
    "descent": lambda bank, rows, places: bank.add(
        torch.zeros_like(bank).index_add(0, places, rows * bank[places]), alpha=-0.5
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHANGES)
def test_changing_rows_of_state_costs_those_rows(name, dtype):
    def step(bank, rows, places):
        old = 2 * bank[2:4]
        changed = CHANGES[name](bank, rows, places)
        return changed, rows, places, changed[:2] + old

    arguments = torch.zeros(1000, 8, dtype=dtype), torch.ones(2, 8, dtype=dtype), torch.arange(2)
    sums_in_float32 = dtype is torch.bfloat16 and name in ("index_add", "descent")
    assert (elements_written(step, *arguments, updates=True) < 200) != sums_in_float32


def test_a_repeated_index_is_checked_once_and_messages_are_not_stored():
    def propagate(x, source, target):
        spread = target.view(-1, 1).expand(-1, x.shape[1])
        spread = ops.guard(spread.clamp(0, 9), spread.clamp(0, 9) == spread, "")
        return torch.zeros_like(x).scatter_add(0, spread, x[source])

    edges = torch.arange(500) % 10
    program, _ = plan([(propagate, [torch.zeros(10, 300), edges, edges])])
    assert native.generate(program).arena_bytes < 10 * 300 * 4


def test_a_later_fault_leaves_the_state_as_it_was():
    def early(bank, row):
        return bank.select_scatter(row, 0, 3), ops.guard(row, row < 0, "early")

    def late(bank, row):
        changed = bank.select_scatter(row, 0, 3)
        return changed, ops.guard(row, changed.sum(0) < 0, "late")

    arguments = [torch.zeros(ROWS, WIDTH), torch.ones(WIDTH)]
    program, contents = plan([(early, arguments), (late, arguments)], updates=True)
    executable, frame, _ = load(program, contents)
    for index, message in enumerate(["early", "late"]):
        with pytest.raises(Fault, match=message):
            executable.run_segment(index, Place(0, 0, 0))
        assert not frame.stacks[program.segments[index].writes[0]].any()


def test_a_later_check_that_needs_no_new_state_does_not_make_it_wait_in_a_copy():
    def step(bank, row):
        changed = bank.exp()
        total = (changed @ row).sum()
        return changed, ops.guard(row, row < 0, "late") + total

    program, contents = plan([(step, [torch.zeros(900, WIDTH), torch.ones(WIDTH)])], updates=True)
    names = [step.name for step in native.generate(program).steps]
    assert sum("exp" in name for name in names) == 1
    executable, frame, _ = load(program, contents)
    with pytest.raises(Fault, match="late"):
        executable.run_segment(0, Place(0, 0, 0))
    assert not frame.stacks[program.segments[0].writes[0]].any()


def random_changes(seed):
    """Reads and changes parts of two tensors, and of older versions of them."""

    def change(choose, x, other, rows, weight, places):
        row, at, zeros = choose.choice(rows), choose.randrange(ROWS - 2), torch.zeros_like(x)
        two = torch.stack([row, choose.choice(rows)])
        changes = [
            lambda: other[at] + row,
            lambda: x[at],
            lambda: x[places].sum(0),
            lambda: torch.tanh(other @ weight).mean(0),
            lambda: other.median(0).values,
            lambda: ops.guard(row, other[at] == other[at], ""),
            lambda: x.select_scatter(row, 0, at),
            lambda: x.select_scatter(other[:, 0], 1, at % WIDTH),
            lambda: x.slice_scatter(x[at + 1 : at + 3] + row, 0, at, at + 2),
            lambda: x.slice_scatter(other[1::2], 0, 0, ROWS, 2),
            lambda: x.index_copy(0, places, two),
            lambda: x.index_add(0, places * 0 + at, two),
            lambda: x.add(zeros.select_scatter(row, 0, at), alpha=0.5),
            lambda: zeros.index_add(0, places, two) + x,
            lambda: x + zeros.slice_scatter(two, 0, at, at + 2),
            lambda: torch.tanh(x @ weight),
        ]
        return choose.choice(changes)()

    def function(first, second, weight, places):
        choose = random.Random(seed)
        versions, rows = [[first], [second]], [weight[0]]
        for _ in range(choose.randint(4, 14)):
            chain, other = choose.choice(versions), choose.choice(choose.choice(versions))
            result = change(choose, chain[-1], other, rows, weight, places)
            (chain if result.dim() == 2 else rows).append(result)
        return versions[0][-1], versions[1][-1], weight, places, *rows[-2:]

    generator = torch.Generator().manual_seed(seed)
    shapes = (ROWS, WIDTH), (ROWS, WIDTH), (WIDTH, WIDTH)
    tensors = [torch.randn(shape, generator=generator) / 4 for shape in shapes]
    return function, [*tensors, torch.randperm(ROWS, generator=generator)[:2]]


@pytest.mark.parametrize("updates", [False, True])
def test_random_changes_match_eager(updates):
    cases = list(map(random_changes, SEEDS))
    for (function, arguments), outcome in zip(cases, run(cases, updates), strict=True):
        assert_matches_eager(outcome.results, function, arguments, slack=4)
