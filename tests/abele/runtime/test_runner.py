"""A program that is planned by hand, run with no step or session."""

import pytest
import torch
from native_support import slot_like

from abele import ops
from abele.capture import trace
from abele.errors import Fault
from abele.ir.program import Phase, Program
from abele.ir.slots import Role
from abele.passes.segments import Planner
from abele.runtime.runner import Runner

TOTAL, SCALE, INPUT, OUTPUT = range(4)


def summing(scale, iterations):
    def step(total, scale, x):
        new = total + scale * ops.guard(x, x >= 0, "negative") + torch.tensor([0.0, 1, 2])
        return new, new.sum()

    planner, x = Planner(), torch.zeros(3)
    planner.add(slot_like(x, Role.STATE))
    planner.add(slot_like(x, Role.STATE))
    planner.add(slot_like(x, Role.INPUT, (1, 0, 0)))
    planner.add(slot_like(x[0], Role.OUTPUT, (1, 0, 0)))
    steps = planner.steps(trace(step, x, x, x), (TOTAL, SCALE, INPUT), (TOTAL, OUTPUT))
    program = Program(tuple(planner.slots), tuple(planner.segments), (Phase(steps),))
    return Runner(program, planner.constants | {SCALE: scale}, False, iterations)


def test_it_runs_on_the_bound_tensors_and_stops_at_a_fault(backend):
    scale, x, sums = torch.rand(3), torch.rand(4, 3), torch.empty(4)
    runner = summing(scale, 4)
    runner.frame.bind(INPUT, x)
    runner.frame.bind(OUTPUT, sums)
    runner.run(4)
    totals = (scale * x + torch.arange(3)).cumsum(0)
    assert runner.chooser.backend == backend
    torch.testing.assert_close(sums, totals.sum(1))

    own = torch.zeros(3)
    runner.frame.bind(TOTAL, own)
    runner.frame.version += 1
    x[2, 0] = -1
    with pytest.raises(Fault, match="negative"):
        runner.run(4)
    assert runner.frame.finished[0] == 2
    torch.testing.assert_close(own, totals[1])
