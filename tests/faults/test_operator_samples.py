"""Samples from PyTorch's databases give eager's values, gradients and aliasing, or a clear refusal.

OPERATOR_ROUNDS=2 takes every operator and module, with two samples for each check. `-s` shows the
counts.
"""

import os
import random
from collections import Counter

import pytest
import torch
from operator_samples import ROUTES, cases_of, databases, judge

from abele.capture.canonical import CANONICAL

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]

ROUNDS = int(os.environ.get("OPERATOR_ROUNDS", 0))
HALVES = {torch.float16, torch.bfloat16}
NORMS = ("native_batch_norm", "native_group_norm", "native_layer_norm")


def known_gap(route, case, detail):
    """Why this case is known not to agree, if it is."""
    if case.name in NORMS and "is torch.float32" in detail and case.arguments[0].dtype in HALVES:
        return "the statistics that a half-precision norm saves stay in float32"
    updates = case.name == "nn.functional.batch_norm" and detail.startswith("argument")
    if route == "poptorch" and updates and case.check != "gradients":
        return "an inference model leaves running statistics alone"
    if route == "poptorch" and case.name == "hash_tensor" and "float64" in case.description:
        return "float64 is held as float32, which has other bits"
    if route == "poptorch" and case.name == "resize_" and "column-major" in case.description:
        return "resize_ sees the contiguous copy of an argument"
    return None


def drawn(count, seed):
    return random.Random(seed).sample(sorted(databases()), count)


@pytest.mark.timeout(0 if ROUNDS else 300)
@pytest.mark.parametrize("route", ROUTES)
def test_samples_on_replay(route):
    names = sorted(databases()) if ROUNDS else drawn(24, route)
    counts, refused, gaps, wrong = Counter(), set(), Counter(), []
    for case in (case for name in names for case in cases_of(name, ROUNDS or 2)):
        [(outcome, detail)] = judge(route, [case])
        if outcome == "refused":
            refused.add(case.name)
        elif outcome != "agrees" and (gap := known_gap(route, case, detail)):
            outcome = "known gap"
            gaps[gap] += 1
        elif outcome != "agrees":
            wrong.append(f"{case.check} of {case.description} {outcome}: {detail}")
        counts[outcome] += 1
    print(f"\n{route}, {len(names)} entries: {counts}\n{gaps}\nRefused: {sorted(refused)}")
    assert not wrong, "\n".join(wrong)
    assert counts["agrees"] > 0.85 * counts.total()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 3))])
@pytest.mark.parametrize("route", ROUTES)
def test_many_samples_in_one_native_program(route, seed, monkeypatch):
    cases = [case for name in drawn(12, f"{route} {seed}") for case in cases_of(name)]
    # A trainer and an inference model differ over their arguments, so each gets its own cases.
    cases = [
        case
        for case in cases
        if (route != "poptorch" or (case.check == "gradients") == (seed % 2 == 0))
        and judge(route, [case]) == [("agrees", "")]
    ]
    assert len(cases) > 5
    monkeypatch.setenv("ABELE_BACKEND", "native")
    outcomes = zip(cases, judge(route, cases), strict=True)
    assert not [(case.description, *x) for case, x in outcomes if x != ("agrees", "")]


def plant_in_value(monkeypatch):
    monkeypatch.setitem(CANONICAL, torch.ops.aten.tanh.default, lambda x: x.tanh() * 1.005)


def plant_in_gradient(monkeypatch):
    backward = torch.ops.aten.tanh_backward.default
    monkeypatch.setitem(CANONICAL, backward, lambda *args: backward(*args) * 1.005)


def plant_a_copy(monkeypatch):
    view = torch.ops.aten.transpose.int
    monkeypatch.setitem(CANONICAL, view, lambda *args: view(*args).clone())


def plant_a_lost_write(monkeypatch):
    monkeypatch.setitem(CANONICAL, torch.ops.aten.tanh_.default, lambda x: x)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("plant", "name", "check"),
    [
        (plant_in_value, "tanh", "aliasing"),
        (plant_in_gradient, "tanh", "gradients"),
        (plant_a_copy, "transpose", "aliasing"),
        (plant_a_lost_write, "tanh", "in place"),
    ],
)
def test_a_planted_error_is_caught(route, plant, name, check, monkeypatch):
    [case] = (case for case in cases_of(name) if case.check == check)
    assert judge(route, [case]) == [("agrees", "")]
    plant(monkeypatch)
    assert judge(route, [case])[0][0] == "differs"
