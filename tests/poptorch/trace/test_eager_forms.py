"""Though dtypes and strides differ, integers wrap and tensors share memory as in eager."""

import itertools
import random

import pytest
import torch
from small_models import Lambda, infer

import poptorch

BIG = 1103515245


def assert_like_eager(function, make):
    ours, theirs = make(), make()
    expected = function(*theirs)
    torch.testing.assert_close(infer(function, *ours), expected, check_dtype=False)
    torch.testing.assert_close(ours, theirs)


def test_int32_wraps_and_int64_does_not(backend):
    table = torch.tensor([BIG, 5, -BIG], dtype=torch.int32)

    def function(ids, wide):
        changed = ids.clone()
        changed[1:] *= BIG
        changed[0] = wide[2] * BIG
        results = [
            ids * BIG + 12345,
            (wide * 2654435761).int(),
            (wide * BIG).to(torch.int32),
            (wide * BIG).type(torch.IntTensor),
            (wide * BIG).type_as(ids),
            ids.long() * BIG,
            ids * wide * BIG,
            ids * wide[2] * BIG,
            ids.cumsum(0) * BIG,
            ids.sort().values * BIG,
            ids.sort().indices * BIG * 4,
            table[ids % 3] * 7,
            torch.cat([ids, ids])[2:5] << 20,
            torch.arange(3, dtype=torch.int32) * BIG * 5,
            changed,
            *poptorch.for_loop(2, lambda x: x * BIG // 3, [ids]),
            poptorch.cond(ids[0] > 0, lambda x: x * BIG // 3, [ids], torch.neg, [ids])[0] * BIG,
            (wide * BIG).to(wide.dtype),
        ]
        return [x % 1000 for x in results]

    ids = [1, 7, 12345]
    assert_like_eager(function, lambda: (torch.tensor(ids, dtype=torch.int32), torch.tensor(ids)))


STEPS = [
    torch.Tensor.float,
    torch.Tensor.double,
    torch.Tensor.int,
    torch.Tensor.long,
    torch.Tensor.contiguous,
    torch.Tensor.flatten,
    torch.Tensor.t,
    lambda x: x.to(torch.float32),
    lambda x: x.to("cpu", dtype=torch.float64),
    lambda x: x.to(x.device),
    lambda x: x.type(torch.FloatTensor),
    lambda x: x.type_as(torch.ones(1)),
    lambda x: torch.as_tensor(x, dtype=torch.int64),
    lambda x: x.reshape(-1),
    lambda x: x[:2],
    lambda x: x + 1,
]


def test_what_copies_in_eager_copies(backend):
    dtypes = (torch.float32, torch.float64, torch.int32, torch.int64)
    cases = list(itertools.product(dtypes, [False, True]))
    draw = random.Random(0)
    chains = [[step] for step in STEPS for _ in cases]
    chains += [draw.choices(STEPS, k=3) for _ in range(8 * len(cases))]
    chains = chains[:: 1 if backend == "replay" else 17]

    def make():
        made = [torch.arange(6, dtype=dtype).view(3, 2) for dtype, _ in cases * 24]
        return [x.t() if number % 2 else x for number, x in enumerate(made[: len(chains)])]

    def function(*inputs):
        results = []
        for x, chain in zip(inputs, chains, strict=True):
            stages = list(itertools.accumulate(chain, lambda y, step: step(y), initial=x))
            stages[-1].mul_(2)
            results.append([stage + 0 for stage in stages])
        return results

    assert_like_eager(function, make)


def test_one_tensor_passed_twice_is_one_tensor(backend):
    def function(a, b, c):
        b.add_(1)
        return a * 1, c * 1

    executor = poptorch.inferenceModel(Lambda(function))
    for pattern in (0, 0, 1), (0, 0, 1), (0, 1, 1), (0, 1, 0):
        ours, theirs = torch.zeros(2, 3), torch.zeros(2, 3)
        expected = function(*(theirs[row] for row in pattern))
        torch.testing.assert_close(executor(*(ours[row] for row in pattern)), expected)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("start", "warns"), [(1, True), (2, False)])
def test_inputs_that_partly_overlap_draw_a_warning(start, warns, caplog):
    x = torch.zeros(2, 4)
    infer(lambda a, b: a.add_(1) + b, x[:, :2], x[:, start : start + 2])
    assert ("shares a part of its memory" in caplog.text) == warns


def test_a_copied_argument_draws_a_warning_about_its_memory(caplog):
    x = torch.arange(6.0).view(2, 3).t()
    assert infer(lambda a: a.as_strided((3,), (1,)), x).tolist() == [0, 3, 1]
    assert "as_strided and resize_ then see the copy's memory" in caplog.text
