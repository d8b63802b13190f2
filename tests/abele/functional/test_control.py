import signal

import pytest
import torch
from stepping import assert_like_eager, compiled, eager, nodes_of, run, session_for
from torch.nn import functional

import poptorch
from abele.capture import checkpoint
from abele.errors import CaptureError, Fault
from abele.functional import collectives, host
from abele.functional.control import branch, loop
from abele.ops.printing import Style, printed
from abele.passes.flow import PlannedBranch, PlannedLoop
from abele.runtime import runner

YES, NO = torch.tensor(True), torch.tensor(False)


def repeat(count, function, *carried):
    return loop(count, lambda _, values, __: (function(*values), []), carried)[0]


def recurrence(x, w, steps):
    def body(index, carried, slices):
        state = (carried[0] @ w + slices[0] * index).tanh()
        return [state], [state.sum(), index]

    return loop(len(steps), body, [x], [steps])


def test_a_scan_and_its_gradients(backend):
    assert_like_eager(recurrence, torch.randn(2, 3), torch.randn(3, 3), torch.randn(4, 3))


def test_the_program_does_not_grow_with_the_count():
    def size(count):
        session = session_for(lambda x: repeat(count, lambda y: [y.sin()], x), torch.ones(2))
        return len(nodes_of(session))

    assert size(2) == size(10**9)


def closure_computed_from_another(x, w):
    doubled = w * 2
    return repeat(3, lambda y: [(y * w + doubled).sin()], x)


def carried_and_closed_over(x, w):
    return repeat(3, lambda y, z: [y * x.cos() + z, w], x, x)


def swapping(x, w):
    return repeat(3, lambda y, z: [z, y], x, w)


def counting(x, w):
    return repeat(3, lambda y, n: [y * w[n.view(1)], n + 1], x, torch.tensor(0))


def changing_its_arguments(x, w):
    return [*repeat(2, lambda y: [y.add_(w)[...].mul_(2)], x), x]


def with_views_from_outside(x, w):
    row, parts = w[1], w.sin().chunk(3)
    return [*repeat(2, lambda y: [y * row + parts[2]], x), row]


def changing_a_fresh_constant(x, w):
    return repeat(3, lambda y: [y * w + torch.tensor([1.0, 2.0, 3.0]).mul_(2)], x)


def no_trips(x, w):
    return repeat(0, lambda y: [y * w], x)


def nested(x, w):
    def outer(y):
        scale = (y * w).cos()
        return repeat(2, lambda z: [z * scale + w], y)

    return repeat(3, outer, x)


def branching_inside(x, w):
    def body(index, carried, _):
        return branch(index % 2 == 0, lambda: [carried[0] * w], lambda: [carried[0].sin()]), []

    return loop(4, body, [x])


def until_large(x, w):
    def body(_, carried, __):
        y = carried[1] + w.abs()
        return [y.sum() < 6, y], [y * w]

    return loop(20, body, [YES, x], conditional=True)


def changed_after_the_loop(x, w):
    scale = w * 1
    (y,) = repeat(2, lambda y: [y + scale], x)
    return y * scale.add_(1)


def changing_a_tensor_from_outside(x, w):
    total, history = torch.zeros(3), torch.zeros(2, 3)
    last = history[1]

    def inner(y):
        total.add_(y.detach())
        last.copy_(total * 2)
        return [y * w + total]

    return [*repeat(2, lambda y: repeat(2, inner, y), x), total, history]


def sharing_an_operator_across_the_loop(x, w):
    (y,) = repeat(2, lambda y: [y * w], x.sort().values)
    return y + x.sort().indices


def recomputed_around_the_loop(x, w):
    normed = functional.layer_norm(x, (3,))
    y = repeat(2, lambda y: [y.sin()], normed)[0] + normed * w
    checkpoint()
    return y * y


def with_a_hook_outside(x, w):
    scale = w * 1
    if scale.requires_grad:
        scale.register_hook(lambda grad: grad * 2)
    return repeat(2, lambda y: [y * scale], x)


def calling_the_host(x, w):
    return repeat(3, lambda y: host.call(lambda a: [(a[0] * a[1]).sin()], [y, w], "f"), x)


LOOPS = [
    closure_computed_from_another,
    carried_and_closed_over,
    swapping,
    counting,
    changing_its_arguments,
    with_views_from_outside,
    changing_a_fresh_constant,
    no_trips,
    nested,
    branching_inside,
    until_large,
    changed_after_the_loop,
    changing_a_tensor_from_outside,
    sharing_an_operator_across_the_loop,
    recomputed_around_the_loop,
    with_a_hook_outside,
]


@pytest.mark.parametrize("function", LOOPS)
@pytest.mark.parametrize("gradients", [False, True])
def test_loops_match_eager(function, gradients):
    assert_like_eager(function, torch.randn(3), torch.randn(3), gradients=gradients)


@pytest.fixture
def native_flow(monkeypatch):
    """Python cannot run a loop or a branch."""
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.delattr(PlannedLoop, "__call__")
    monkeypatch.delattr(PlannedBranch, "__call__")


@pytest.fixture
def no_python(native_flow, monkeypatch):
    """Nor can it run an iteration."""
    monkeypatch.delattr(runner, "run_in_python")


@pytest.mark.parametrize("gradients", [False, True])
def test_native_code_runs_them_all(no_python, gradients):
    def every(x, w):
        return [function(x.clone(), w) for function in LOOPS]

    assert_like_eager(every, torch.randn(3), torch.randn(3), gradients=gradients)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_native_code_sums_gradients_of_any_type(no_python, dtype):
    x, w = torch.randint(-2, 3, (2, 19)).to(dtype)
    assert_like_eager(lambda x, w: repeat(3, lambda y: [y + w], x), x, w, rtol=1e-2, atol=1e-2)


def test_a_team_shares_a_loop(no_python, three_threads):
    x, w, steps = torch.randn(150, 130), torch.randn(130, 130) / 12, torch.randn(4, 130)
    assert_like_eager(recurrence, x, w, steps, rtol=1e-3, atol=1e-3)


def test_a_loop_is_native_beside_a_host_call(native_flow):
    def function(x):
        return host.call(lambda a: [a[0] + 1], repeat(3, lambda y: [y.sin()], x), "f")

    x = torch.randn(3)
    torch.testing.assert_close(compiled(function, x), [x.sin().sin().sin() + 1])


def test_weights_that_a_loop_reads_may_be_replaced(no_python):
    layer, x = torch.nn.Linear(64, 64), torch.randn(32, 64)

    class Repeated(torch.nn.Sequential):
        def forward(self, x):
            return repeat(2, lambda y: [self[0](y)], x)[0]

    model = poptorch.inferenceModel(Repeated(layer))
    for _ in range(2):
        torch.testing.assert_close(model(x), layer(layer(x)))
        layer.reset_parameters()
        model.copyWeightsToDevice()


def test_a_profile_counts_every_trip(no_python):
    session = session_for(lambda x: repeat(7, lambda y: [y.sin()], x), torch.ones(3))
    executable = session.chooser.executable()
    executable.set_profiling(True)
    run(session, torch.ones(3))
    assert [timing.calls for timing in executable.profile() if "sin" in timing.name] == [7]


def counting_to(limit):
    def body(index, carried, _):
        return [index + 1 < limit, carried[1] + index], []

    return loop(2**62, body, [YES, torch.tensor(0)], conditional=True)[0][1]


@pytest.mark.parametrize("beside_python", [False, True])
def test_a_long_loop_goes_on_after_each_pause(native_flow, beside_python):
    def function(limit):
        totals = [counting_to(limit), counting_to(limit // 2)]
        return host.call(list, totals, "f") if beside_python else totals

    limits = torch.tensor([6_000_000, 9_000_000])
    results = run(session_for(function, limits[0], replicas=2), limits)
    assert [x.tolist() for x in results] == [
        (n * (n - 1) // 2).tolist() for n in (limits, limits // 2)
    ]


def test_ctrl_c_ends_an_endless_loop(backend):
    session = session_for(counting_to, torch.tensor(1))
    run(session, torch.tensor(1))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            run(session, torch.tensor(2**62))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert run(session, torch.tensor(5))[0] == 10


def test_a_fault_in_a_trip_is_raised(backend):
    def function(x, start):
        return loop(3, lambda i, y, _: ([y[0] + x[(i + start).view(1)]], []), [x[:1]])[0]

    x = torch.arange(4.0)
    session = session_for(function, x, torch.tensor(0))
    with pytest.raises(Fault, match="out of range"):
        run(session, x, torch.tensor(2))
    assert run(session, x, torch.tensor(1))[0] == 6


def test_a_host_call_in_a_loop_has_a_gradient():
    x, w = torch.randn(3), torch.randn(3)
    expected = eager(lambda x, w: repeat(3, lambda y: [(y * w).sin()], x), x, w, gradients=True)
    torch.testing.assert_close(compiled(calling_the_host, x, w, gradients=True), expected)


def choosing(flag, x, w):
    calls = torch.zeros(2)

    def then():
        calls[0] += 1
        return [*repeat(2, lambda y: [y * w], x), x]

    def otherwise():
        calls[1] += 1
        return [x.exp(), torch.ones(3)]

    return [*branch(flag, then, otherwise), calls]


def test_one_program_takes_either_side(backend):
    x, w = torch.randn(3), torch.randn(3)
    session = session_for(choosing, YES, x, w, gradients=True)
    for flag in (YES, NO, YES):
        expected = eager(choosing, flag, x, w, gradients=True)
        torch.testing.assert_close(run(session, flag, x, w), expected)


def test_the_side_not_taken_neither_faults_nor_spoils_the_gradient():
    def safe(x, index):
        return branch(index < 2, lambda: [x.log()[index.view(1)]], lambda: [x[:1] * 2])

    assert_like_eager(safe, torch.tensor([0.0, -1.0]), torch.tensor(5))


def test_the_flag_may_change_after_the_branch():
    def function(flag, x):
        result = branch(flag, lambda: [x * 2], lambda: [x * 3])
        flag.logical_not_()
        return result

    assert_like_eager(function, YES, torch.randn(3))


def test_dropout_differs_by_trip_and_is_the_same_in_the_backward_pass(backend):
    def function(x):
        return loop(4, lambda *_: ([], [functional.dropout(x)]), [])[1]

    session = session_for(function, torch.ones(64), gradients=True)
    masks, grad = run(session, torch.ones(64))
    assert len(masks.unique(dim=0)) == 4
    torch.testing.assert_close(grad, eager(lambda x: x * masks, torch.ones(64), gradients=True)[1])
    assert not torch.equal(run(session, torch.ones(64))[0], masks)


def test_replicas_make_their_own_numbers_of_trips(backend):
    x, w = torch.zeros(2, 3), torch.tensor([[1.5] * 3, [0.25] * 3])
    session = session_for(until_large, x[0], w[0], gradients=True, replicas=2)
    for replica, results in enumerate(zip(*run(session, x, w), strict=True)):
        expected = eager(until_large, x[replica], w[replica], gradients=True)
        torch.testing.assert_close(list(results), expected)


def test_a_collective_inside_a_loop(backend):
    x = torch.randn(2, 3)
    session = session_for(
        lambda x: repeat(2, lambda y: [collectives.all_reduce(y).sin() + y], x),
        x[0],
        gradients=True,
        replicas=2,
    )
    expected = eager(
        lambda x: repeat(2, lambda y: [y.sum(0).sin() + y], x)[0].unbind(), x, gradients=True
    )
    torch.testing.assert_close(run(session, x), [torch.stack(expected[:2]), expected[2]])


def test_replicas_must_all_reach_a_collective():
    def function(flag, x):
        return branch(flag, lambda: [collectives.all_reduce(x)], lambda: [x])

    session = session_for(function, YES, torch.ones(1), replicas=2)
    with pytest.raises(Fault, match="Only some of the replicas"):
        run(session, torch.tensor([True, False]), torch.ones(2))


def test_each_trip_prints_once_forwards_and_once_backwards(capsys):
    def function(x):
        return repeat(2, lambda y: [printed(y, "y", Style(), "dy") * 2], x)

    compiled(function, torch.ones(1), gradients=True)
    titles = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines()]
    assert titles == ["y", "y", "dy", "dy"]


def leaking(x):
    kept = []
    repeat(2, lambda y: [kept.append(y + 1) or y], x)
    return kept[0] * 2


def accumulating_a_gradient_outside(x):
    total = torch.zeros(3)
    return repeat(2, lambda y: [y * total.add_(y)], x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: repeat(2, lambda y: [y[:1]], x), r"float32\[3\]\) and \(torch.float32\[1\]"),
        (lambda x: branch(YES, lambda: [x], lambda: [x.half()]), "Both sides"),
        (lambda x: branch(x > 0, lambda: [x], lambda: [x]), "one element"),
        (leaking, "used outside it"),
        (accumulating_a_gradient_outside, "outside it that has a gradient"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(CaptureError, match=message):
        session_for(function, torch.ones(3), gradients=True)
