"""Errors, interruptions, threads and strange tensors leave torch and the user's objects usable."""

import contextlib
import gc
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from twins import Twins, assert_same, batch, learner, mlp, update

import abele
from abele.errors import CompilerError
from abele.jit.executor import Executor

pytestmark = pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")


@pytest.fixture(autouse=True)
def nothing_is_left_installed():
    def installed():
        modes = torch.overrides.has_torch_function((torch.ones(1),)), torch.is_grad_enabled()
        return sys.getprofile(), sys.gettrace(), signal.getsignal(signal.SIGINT), modes

    before = installed()
    yield
    assert installed() == before


def classifier(w):
    learner(w, mlp(nn.BatchNorm1d(6)))
    w.calls = 0

    def step(x, labels):
        w.calls += 1
        return update(w.optimizer, F.cross_entropy(w.net(x), labels))

    return step


def labelled(i):
    x, y = batch(i)
    return x, y.argmax(1)


def test_a_bad_label_raises_eagers_error_after_eagers_writes(backend):
    twins = Twins(classifier).run(5, labelled)
    twins.fail(IndexError, lambda w: w.step(batch(0)[0], torch.tensor([0, 1, 7, 1, 0])))
    twins.assert_settled(2, labelled)


@pytest.mark.parametrize("calls", [0, 1, 5])
def test_a_bad_shape_or_signature(calls):
    twins = Twins(classifier).run(calls, labelled)
    for _ in range(3):
        twins.fail(RuntimeError, lambda w: w.step(torch.ones(5, 9), labelled(0)[1]))
    twins.fail(TypeError, lambda w: w.step())
    twins.run(4, labelled).assert_settled(2, labelled)


def checked(x, k):
    assert x.min() >= 0, "negative"
    return x / k


@pytest.mark.parametrize(
    ("step", "error", "bad"),
    [
        (checked, AssertionError, (-torch.ones(2, 2), 1.0)),
        (lambda x, k: x * (1 / k), ZeroDivisionError, (torch.eye(2), 0.0)),
        (lambda x, k: k / x.sum().item(), ZeroDivisionError, (torch.zeros(2, 2), 1.0)),
        (lambda x, k: 6 // x.long().diag(), RuntimeError, (torch.zeros(2, 2), 1.0)),
        (lambda x, k: x[x.long()], IndexError, (torch.eye(2) * 5, 1.0)),
        (lambda x, k: torch.linalg.cholesky(x), torch.linalg.LinAlgError, (-torch.eye(2), 1.0)),
    ],
)
def test_values_that_eager_refuses(step, error, bad):
    def good(i):
        return torch.eye(2), 1.0 + i

    twins = Twins(lambda w: step).run(5, good)
    twins.fail(error, lambda w: w.step(*bad))
    twins.assert_settled(2, good)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("calls", [0, 1, 2, 5])
def test_an_exception_in_the_middle_of_a_step(error, calls):
    def build(w):
        learner(w)
        w.broken, w.calls, w.log = False, 0, []

        def step(x, y):
            w.calls += 1
            w.optimizer.zero_grad()
            loss = F.mse_loss(w.net(x), y)
            loss.backward()
            w.log.append(loss.item())
            with torch.no_grad():
                if w.broken:
                    raise error("stop")
            w.optimizer.step()

        return step

    twins = Twins(build).run(calls)
    twins.do(lambda w: setattr(w, "broken", True))
    twins.fail(error, lambda w: w.step(*batch(0)))
    twins.do(lambda w: setattr(w, "broken", False))
    twins.run(4).assert_settled()


def test_an_error_that_the_step_catches_itself():
    def step(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 0

    twins = Twins(lambda w: step, strict=False)
    for signs in ([1, 1, 1, 1, -1, 1], [-1, -1, -1, 1]):
        for sign in signs:
            twins.call(sign * torch.eye(2))


def test_ctrl_c_ends_a_long_repeat_between_two_calls(backend):
    state = SimpleNamespace(calls=0, first=torch.zeros(()).long(), second=torch.zeros(()).long())

    @abele.compile(strict=True)
    def step():
        state.first += 1
        state.calls += 1
        state.second += 1

    step.repeat(6)
    main = threading.main_thread().ident
    gc.collect()  # Python drops an interrupt that comes in a finalizer of earlier tests' garbage.
    timer = threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        step.repeat(10**12)
    timer.join()
    step()
    assert state.first.item() == state.second.item() > 7
    assert state.first.item() - state.calls in (0, 1)  # It can still come among Python's writes.


def test_ctrl_c_as_the_program_ends_leaves_the_call_complete(monkeypatch):
    state = SimpleNamespace(calls=0, total=torch.zeros(()))

    @abele.compile(strict=True)
    def step():
        state.calls += 1
        state.total += 1

    def interrupted(*args, run=Executor.run):
        run(*args)
        raise KeyboardInterrupt

    step.repeat(4)
    monkeypatch.setattr(Executor, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert state.calls == state.total == 5


def test_threads_share_one_function(backend):
    net = mlp().requires_grad_(False)
    predict = abele.compile(lambda x: net(x))
    inputs = [batch(i)[0] for i in range(80)]
    with ThreadPoolExecutor(4) as pool:
        assert_same([net(x) for x in inputs], list(pool.map(predict, inputs)))
    assert abele.explain(predict).compiled_calls > 0


def test_threads_train_side_by_side():
    def train(step):
        return [step(*batch(i)) for i in range(12)]

    def made():
        torch.manual_seed(0)
        return learner(SimpleNamespace())

    steps = [abele.compile(made()) for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        expected, *found = pool.map(train, [made(), *steps])
    for step, losses in zip(steps, found, strict=True):
        assert_same(expected, losses)
        assert abele.explain(step).compiled_calls > 0


def test_work_that_the_step_gives_to_another_thread():
    with ThreadPoolExecutor(1) as pool:
        twins = Twins(lambda w: lambda x, _: pool.submit(torch.sin, x).result() + 1, strict=False)
        twins.run(6)


def test_recursion():
    def build(w):
        return lambda x, depth: x if depth == 0 else w.step(x.sin(), depth - 1) + x

    twins = Twins(build, strict=False).run(6, lambda i: (batch(i)[0], 3))
    assert twins.report.compiled_calls > 0


@pytest.mark.parametrize("warm", [0, 4])
def test_one_compiled_function_calls_another(warm):
    def build(w):
        learner(w)
        w.forward = w.compile(lambda x: w.net(x))
        for _ in range(warm):
            w.forward(torch.ones(5, 4))
        return lambda x, y: update(w.optimizer, F.mse_loss(w.forward(x), y))

    twins = Twins(build).run(between=lambda w: w.forward(torch.ones(5, 4)))
    twins.assert_compiled()


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))


def test_the_default_backend_trains_without_a_compiler(no_compiler, monkeypatch):
    monkeypatch.delenv("ABELE_BACKEND")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Twins(learner, strict=False).run(12)
    assert len(caught) <= 1


def test_the_native_backend_without_a_compiler_leaves_the_model_usable(no_compiler, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    world = SimpleNamespace()
    train = learner(world, mlp(nn.Softsign()))
    step = abele.compile(train, strict=True)
    with pytest.raises(CompilerError):
        for i in range(5):
            step(*batch(i))
    losses = [train(*batch(0)) for _ in range(20)]
    assert losses[-1] < losses[0]


def test_a_dropped_function_frees_its_tensors_at_once(backend):
    world = SimpleNamespace()
    step = abele.compile(learner(world), strict=True)
    for i in range(5):
        step(*batch(i))
    assert abele.explain(step).compiled_calls > 0
    weight = world.net[0].weight
    references = [*map(weakref.ref, (step, weight, weight.grad, world.net))]
    gc.disable()
    try:
        del step, world, weight
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_arguments_and_results_are_not_kept():
    step = abele.compile(lambda x: x * 2, strict=True)
    for _ in range(5):
        x = torch.ones(3)
        references = weakref.ref(x), weakref.ref(step(x))
        del x
        assert [reference() for reference in references] == [None, None]


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        function = torch.neg if function is torch.sin else function
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.as_subclass(Negating),
        lambda x: x.to("meta"),
        lambda x: torch.view_as_real(torch.complex(x, x)),
        pytest.param(
            lambda x: x.cuda(),
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
    ids=["sparse", "subclass", "meta", "view of complex", "GPU"],
)
def test_strange_tensors_come_after_plain_ones(convert):
    twins = Twins(lambda w: lambda x, _: torch.sin(x) * 2, strict=False).run(4)
    for i in range(4):
        twins.do(lambda w, i=i: w.step(convert(batch(i)[0]), batch(i)[1]))
    twins.assert_settled()


def test_a_mode_of_the_callers_sees_every_operator():
    def count(w):
        with FlopCounterMode(display=False) as counter:
            w.step(*batch(0))
        return counter.get_total_flops()

    assert Twins(learner, strict=False).run(4).do(count) > 0


def test_a_compiled_function_under_vmap_and_grad():
    twins = Twins(lambda w: lambda x: x.sin().sum(), strict=False).run(4, lambda i: batch(i)[0][:1])
    for i in range(3):
        twins.do(lambda w, i=i: torch.func.vmap(torch.func.grad(w.step))(batch(i)[0]))
    twins.assert_settled(2, lambda i: batch(i)[0][:1])


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_another_thread_may_be_traced_during_and_after_a_capture():
    """Python 3.12 crashes then, if a frame of an untraced thread still asks for instructions."""
    tracing, over = threading.Event(), threading.Event()

    def be_traced():
        sys.settrace(lambda *_: None)
        tracing.set()
        over.wait()
        sys.settrace(None)

    def count():
        yield from (1, 2)
        yield 3

    def leaves_a_generator(x):
        return x + next(count())  # It is closed as it is dropped.

    def resumes_a_generator(x):
        return x + next(endless) * 0

    def is_refused(x):
        with contextlib.nullcontext():
            return x + len(repr(x.sin()).encode())

    endless = (n for n in range(99))
    (other := threading.Thread(target=be_traced)).start()
    tracing.wait()
    try:
        for function in (torch.sin, leaves_a_generator, resumes_a_generator, is_refused):
            step = abele.compile(lambda x, function=function: function(x))
            for x in torch.randn(4, 3):
                assert_same(function(x), step(x))
    finally:
        over.set()
        other.join()
