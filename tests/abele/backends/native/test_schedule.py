"""What is fused, and how code and memory grow. Nothing here is compiled."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from native_support import plan

from abele.backends import native


def source_of(function, *shapes, updates=False):
    arguments = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    return native.generate(plan([(function, arguments)], updates)[0])


def test_a_chain_of_elements_is_one_kernel_without_memory():
    def chain(x, y):
        z = (x + y).exp()
        return z * z, z.tanh()

    source = source_of(chain, (100, 70), (70,))
    assert (len(source.steps), source.arena_bytes) == (1, 0)


def test_work_on_rows_is_one_kernel_without_memory():
    source = source_of(lambda x: F.layer_norm(x.softmax(-1), [100]), (4, 64, 100))
    assert (len(source.steps), source.arena_bytes) == (1, 0)


def test_a_gradient_goes_straight_into_its_update():
    def step(weight, velocity, x):
        (gradient,) = torch.autograd.grad(F.linear(x, weight).square().sum(), weight)
        velocity = 0.9 * velocity + gradient
        return weight - velocity, velocity, x

    source = source_of(step, (300, 200), (300, 200), (2, 200), updates=True)
    assert len(source.steps) == 2
    assert source.arena_bytes < 300 * 200


def test_a_sum_of_gradients_is_made_in_the_weights_layout():
    def step(weight, x):
        x = x.clone()
        (slope,) = torch.autograd.grad(F.linear(x, weight).tanh().sum(), x, create_graph=True)
        return weight - torch.autograd.grad(slope.square().sum(), weight)[0]

    assert ", 96);" not in source_of(step, (64, 96), (48, 96)).code  # No read has that stride.
    assert ", 64);" not in source_of(step, (64, 96), (48, 96)).code


def test_a_weight_that_several_products_transpose_is_packed_once():
    def steps(x, weight):
        return F.linear(F.linear(F.linear(x, weight).tanh(), weight).tanh(), weight)

    source = source_of(steps, (64, 32), (32, 32))
    bodies = list(source.functions)
    assert sum("gemm_pack" in bodies[step.function] for step in source.steps) == 1


def test_a_product_with_equal_rows_is_made_for_one():
    source = source_of(lambda x, w: (x.expand(500, 40) @ w).sum(), (40,), (40, 64))
    assert source.arena_bytes < 500 * 64


@pytest.mark.parametrize(("replicas", "apart"), [(1, False), (2, True)])
def test_replicas_do_not_hold_an_accumulator_through_a_long_product(replicas, apart):
    def accumulate(total, x):
        return total + x.t() @ x, x

    program, _ = plan([(accumulate, [torch.zeros(40, 40), torch.zeros(500, 40)])], True)
    phase = replace(program.phases[0], replicas=replicas)
    names = [step.name for step in native.generate(replace(program, phases=(phase,))).steps]
    assert ("mm" in names) == apart


def test_repeated_layers_share_their_code_and_memory():
    def layers(x, *weights):
        for weight in weights:
            x = F.linear(x, weight).softmax(-1)
        return x

    few, many = (source_of(layers, (64, 40), *[(40, 40)] * count) for count in (4, 40))
    assert few.code == many.code
    assert few.arena_bytes == many.arena_bytes


def test_a_very_long_chain_is_cut_into_pieces():
    def chain(x):
        for _ in range(600):
            x = x.t().sin()
        return x

    assert len(source_of(chain, (4, 4)).functions) < 5


def test_the_code_is_the_same_in_every_process():
    script = (
        "from native_support import plan, native; from random_graphs import random_step;"
        "print(native.generate(plan([random_step(n) for n in range(4)], True)[0]).digest)"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(outputs) == 1
