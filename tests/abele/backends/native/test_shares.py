"""Each kernel's share of the team, and who meets at each barrier."""

import random
from itertools import combinations

import torch
from native_support import plan

from abele.backends import native
from abele.backends.native.shares import WHOLE_TEAM, meetings


def steps_of(function, *shapes):
    return native.generate(plan([(function, [torch.ones(shape) for shape in shapes])])[0]).steps


def test_shares_grow_with_the_work_and_more_slowly():
    shares = [steps_of(torch.mm, (n, n), (n, n))[0].threads for n in (32, 60, 128, 256, 512, 2048)]
    assert shares == [1, 2, 16, 32, 128, WHOLE_TEAM]


def test_a_thin_product_is_shared_by_the_memory_that_it_reads():
    (thin,), (square,) = (steps_of(torch.mm, (m, k), (k, k)) for m, k in ((1, 768), (84, 84)))
    assert abs(thin.load - square.load) < 0.2
    assert (thin.threads, square.threads) == (32, 8)


def test_small_kernels_among_large_ones_meet_only_each_other():
    def function(x, small, large):
        return (x @ large @ small @ small @ small).repeat(8, 8).sin()

    steps = steps_of(function, (60, 30_000), (60, 60), (30_000, 60))
    assert [step.threads for step in steps][:4] == [128, 2, 2, 2]
    assert [step.meeting for step in steps][:4] == [WHOLE_TEAM, 128, 2, 2]


def test_every_thread_knows_of_all_the_work_before_the_last_barrier():
    draw, team = random.Random(0), 12
    for _ in range(200):
        shares = draw.choices([1, 2, 4, 8, 16], k=10)
        barriers = [True, *draw.choices([True, False], k=9)]
        known, done, due = [set() for _ in range(team)], set(), set()
        for step, meeting in enumerate(meetings(shares, barriers)):
            for one, other in combinations(known[:meeting], 2):
                one |= other
                other |= one
            due = set(done) if barriers[step] else due
            for rank, seen in enumerate(known[: shares[step]]):
                assert seen >= due
                seen.add((step, rank))
                done.add((step, rank))
