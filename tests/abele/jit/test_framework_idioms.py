"""Python that training frameworks use. Each is followed when it changes, or else refused."""

import contextlib
import contextvars
import inspect
import json
import operator
import weakref
from types import SimpleNamespace

import pytest
import torch
from twins import Twins

import abele
from abele.jit.tracing import purity

X = torch.linspace(-1, 2, 4)


def follows(step, *changes):
    """Before and after each change, `step` gives eager's result, and soon runs compiled."""
    fast = abele.compile(step, strict=True)
    for change in (lambda: None), *changes:
        change()
        before = abele.explain(fast).compiled_calls
        for _ in range(3):
            torch.testing.assert_close(fast(X), step(X))
        assert abele.explain(fast).compiled_calls > before, abele.explain(fast)


def is_refused(step, match):
    fast = abele.compile(step, strict=True)
    with pytest.raises(abele.CaptureError, match=match):
        for _ in range(3):
            fast(X)


def test_a_context_variable_is_read_at_each_call():
    scale, listed = contextvars.ContextVar("scale"), [1]
    shift = contextvars.ContextVar("shift", default=listed)
    follows(
        lambda x: x * scale.get(2.0) + shift.get()[0],
        lambda: scale.set(3.0),
        lambda: scale.set(4.0),
        lambda: shift.get().insert(0, 5),
        lambda: shift.set([X]),
    )


def test_a_context_variable_may_be_set_and_reset_and_replaced():
    variable = contextvars.ContextVar("first", default=1)
    holder = SimpleNamespace(read=contextvars.ContextVar("second", default=5))

    def step(x):
        token = variable.set(x * 2)
        inside = x + holder.read.get()
        variable.reset(token)
        return inside * variable.get()

    follows(step, lambda: setattr(holder, "read", variable), lambda: variable.set(3))


@pytest.mark.parametrize(
    ("use", "match"),
    [
        (lambda v: v.set(v.get() + 1), "is left set"),
        (lambda v: v.set(2).old_value, "old value"),
        (lambda v: (v.set(2), print(v.get())), "Output is made"),
        (lambda v: contextvars.copy_context()[v], "cannot be followed"),
        (lambda v: contextvars.copy_context().run(v.get), "another context"),
        (lambda v: v.reset((v.set(2), v.set(3))[0]), "earlier value"),
    ],
)
def test_other_uses_of_a_context_variable_are_refused_and_undone(use, match):
    variable = contextvars.ContextVar("variable")
    variable.set(0)
    fast = abele.compile(lambda x: (use(variable), x + 1)[1], strict=True)
    fast(X)
    before = variable.get()
    with pytest.raises(abele.CaptureError, match=match):
        fast(X)
    assert variable.get() == before


class Holder:
    def __init__(self, scale):
        self.scale = scale

    def apply(self, x):
        return x * self.scale


def test_a_weak_proxy_is_read_through():
    first, second = Holder(2), Holder(X)
    world = SimpleNamespace(proxy=weakref.proxy(first))
    follows(
        lambda x: world.proxy.apply(x) + world.proxy.scale,
        lambda: setattr(first, "scale", 3),
        lambda: setattr(world, "proxy", weakref.proxy(second)),
    )
    is_refused(lambda x: setattr(world.proxy, "scale", x), "cannot be followed")


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_dead_weak_proxy_raises_eagers_error():
    holder = Holder(2)
    proxy = weakref.proxy(holder)
    fast = abele.compile(lambda x: x * proxy.scale)
    for _ in range(3):
        fast(X)
    assert abele.explain(fast).compiled_calls == 1
    del holder
    with pytest.raises(ReferenceError):
        fast(X)


def test_a_call_through_a_property():
    class Forwarding:
        target = torch.sin
        __call__ = property(lambda self: self.target)

    function = Forwarding()
    follows(lambda x: function(x), lambda: setattr(function, "target", torch.cos))


def test_json_is_parsed_again_when_its_text_changes():
    world = SimpleNamespace(text='{"scale": [2]}')
    follows(
        lambda x: x * json.loads(world.text)["scale"].pop(),
        lambda: setattr(world, "text", '{"scale": [3]}'),
    )


def test_a_functions_arguments_are_looked_at_again():
    def function(a, b=2, *, c=3):
        pass

    world = SimpleNamespace(function=function)

    def step(x):
        found = inspect.getfullargspec(world.function)
        return x * len(found.args) + found.defaults[0] * found.kwonlydefaults["c"]

    follows(
        step,
        lambda: setattr(function, "__defaults__", (5,)),
        lambda: function.__kwdefaults__.update(c=7),
        lambda: setattr(world, "function", lambda b=1, *, c=1: None),
    )


def test_an_exit_stack_and_a_classes_own_instance_check():
    world = SimpleNamespace(item=1)

    def step(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x + Holder.__instancecheck__(world.item)

    follows(step, lambda: setattr(world, "item", Holder(1)))


def test_only_a_move_to_the_cpu_is_passed_over(monkeypatch):
    class Record:
        value = X

        def to(self, target):
            self.value = self.value.to(target)
            return self

    monkeypatch.setattr(purity, "MOVES", {Record.to})
    record = Record()
    follows(lambda x: record.to(x.device).value + x, lambda: setattr(record, "value", X * 2))
    fast = abele.compile(lambda x: record.to(torch.float64).value + x, strict=True)
    for _ in range(4):
        record.value = X
        assert fast(X).dtype == record.value.dtype == torch.float64


@pytest.mark.parametrize("compare", ["x > limit", "x <= limit", "x == limit"])
def test_a_numpy_scalar_is_compared_at_each_call(compare, backend):
    test = eval(f"lambda x, limit: {compare}")

    def build(w):
        return lambda x, limit: x + 1 if test(x.numpy(), limit) else x - 1

    # As a float32, 0.1 is above the double. NumPy rounds the double too.
    cases = [(0.1, 0.1), (0.2, 0.1), (0.0, 0.1), (0.5, 0.5), (float("nan"), 0.3), (0.4, 0.3)]
    twins = Twins(build).run(18, lambda n: (torch.tensor(cases[n % 6][0]), cases[n % 6][1]))
    twins.assert_compiled(captures=4)


def test_a_numpy_array_is_not_compared():
    is_refused(lambda x: x.numpy() > 0.5, "NumPy computes")
    is_refused(lambda x: operator.gt(x[0].numpy(), 0.5), "NumPy computes")


def test_an_array_and_a_web_of_objects_are_kept_beside_a_result_with_a_gradient():
    def build(w):
        w.weight = torch.ones(4, requires_grad=True)
        w.web = [SimpleNamespace() for _ in range(14)]
        for node in w.web:
            node.others = list(w.web)

        def step(x):
            w.kept = x.sum().numpy(), w.web
            return (w.weight * x).sum()

        return step

    twins = Twins(build)
    for _ in range(4):
        twins.do(lambda w: w.step(X).backward())
    twins.assert_compiled()
