"""Random training steps against eager PyTorch. Set FUZZ_SEEDS to "start:stop" for a long run."""

import os

import pytest
import torch
from native_support import assert_matches_eager, load, plan, run, with_gradients
from random_graphs import Maker, random_step

from abele.backends.native import fusion
from abele.backends.replay import as_function
from abele.ir.slots import Place

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:8").split(":")))
BATCH = 8


def results_with(threads, program, contents):
    before = torch.get_num_threads()
    executable, frame, _ = load(program, {index: x.clone() for index, x in contents.items()})
    torch.set_num_threads(threads)
    try:
        for index in range(len(program.segments)):
            executable.run_segment(index, Place(0, 0, 0))
    finally:
        torch.set_num_threads(before)
    return [[frame.stacks[slot] for slot in segment.writes] for segment in program.segments]


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_random_steps_match_eager_with_any_number_of_threads(first, monkeypatch):
    # Share even small work, so that a missing barrier or a wrong split shows.
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 2000)
    monkeypatch.setattr(fusion, "_SHARED_CALL", 2000)
    cases = [random_step(seed) for seed in range(first, first + BATCH)]
    program, contents = plan(cases, updates=True)
    alone, together = (results_with(threads, program, contents) for threads in (1, 3))
    for seed, (case, results, others) in enumerate(zip(cases, alone, together, strict=True), first):
        print("seed", seed)
        assert_matches_eager(results, *case, slack=8)
        assert all(map(torch.equal, results, others))


def tangled(seed):
    """Views, casts and changes of two arguments that are one tensor, and a part of that."""

    def function(x):
        whole = x.clone()
        return Maker(seed, []).tangle([whole, whole, whole[1:]], 16)

    x = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(seed))
    return with_gradients(function), [x.requires_grad_()]


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_random_aliases_match_eager_on_both_backends(first):
    cases = [tangled(seed) for seed in range(first, first + BATCH)]
    program, contents = plan(cases)
    for case, segment, outcome in zip(cases, program.segments, run(cases), strict=True):
        replayed = as_function(segment)(*(contents[slot] for slot in segment.reads))
        assert_matches_eager(replayed, *case, slack=8)
        assert_matches_eager(outcome.results, *case, slack=8)
