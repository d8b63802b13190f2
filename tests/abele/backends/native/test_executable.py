"""Slots, places, faults, prologues and operators left to PyTorch."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from native_support import load, plan, slot_like

from abele import ops
from abele.backends import native
from abele.capture import trace
from abele.errors import AbeleError, CompilerError, Fault
from abele.ir.graph import declare_effect
from abele.ir.program import Phase, Program, Segment
from abele.ir.slots import Place, Role
from abele.runtime.loop import run_in_python

HERE = Place(0, 0, 0)
MESSAGE = 'Bad "label" */ \\ é'

seen = []


@ops.define("test_native_watch(Tensor x) -> Tensor", torch.empty_like)
def watch(x):
    seen.append(x)
    if x[0] == 13:
        raise ValueError("unlucky")
    return x[:1] if x[0] == 14 else x + 1


declare_effect(watch)


def accumulating(micro_batches, replicas, through=lambda x: x, role=Role.STATE):
    """Each replica does total = total / 2 + scale^2 * x for each micro-batch, unless x < 0."""

    def step(total, scale, x):
        new = total / 2 + (scale * scale).sum() * through(ops.guard(x, x >= 0, MESSAGE))
        return new, new.sum()

    x, streamed = torch.zeros(3), (micro_batches * replicas, replicas, 1)
    slots = (
        slot_like(x, Role.STATE, (0, 0, 1)),
        slot_like(x, role),
        slot_like(x, Role.INPUT, streamed),
        slot_like(x[0], Role.OUTPUT, streamed),
    )
    segment = Segment(trace(step, x, x, x), (0, 1, 2), (0, 3))
    return Program(slots, (segment,), (Phase((0,), micro_batches, replicas),))


def loaded_with(x, **options):
    """For an `x` of [iteration, micro-batch, replica, 3]."""
    program = accumulating(*x.shape[1:3], **options)
    stacks = torch.zeros(x.shape[2], 3), torch.tensor([1.0, 0, 0]), x, torch.zeros(x.shape[:3])
    return load(program, dict(enumerate(stacks)))


def advance(executable, frame, stop):
    if not executable.run_iterations(stop):
        run_in_python(executable._source.program, frame, executable, stop)


def finish(executable, frame, stop):
    while frame.finished[0] < stop:
        advance(executable, frame, stop)


def totals(x):
    running = [torch.zeros(x.shape[2:])]
    for part in x.flatten(0, 1):
        running.append(running[-1] / 2 + part)
    return torch.stack(running[1:]).view(x.shape)


@pytest.mark.parametrize("through", [lambda x: x, lambda x: watch(x) - 1], ids=["native", "torch"])
class TestIterations:
    def test_every_place_gets_its_own_pieces(self, through):
        x = torch.rand(4, 3, 2, 3)
        executable, frame, _ = loaded_with(x, through=through)
        finish(executable, frame, 4)
        torch.testing.assert_close(frame.stacks[0], totals(x)[-1, -1])
        torch.testing.assert_close(frame.stacks[3], totals(x).sum(-1))

    def test_a_fault_keeps_the_last_update_and_the_run_can_go_on(self, through):
        x = torch.rand(5, 1, 1, 3)
        x[3, 0, 0, 1] = -1
        executable, frame, source = loaded_with(x, through=through)
        with pytest.raises(Fault) as caught:
            finish(executable, frame, 5)
        assert str(caught.value) == MESSAGE and "label" not in source.code
        assert frame.finished[0] == 3
        torch.testing.assert_close(frame.stacks[0], totals(x)[2, 0])
        x.abs_()
        finish(executable, frame, 5)
        torch.testing.assert_close(frame.stacks[0], totals(x)[4, 0])

    def test_a_long_run_returns_between_iterations(self, through):
        program = accumulating(1, 1, through)
        slots = tuple(replace(slot, steps=(0, 0, 0)) for slot in program.slots)
        executable, frame, _ = load(replace(program, slots=slots), {2: torch.ones(3)})
        advance(executable, frame, 1 << 60)
        assert 0 < frame.finished[0] < 1 << 60


def test_the_code_is_the_same_for_every_layout():
    assert native.generate(accumulating(1, 1)).code == native.generate(accumulating(7, 4)).code


@pytest.mark.parametrize(("first", "error"), [(13, ValueError), (14, AbeleError)])
def test_a_failing_operator_leaves_the_state_alone(first, error):
    executable, frame, _ = loaded_with(torch.full((1, 1, 1, 3), float(first)), through=watch)
    with pytest.raises(error):
        executable.run_segment(0, HERE)
    assert not frame.stacks[0].any()


def test_an_unused_effect_runs_and_may_keep_its_argument():
    x = torch.rand(3, 1, 1, 3)
    executable, frame, _ = loaded_with(x, through=lambda x: (watch(x * 2), x)[1])
    seen.clear()
    finish(executable, frame, 3)
    assert torch.equal(torch.stack(seen), x[:, 0, 0] * 2)


def test_work_on_fixed_state_is_redone_only_when_the_version_changes():
    executable, frame, _ = loaded_with(torch.ones(1, 1, 1, 3))
    executable.set_profiling(True)
    for _ in range(3):
        executable.run_segment(0, HERE)
    assert sorted({timing.calls for timing in executable.profile()}) == [1, 3]
    frame.stacks[0].zero_()
    frame.stacks[1].fill_(2)
    frame.version += 1
    executable.run_segment(0, HERE)
    assert frame.stacks[0].tolist() == [[12, 12, 12]]


def test_replicas_with_their_own_fixed_state_do_not_share_a_prologue():
    program = accumulating(1, 2)
    slots = list(program.slots)
    slots[1] = replace(slots[1], steps=(0, 0, 1))
    scales = torch.tensor([[1.0, 0, 0], [3, 0, 0]])
    stacks = torch.zeros(2, 3), scales, torch.ones(2, 3), torch.zeros(2)
    executable, frame, _ = load(replace(program, slots=tuple(slots)), dict(enumerate(stacks)))
    finish(executable, frame, 1)
    assert frame.stacks[0].tolist() == [[1, 1, 1], [9, 9, 9]]


def test_results_see_only_old_state():
    state = [torch.randn(20, 20) for _ in range(4)]
    program, contents = plan([(lambda a, b, c, d: (b, a, c.t(), d), state)], updates=True)
    executable, frame, _ = load(program, contents)
    executable.run_segment(0, HERE)
    assert all(map(torch.equal, frame.stacks, (state[1], state[0], state[2].t(), state[3])))


def test_threads_can_run_their_own_executables_at_once():
    x = torch.rand(500, 2, 2, 3)
    runs = [loaded_with(x) for _ in range(3)]
    threads = [threading.Thread(target=finish, args=(*run[:2], 500)) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for run in runs:
        torch.testing.assert_close(run.frame.stacks[0], totals(x)[-1, -1])


def test_denormal_numbers_work_again_after_a_call():
    loaded_with(torch.ones(1, 1, 1, 3)).executable.run_segment(0, HERE)
    assert (torch.tensor(1e-38) / 100).item() > 0


def test_a_library_works_from_a_copy_but_only_for_its_own_program(tmp_path):
    _, frame, source = loaded_with(torch.ones(1, 1, 1, 3))
    copy = tmp_path / "é copy.so"
    copy.write_bytes(native.build(source).read_bytes())
    native.NativeExecutable(source, copy, frame).run_segment(0, HERE)
    assert frame.stacks[0].tolist() == [[1, 1, 1]]
    with pytest.raises(CompilerError, match="another program"):
        native.NativeExecutable(native.generate(accumulating(1, 1, torch.exp)), copy, frame)
    with pytest.raises(CompilerError, match="could not be loaded"):
        native.NativeExecutable(source, Path(__file__), frame)
