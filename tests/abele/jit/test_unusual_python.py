"""Unusual Python, in which taking `@abele.compile` away must still change nothing.

Each function builds a set-up with `c` as the decorator, and returns what call number `i` does.
"""

import bisect
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import logging
import subprocess
import sys
import threading
from types import SimpleNamespace as NS

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import abele

X = torch.linspace(-1, 2, 8).view(2, 4)


def plain(item):
    if isinstance(item, torch.Tensor):
        return str(item.dtype), (
            item.detach().round(decimals=3) if item.is_floating_point() else item
        ).tolist()
    if isinstance(item, np.ndarray):
        return item.tolist()
    return list(map(plain, item)) if isinstance(item, list | tuple) else item


pytestmark = pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")


def same_as_eager(build):
    def test():
        runs = []
        for c in (lambda f: f), abele.compile:
            torch.manual_seed(0)
            call = build(c)
            with contextlib.redirect_stdout(io.StringIO()) as out:
                runs.append(([plain(call(i)) for i in range(8)], out.getvalue()))
        assert runs[1] == runs[0]

    return test


def settles(build):
    def test():
        step = abele.compile(build(), strict=True)
        for i in range(10):
            step(X + i / 7, i)
        assert abele.explain(step).compiled_calls >= 4, abele.explain(step)

    return test


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


# Results


@same_as_eager
def test_gradient_of_one_result_by_another(c):
    net = mlp()
    step = c(lambda x: (h := net(x), h.square().sum()))

    def call(i):
        h, loss = step(X)
        return torch.autograd.grad(loss, h, allow_unused=True)

    return call


@same_as_eager
def test_formatted_key_in_get_of_a_new_dict(c):  # Also pop and setdefault.
    step = c(lambda x, i: x * {"h0": 1, "h1": 2}.get(f"h{i % 2}", 7))
    return lambda i: step(X, i)


@same_as_eager
def test_where_of_two_numbers_keeps_its_type(c):
    step = c(lambda x, k: torch.where(x > 0, k, 0))
    return lambda i: step(X, i)


@same_as_eager
def test_where_method_on_a_scalar_keeps_its_type(c):
    step = c(lambda x, k: x.where(x > 0, k))
    return lambda i: step(X[0, 0].half(), i / 2)


@same_as_eager
def test_print_shows_an_object_as_it_was(c):
    class Meter:
        value = 0.0

        def __str__(self):
            return f"{self.value:.2f}"

    meter = Meter()

    @c
    def step(x):
        meter.value = x.sum().item()
        print(meter)
        meter.value = 0.0

    return lambda i: step(X + i)


@same_as_eager
def test_tqdm_counter_after_update(c):
    from tqdm import tqdm

    bar = tqdm(file=io.StringIO())

    @c
    def step(x):
        bar.update()
        return x * bar.n

    return lambda i: step(X)


@same_as_eager
def test_custom_backward_reads_state_when_it_runs(c):
    state, net = NS(scale=1.0), mlp()

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, g: -g * state.scale)

    step = c(lambda x: Reverse.apply(net(x)).sum())

    def call(i):
        state.scale = 1.0
        loss = step(X)
        state.scale = 2.0
        return torch.autograd.grad(loss, net[0].bias)

    return call


@same_as_eager
def test_results_that_need_gradients_still_alias(c):
    net = mlp()
    step = c(lambda x: (h := net(x) * 1, h[0], h.detach()))

    def call(i):
        h, row, detached = step(X)
        h.mul_(2)
        return row, detached

    return call


@same_as_eager
def test_any_over_lists(c):
    queues = [[]]
    step = c(lambda x: x * any(queues))
    return lambda i: (queues[0].append(1) if i == 5 else None, step(X))


@same_as_eager
def test_dict_of_an_iterator_of_pairs(c):  # Also max(reversed(lists)).
    pairs = [["a", 1]]
    step = c(lambda x: x * dict(iter(pairs))["a"])
    return lambda i: (pairs[0].__setitem__(1, i // 5), step(X))


@same_as_eager
def test_starmap_over_lists(c):
    rows = [[0, 2]]
    step = c(lambda x: x * sum(itertools.starmap(max, rows)))
    return lambda i: (rows[0].__setitem__(1, i // 5), step(X))


@same_as_eager
def test_sort_with_a_builtin_key(c):
    rows = [[], [1]]

    @c
    def step(x):
        order = [row for row in rows]  # noqa: C416
        order.sort(key=len)
        return x * (order[0] is rows[0])

    return lambda i: (rows[0].extend([1, 1]) if i == 5 else None, step(X))


@same_as_eager
def test_slice_assignment_into_a_new_list(c):
    source = [1]

    @c
    def step(x):
        own = [0]
        own[:] = source
        return x * own[0]

    return lambda i: (source.__setitem__(0, i // 5), step(X))


@same_as_eager
def test_new_array_shares_memory_with_its_tensor(c):
    @c
    def step(x):
        array = np.zeros(4, np.float32)
        torch.from_numpy(array).add_(x[0])
        return array

    return lambda i: step(X)


@same_as_eager
def test_attribute_of_an_enum_member(c):
    mode = enum.Enum("Mode", "A").A
    step = c(lambda x: x * mode.weight)
    return lambda i: (setattr(mode, "weight", i // 5), step(X))


@same_as_eager
def test_special_method_added_to_a_class(c):
    class Box:
        def __len__(self):
            return 1

    box = Box()
    step = c(lambda x: x * 2 if box else x)
    return lambda i: (setattr(Box, "__bool__", lambda _: False) if i == 5 else None, step(X))


@same_as_eager
def test_equal_frozenset_of_another_type(c):
    step = c(lambda x, s: x.long() * next(iter(s)))
    return lambda i: step(X, frozenset({1.0 if i > 4 else 1}))


@same_as_eager
def test_large_integer_from_item_is_divided_exactly(c):
    step = c(lambda x: torch.full((), x.item() // 3))
    return lambda i: step(torch.tensor(10**17 + 1))


@same_as_eager
def test_integer_from_item_does_not_overflow(c):
    step = c(lambda x: X * float(x.item() * 2**62))
    return lambda i: step(torch.tensor(1 + 12 * (i > 3)))


@same_as_eager
def test_unused_bad_index_still_raises(c):
    step = c(lambda x, at: (F.embedding(at, x), x + 1)[1])

    def call(i):
        try:
            return step(X, torch.tensor([i // 5 * 9]))
        except IndexError:
            return "IndexError"

    return call


# Random bits


@same_as_eager
def test_rrelu_bits(c):
    step = c(lambda x: F.rrelu(x, training=True))
    return lambda i: step(X)


@same_as_eager
def test_rand_out_bits(c):
    step = c(lambda: torch.rand(3, out=torch.empty(3)))
    return lambda i: step()


@same_as_eager
def test_strided_normal_bits(c):
    step = c(lambda: torch.empty(8, 8)[:, ::2].normal_())
    return lambda i: step()


# The user's objects


@same_as_eager
def test_insort(c):
    scores = []
    step = c(lambda x: bisect.insort(scores, 3))
    return lambda i: (step(X), len(scores))


@same_as_eager
def test_cached_function_that_reads_state(c):
    state = NS(k=1)
    scale = functools.cache(lambda n: state.k * n)

    @c
    def step(x, i):
        state.k = i + 10
        return x * scale(i)

    return lambda i: step(X, i)


@same_as_eager
def test_cached_function_runs_as_often(c):
    misses = []
    f = functools.lru_cache(1)(lambda k: misses.append(k) or k)
    step = c(lambda x: x * f(1) * f(2))
    return lambda i: (step(X), len(misses))


# Backward passes outside


@same_as_eager
def test_a_backward_for_each_independent_result(c):
    first, second = mlp(), mlp()
    step = c(lambda x: (first(x).sum(), second(x).sum()))
    return lambda i: [loss.backward() for loss in step(X)]


@same_as_eager
def test_gan_losses_with_an_update_between(c):
    g, d = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), mlp()
    optimizer = torch.optim.SGD(g.parameters(), 0.1)
    step = c(lambda z: (d(fake := g(z)).sum(), d(fake.detach()).square().sum()))

    def call(i):
        g_loss, d_loss = step(X)
        g_loss.backward(retain_graph=True)
        optimizer.step()
        d_loss.backward()

    return call


@same_as_eager
def test_grad_cam(c):  # With retain_grad() or a hook on the activation, it fails too.
    net, seen = mlp(), NS()
    net[0].register_forward_hook(lambda m, i, out: setattr(seen, "out", out))
    step = c(lambda x: net(x).square().sum())
    return lambda i: torch.autograd.grad(step(X), seen.out)


@same_as_eager
def test_hook_on_a_result_is_given_a_gradient(c):
    net = mlp()
    step = c(lambda x: (h := net(x), h.square().sum()))

    def call(i):
        h, loss = step(X)
        h.register_hook(lambda g: g * 2)
        loss.backward()

    return call


@same_as_eager
def test_attribute_of_a_new_tensor(c):
    @c
    def step(x):
        y = x * 2
        y.tag = 3
        return y

    return lambda i: step(X).tag


# Output


@same_as_eager
def test_double_backward_prints_once(c):
    net = mlp()
    step = c(lambda x: print("hi") or net(x).square().sum())
    return lambda i: torch.autograd.grad(step(X), net[0].bias, create_graph=True)


@same_as_eager
def test_redirected_print(c):
    @c
    def step(x):
        with contextlib.redirect_stdout(None):
            print("hidden")

    return lambda i: step(X)


@same_as_eager
def test_log_record_names_the_step(c):
    logger, places = logging.Logger("steps"), []
    logger.addFilter(lambda record: places.append((record.funcName, record.lineno)))
    step = c(lambda x: logger.info("%.2f", x.sum()))
    return lambda i: (step(X), places[-1])


@same_as_eager
def test_printed_parameter(c):
    bias = nn.Parameter(torch.ones(1))
    step = c(lambda x: print(bias))
    return lambda i: step(X)


# What must stay compiled


def test_check_before_the_first_call_of_a_process():
    code = """if 1:
        import abele, torch
        net = torch.nn.Linear(4, 1); optimizer = torch.optim.Adam(net.parameters())
        def step(x): optimizer.zero_grad(); net(x).sum().backward(); optimizer.step()
        abele.check(abele.compile(step), torch.ones(4))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-400:]


@settles
def test_np_prod_of_a_shape():  # Every dispatched function: np.mean, np.clip, np.ones...
    return lambda x, i: x.sum() / np.prod(x.shape)


@settles
def test_vmap_over_a_scalar_index():  # The masks of GPT-2 and Llama in transformers 4.57.
    return lambda x, i: torch.vmap(lambda at: x[0, at])(torch.arange(3))


@settles
def test_inspect_signature():  # BERT's apply_chunking_to_forward.
    return lambda x, i: x * len(inspect.signature(mlp).parameters)


@settles
def test_deepcopy_of_a_config():  # T5.
    config = NS(scale=2)
    return lambda x, i: x * copy.deepcopy(config).scale


@settles
def test_dropout_schedule():
    return lambda x, i: F.dropout(x, 0.1 + i / 20)


@settles
def test_noise_schedule():
    return lambda x, i: torch.normal(x, 0.1 * (i + 1))


@settles
def test_add_to_a_moving_row():
    table = torch.zeros(20, 4)

    def step(x, i):
        table[i] += x[0]

    return step


@settles
def test_moving_index_after_an_ellipsis():
    table = torch.zeros(4, 20)
    return lambda x, i: x + table[..., i]


@settles
def test_rounded_item_times_a_tensor():
    return lambda x, i: x * round(x.sum().item())


@settles
def test_padded_text():
    return lambda x, i: f"{x.sum().item():.2f}".rjust(12)


@settles
def test_thread_local():
    local = threading.local()
    local.scale = 2
    return lambda x, i: x * local.scale


@settles
def test_repr_of_a_dataclass():
    config = dataclasses.make_dataclass("Config", ["scale"])(2)
    return lambda x, i: repr(config)


@settles
def test_len_of_numpy():
    return lambda x, i: len(x.numpy())


@settles
def test_inverted_item():
    return lambda x, i: ~(x > 0).sum().item()


def test_refused_seed_is_not_captured_again_and_again():
    step = abele.compile(lambda i: torch.manual_seed(i) and torch.rand(2))
    with pytest.warns(UserWarning) as caught:
        for i in range(8):
            step(i)
    assert abele.explain(step).captures <= 2 and "manual_seed" in str(caught[0].message)


# Results, continued


@same_as_eager
def test_half_loss_times_a_changing_scale(c):
    step = c(lambda loss, scale: loss * scale)
    return lambda i: step(torch.tensor(0.001, dtype=torch.float16), 2.0 ** (12 + i))


@same_as_eager
def test_bytes_over_a_changing_integer(c):
    step = c(lambda x, n: x / n)
    return lambda i: step(torch.tensor([100], dtype=torch.uint8), 1 + 50 * i)


@same_as_eager
def test_formatted_part_of_a_tuple_key(c):
    table = {("h0", 0): 1, ("h1", 0): 2}
    step = c(lambda x, i: x * table.get((f"h{i % 2}", 0), 7))
    return lambda i: step(X, i)


@same_as_eager
def test_formatted_key_is_stored_in_a_new_dict(c):  # Also **{f"...": 1} and dict(zip(...)).
    step = c(lambda x, i: x * {f"h{i % 2}": 1}.get("h1", 7))
    return lambda i: step(X, i)


@same_as_eager
def test_formatted_texts_are_sorted(c):
    return c(lambda i: sorted(f"{k}" for k in (i, 5)))


@settles
def test_percent_format_of_a_tensor():
    return lambda x, i: "%.3f" % x.sum()  # noqa: UP031


@pytest.mark.parametrize("change", [lambda net: net.eval(), lambda net: net[0].bias.data.add_(1)])
def test_a_second_derivative_is_refused_once_the_state_has_changed(change):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))
    step = abele.compile(lambda x: net(x).square().sum())
    losses = [step(X) for _ in range(3)]
    change(net)
    with pytest.raises(abele.AbeleError, match="Put the backward pass inside"):
        torch.autograd.grad(losses[-1], net[0].bias, create_graph=True)


@pytest.mark.parametrize(
    "wrap", [torch.no_grad(), torch.autocast("cpu", enabled=False), torch.compiler.disable]
)
def test_a_method_behind_one_of_torchs_decorators(wrap):
    class Scale:
        def __init__(self, gain):
            self.gain, self.shift, self.calls = gain, torch.zeros(()), 0

        def apply(self, x):
            self.calls += 1
            return x * self.gain + self.shift

    scale = Scale(2)
    holder = NS(apply=wrap(scale.apply))
    step = abele.compile(lambda x: holder.apply(x), strict=True)
    for i in range(6):
        scale.shift.fill_(i)
        torch.testing.assert_close(step(X), X * 2 + i)
    assert (scale.calls, abele.explain(step).compiled_calls) == (6, 4)
    holder.apply = wrap(Scale(3).apply)
    torch.testing.assert_close(step(X), X * 3)


def test_a_module_under_torch_compile():
    net = mlp().requires_grad_(False)
    inner = torch.compile(net, backend="eager")
    step = abele.compile(lambda x: inner(x) + 1)
    for _ in range(5):
        net[0].bias.add_(1)
        torch.testing.assert_close(step(X), net(X) + 1)
    graphs = []
    torch.compile(mlp(), backend=lambda graph, _: graphs.append(graph) or graph)(X)
    torch.compiler.reset()
    assert graphs, "the capture has turned torch.compile off"


def test_a_function_with_long_jumps_and_many_names():
    lines = [f"    if i != {n}: x = x + g{n}" for n in range(300)]
    space = {f"g{n}": n for n in range(300)}
    exec("\n".join(["def step(x, i):", *lines, "    return x"]), space)
    step = abele.compile(space["step"], strict=True)
    for call in range(7):
        space["g299"] += call > 3
        assert step(torch.zeros(()), 0) == space["step"](0, 0)
    assert abele.explain(step).compiled_calls == 4


def test_a_mask_with_the_backward_pass_outside():
    step = abele.compile(lambda x, mask: x[mask].square().sum(), strict=True)
    for _ in range(4):
        x = X.clone().requires_grad_()
        step(x, X > 0).backward()
        torch.testing.assert_close(x.grad, 2 * X.relu())
    assert abele.explain(step).compiled_calls == 2


def test_a_closure_over_the_variable_of_a_comprehension_is_new_in_each_call():
    def scaled(row):
        return [sum(part * n for n in (1, 2)) for part in (row, -row)]

    step = abele.compile(lambda x: torch.func.vmap(scaled)(x), strict=True)
    for call in range(4):
        torch.testing.assert_close(step(X + call), scaled(X + call))
    assert abele.explain(step).compiled_calls == 2
